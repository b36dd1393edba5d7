"""Command lines for tests. The programs refuse a flag that is given twice."""

from capsie_hub.cli import CommandLine
from capsie_train.cli import main, run_with_recipe


def typed_settings(words):
    return set(CommandLine.read("test", words).flags)


def overridden(usual, more):
    """The `usual` words and then `more`, whose flags replace the usual ones of the same name."""
    more = [str(word) for word in more]
    replaced = typed_settings(more)
    kept, is_kept = [], True
    for word in map(str, usual):
        is_kept = not typed_settings([word]) & replaced if word.startswith("--") else is_kept
        kept += [word] * is_kept
    return kept + more


def parsed(*command):
    line = CommandLine.read("pretrain", " ".join(map(str, command)).split())
    return run_with_recipe(lambda recipe, options: (recipe, options), line)


def render(meshes, out, *flags):
    main(overridden(["render", "--meshes", meshes, "--out", out, "--views", 2, "--size", 32, "--workers", 1], flags))
