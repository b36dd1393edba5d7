"""Replace this checkout's bundled weights and model cards with those of a finished run."""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:0] = [str(folder), str(folder.parent)]
    from capsie_hub.cli import dispatch

    dispatch("training", {"release": ("capsie_release.command:release", "")}, ["release", *sys.argv[1:]])
