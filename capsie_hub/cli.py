"""The `capsie` command, and the dispatcher that `capsie-train` shares."""

import functools
import io
import itertools
import pkgutil
import re
import sys
import typing
import warnings
from collections.abc import Callable, Mapping, Sequence

import tyro

from capsie_hub import __version__
from capsie_hub.errors import CapsIEError

# name: (function, summary). A function's signature and docstring are the command's flags and help.
# In place of the function there may be another table like this one, of subcommands.
COMMANDS = {
    "demo": ("capsie_hub.commands.demo:demo", "retrieve turned views of sample objects, and draw the result"),
    "list": ("capsie_hub.commands.list_models:list_zoo", "list the zoo's models, and what each is for"),
    "pose": ("capsie_hub.commands.pose:pose", "estimate the rotation and translation of a mesh in photographs"),
    "embed": ("capsie_hub.commands.embed:embed", "embed images into a .npz or .safetensors file"),
    "search": ("capsie_hub.commands.search:search", "find the same object, the same pose, or an object turned"),
    "rotation": ("capsie_hub.commands.rotation:rotation", "estimate the rotation between two views"),
    "orient": ("capsie_hub.commands.orient:orient", "estimate an object's orientation from reference pictures"),
    "inspect": ("capsie_hub.commands.inspect:inspect", "draw what the capsules see in a picture, or in several views"),
    "probe": ("capsie_hub.commands.probe:COMMANDS", "learn your own labels from examples, and predict them"),
    "export-onnx": ("capsie_hub.commands.export_onnx:export_onnx", "write a model for ONNX Runtime"),
    "convert": ("capsie_hub.commands.convert:convert", "turn an SIE or EquiCaps checkpoint into a model folder"),
}

# The CPU's and MPS's allocators raise a plain RuntimeError.
TORCH_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory")

Runner = Callable[[Callable[..., object], str, list[str]], object]


def run_function(function: Callable[..., object], program: str, arguments: list[str]) -> object:
    """Call a function with the flags that its signature offers."""

    @functools.wraps(function)
    def bind(*args: object, **kwargs: object) -> Callable[[], object]:
        return functools.partial(function, *args, **kwargs)

    try:
        call = tyro.cli(bind, prog=program, args=arguments)
    except SystemExit as stop:  # tyro has printed the help or the mistake
        raise SystemExit(1 if stop.code else 0) from None
    _refuse_repeated_flags(function, arguments)
    return call()


def setting_of(flag: str) -> str:
    """The setting that a flag names: --model.no-standardize-poses gives model.standardize_poses."""
    return flag[2:].partition("=")[0].replace("-", "_").removeprefix("no_").replace(".no_", ".")


def _refuse_repeated_flags(function: Callable[..., object], arguments: list[str]) -> None:
    """tyro would keep only the last, unless the parameter is marked with UseAppendAction."""
    uses: list[list[str]] = []  # each flag with the words after it
    for word in itertools.takewhile(lambda word: word != "--", arguments):
        if word.startswith("--"):
            uses.append([word])
        elif uses:
            uses[-1].append(word)
    hints = typing.get_type_hints(function, include_extras=True)
    first_uses: dict[str, list[str]] = {}
    for use in uses:
        name = setting_of(use[0])
        if first_uses.setdefault(name, use) != use and not _appends(hints.get(name)):
            raise CapsIEError(
                f"{' '.join(use)} would replace the earlier {' '.join(first_uses[name])}. "
                "Give the flag once; if it takes a list, write all the values after it."
            )


def _appends(hint: object) -> bool:
    return hint is tyro.conf.UseAppendAction or any(map(_appends, typing.get_args(hint)))


def dispatch(
    program: str,
    commands: Mapping[str, tuple[str, str]],
    argv: Sequence[str] | None,
    runners: Mapping[str, Runner] | None = None,
) -> None:
    """Run the command that `argv` names, importing only that one. A user's mistake ends in one line and status 1."""
    name, *arguments = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program} COMMAND [--help]\n       {program.split()[0]} --version\n")
        print("\n".join(f"  {command:<13}{summary}" for command, (_, summary) in commands.items()))
        return
    if name == "--version":
        print(f"capsie {__version__}")
        return
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a redirected stream may lack the letters of a file's name
    try:
        if name not in commands:
            raise CapsIEError(f"There is no command {name!r}. Choose from: {', '.join(commands)}.")
        command = pkgutil.resolve_name(commands[name][0])
        if isinstance(command, Mapping):
            dispatch(f"{program} {name}", command, arguments)
        else:
            (runners or {}).get(name, run_function)(command, f"{program} {name}", arguments)
    except (CapsIEError, OSError) as error:
        print(f"{program}: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        raise SystemExit(1) from None
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not TORCH_OUT_OF_MEMORY.search(str(error)):
            raise
        kind = "GPU memory" if re.search("CUDA|MPS", str(error)) else "memory"
        print(f"{program}: error: Out of {kind}. Use smaller images or batches, or free some.", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def main(argv: Sequence[str] | None = None) -> None:
    warnings.formatwarning = lambda message, *args, **kwargs: f"capsie: warning: {message}\n"  # without source code
    dispatch("capsie", COMMANDS, argv)
