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
from typing import NamedTuple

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
    "search": ("capsie_hub.commands.gallery:search", "find the same object, the same pose, or an object turned"),
    "rotation": ("capsie_hub.commands.rotation:rotation", "estimate the rotation between two views"),
    "orient": ("capsie_hub.commands.gallery:orient", "estimate an object's orientation from reference pictures"),
    "inspect": ("capsie_hub.commands.inspect:inspect", "draw what the capsules see in a picture, or in several views"),
    "probe": ("capsie_hub.commands.probe:COMMANDS", "learn your own labels from examples, and predict them"),
    "export-onnx": ("capsie_hub.commands.export_onnx:export_onnx", "write a model for ONNX Runtime"),
    "convert": ("capsie_hub.commands.convert:convert", "turn an SIE or EquiCaps checkpoint into a model folder"),
}

# The CPU's and MPS's allocators raise a plain RuntimeError.
TORCH_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory")


class CommandLine(NamedTuple):
    program: str
    words: list[str]  # those after the program's name
    flags: dict[str, list[list[str]]]  # by setting, such as model.pose_size: each use, as the flag and its values

    @classmethod
    def read(cls, program: str, words: Sequence[str]) -> "CommandLine":
        flags: dict[str, list[list[str]]] = {}
        use: list[str] = []
        for word in itertools.takewhile(lambda word: word != "--", words):
            if word.startswith("--"):
                use = word.split("=", 1)
                setting = use[0][2:].replace("-", "_").removeprefix("no_").replace(".no_", ".")
                flags.setdefault(setting, []).append(use)
            else:
                use.append(word)
        return cls(program, list(words), flags)

    @property
    def subcommand(self) -> str | None:
        """The first word, unless it is a flag."""
        return self.words[0] if self.words and not self.words[0].startswith("-") else None

    def value(self, setting: str) -> str | None:
        """For the few flags that decide what the others are."""
        return next((use[1] for use in self.flags.get(setting, []) if len(use) > 1), None)


Commands = Mapping[str, tuple[str, str]]
Runner = Callable[[Callable[..., object], CommandLine], object]


def run_function(function: Callable[..., object], line: CommandLine) -> object:
    """Call a function with the flags that its signature offers."""

    @functools.wraps(function)
    def bind(*args: object, **kwargs: object) -> Callable[[], object]:
        return functools.partial(function, *args, **kwargs)

    try:
        call = tyro.cli(bind, prog=line.program, args=line.words)
    except SystemExit as stop:  # tyro has printed the help or the mistake
        raise SystemExit(1 if stop.code else 0) from None
    hints = typing.get_type_hints(function, include_extras=True)
    for setting, (first, *later) in line.flags.items():  # tyro keeps only the last use, without a word
        if (others := [use for use in later if use != first]) and not _appends(hints.get(setting)):
            raise CapsIEError(
                f"{' '.join(others[0])} would replace the earlier {' '.join(first)}. "
                "Give the flag once; if it takes a list, write all the values after it."
            )
    return call()


def _appends(hint: object) -> bool:
    return hint is tyro.conf.UseAppendAction or any(map(_appends, typing.get_args(hint)))


def run_subcommand(commands: Commands, line: CommandLine, runners: Mapping[str, Runner]) -> None:
    """Run the command that the line's first word names, importing only that one."""
    name, *words = line.words or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {line.program} COMMAND [--help]\n       {line.program.split()[0]} --version\n")
        print("\n".join(f"  {command:<13}{summary}" for command, (_, summary) in commands.items()))
    elif name == "--version":
        print(f"capsie {__version__}")
    elif name not in commands:
        raise CapsIEError(f"There is no command {name!r}. Choose from: {', '.join(commands)}.")
    else:
        command = pkgutil.resolve_name(commands[name][0])
        rest = CommandLine(f"{line.program} {name}", words, line.flags)
        if isinstance(command, Mapping):
            run_subcommand(command, rest, {})
        else:
            runners.get(name, run_function)(command, rest)


def dispatch(
    program: str, commands: Commands, argv: Sequence[str] | None, runners: Mapping[str, Runner] | None = None
) -> None:
    """Run a program. A user's mistake ends in one line and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # a redirected stream may lack the letters of a file's name
    try:
        run_subcommand(commands, CommandLine.read(program, sys.argv[1:] if argv is None else argv), runners or {})
    except (CapsIEError, OSError, MemoryError, RuntimeError) as error:
        message = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and error.filename else error
        if isinstance(error, MemoryError | RuntimeError):
            if isinstance(error, RuntimeError) and not TORCH_OUT_OF_MEMORY.search(str(error)):
                raise
            kind = "GPU memory" if re.search("CUDA|MPS", str(error)) else "memory"
            message = f"Out of {kind}. Use smaller images or batches, or free some."
        print(f"{program}: error: {' '.join(str(message).splitlines())}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def main(argv: Sequence[str] | None = None) -> None:
    warnings.formatwarning = lambda message, *args, **kwargs: f"capsie: warning: {message}\n"  # without source code
    dispatch("capsie", COMMANDS, argv)
