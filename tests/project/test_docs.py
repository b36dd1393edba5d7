"""The snippets of each page run in order, in a folder of small files, and print what a `text` block after them shows.

The commands of a block below `<!-- parsed only: REASON -->`, and those of the model cards, are only parsed.
"""

import re
import runpy
import shlex
import shutil
import sys

import pytest
import trimesh
import tyro
from PIL import Image
from torch.distributed.run import parse_args as parse_torchrun

from capsie_hub import cli, onnx_export
from capsie_hub.pose import estimator
from capsie_hub.pose.sample import load_pose_sample
from capsie_hub.samples import Sample, load_samples
from capsie_hub.store.zoo import list_models, resolve_name
from capsie_release.cards import read_results
from capsie_train import cli as train_cli
from capsie_train.render import builtin
from helpers.command_lines import overridden
from helpers.paths import ROOT
from helpers.tiny import short_search, skip_offline

README = ROOT / "README.md"
MANUAL = [README, *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, *sorted(ROOT.glob("model_cards/*.md"))]
BLOCK = re.compile(r"(?ms)^(<!-- parsed only: [^\n]* -->\n)?```(\w*)\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?")
NUMBER = re.compile(r"-?\d+\.?\d*")
PROGRAMS = {"capsie": cli.main, "capsie-train": train_cli.main}
SHORT_RUN = ["--steps", "2", "--objects-per-step", "2", "--views-per-object", "2", "--evaluate-objects", "0"]
FEW_TEMPLATES = 6
FEW_VIEWS = 10
HEADLINE_SCORES = [
    ("captures", "photographs/relative-rotation", "median_degrees", ".0f"),
    ("furniture", "retrieval", "mrr", ".2f"),
    ("furniture", "identity/activations", "top1", ".2f"),
]


def read(page):
    return page.read_text(encoding="utf-8")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    """What the pages suppose that their reader has."""
    folder = tmp_path_factory.mktemp("files")
    chair, fan = (load_samples()[name].images for name in ("chair", "fan"))
    pictures = {"query.jpg": chair[9], "before.jpg": chair[0], "after.jpg": chair[1], "new/0.jpg": fan[9]}
    labels = ["file,label"]
    for label, images in (("cups", chair), ("plates", fan)):
        pictures |= {f"photos/{label}/{view}.jpg": images[view] for view in range(3)}
        labels += [f"photos/{label}/{view}.jpg,{label}" for view in range(3)]
    pictures |= {f"references/{view}.jpg": fan[view] for view in range(2)}
    for name, pixels in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name)
    (folder / "references/views.csv").write_text("file,azimuth,elevation\n0.jpg,0,20\n1.jpg,40,20")
    (folder / "labels.csv").write_text("\n".join(labels))

    (folder / "my-meshes").mkdir()
    for height, name in enumerate(["brick", "crate", "tower"], 1):
        trimesh.creation.box((1, 2, height)).export(folder / f"my-meshes/{name}.stl")
    sample = load_pose_sample()
    trimesh.Trimesh(sample.mesh.vertices, sample.mesh.faces).export(folder / "part.ply")
    shutil.copy(ROOT / "tests/fixtures/meshes/two-pins-mm.step", folder / "part.step")
    (folder / "frames").mkdir()
    for name in ("photo.jpg", "frames/0.jpg"):
        sample.image.save(folder / name)
    shutil.copy(ROOT / "hubconf.py", folder)
    (folder / "capsie_hub").symlink_to(ROOT / "capsie_hub")
    return folder


@pytest.fixture
def small_world(users_files, tmp_path, monkeypatch):
    shutil.copytree(users_files, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(builtin, "CLASSES", ("hammer",))
    make_templates = estimator.make_templates
    monkeypatch.setattr(estimator, "make_templates", lambda net, shape, _: make_templates(net, shape, FEW_TEMPLATES))
    samples = {name: Sample._make(part[:FEW_VIEWS] for part in sample) for name, sample in load_samples().items()}
    monkeypatch.setattr("capsie_hub.samples.load_samples", lambda: samples)
    monkeypatch.setattr(onnx_export, "write_onnx", short_search()(onnx_export.write_onnx))


def without_launcher(words):
    program, *arguments = words
    if program == "torchrun":
        launch = parse_torchrun(arguments)
        return [*([] if launch.no_python else ["python"]), launch.training_script, *launch.training_script_args]
    if program == "srun":
        return words[words.index("python") :]
    if program == "sbatch":
        script, recipe, data = arguments
        assert 'training/pretrain.py "$recipe" --data "$data"' in read(ROOT / script)
        return ["python", "training/pretrain.py", recipe, "--data", data]
    return words


def run_line(line, *, parse_only):
    program, *arguments = without_launcher(shlex.split(line, comments=True))
    with pytest.MonkeyPatch.context() as patch:
        if parse_only:
            parse = tyro.cli
            patch.setattr(tyro, "cli", lambda *args, **kwargs: parse(*args, **kwargs) and (lambda: None))
        elif arguments[0] in ("pretrain", "training/pretrain.py"):
            arguments = overridden(arguments, SHORT_RUN)
        if program in PROGRAMS:
            PROGRAMS[program](arguments)
        elif program == "python":
            patch.setattr(sys, "argv", arguments)
            patch.setattr(sys, "path", list(sys.path))
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        elif program == "pip":  # test_packaging.py installs the package
            extras = re.fullmatch(r"install \.\[(.*)\]", " ".join(arguments))[1].split(",")
            assert all(f"\n{extra} = [" in read(ROOT / "pyproject.toml") for extra in extras)
        elif program == "make":
            assert f"\n{arguments[0]}:" in read(ROOT / "Makefile")
        else:
            assert parse_only and program in ("git", "sudo"), line


@each([page for page in PAGES if BLOCK.search(read(page))])
@pytest.mark.slow
def test_snippets_run(page, small_world, capsys):
    names = {}
    for marker, language, code, shown in BLOCK.findall(read(page)):
        if language == "python":
            skip_offline(exec, compile(code, str(page), "exec"), names)
        elif language == "sh":
            for line in code.replace("\\\n", " ").splitlines():
                try:
                    run_line(line, parse_only=bool(marker) or page not in MANUAL)
                except SystemExit:
                    if "could not be downloaded" in (message := capsys.readouterr().err):
                        pytest.skip(message)
                    pytest.fail(f"{line}\n{message}")
        else:
            assert language in ("", "text", "csv", "json", "bibtex"), "Only python and sh blocks are run."
        printed = capsys.readouterr().out
        if shown:
            assert NUMBER.sub("#", printed) == NUMBER.sub("#", shown)
            found, expected = ([float(number) for number in NUMBER.findall(text)] for text in (printed, shown))
            assert found == pytest.approx(expected, rel=0.01, abs=0.11)


def test_a_command_that_is_only_parsed_must_still_be_valid():
    run_line("capsie-train pack no-such-folder --out pack", parse_only=True)
    with pytest.raises(SystemExit):
        run_line("torchrun --standalone training/pretrain.py paper-32 --no-such-flag", parse_only=True)


@each(PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r'(?:\]\(|src=")(?!http)([^)#"]*)#?([^)"]*)', BLOCK.sub("", read(page))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", read(target)))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_leads_to_every_page():
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name})" not in read(README)] == []


@pytest.mark.parametrize("name", [*list_models(), "Chance"])
def test_the_readmes_scores_are_those_of_the_cards(name):
    results = read_results()[resolve_name("capsie-32" if name == "Chance" else name)]
    part = "chance" if name == "Chance" else "scores"
    (cells,) = re.findall(rf"(?m)^\| \[?{name}(?:\]\S*)? \| (.*)", read(README))
    figures = [
        format(results[data][part][task][metric], form) if data in results else "n/a"
        for data, task, metric, form in HEADLINE_SCORES
    ]
    assert cells.startswith(" | ".join(figures))
