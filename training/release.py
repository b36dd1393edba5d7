"""`RUN` bundles a finished run, and `score MODELS` writes their cards.

`cards` writes only the cards again. `confidence MODEL` fits the pose estimator's confidence.
"""

import sys
from pathlib import Path

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:0] = [str(folder), str(folder.parent)]
    from capsie_hub.cli import dispatch

    commands = {
        "release": ("capsie_release.command:release", ""),
        "score": ("capsie_release.scoring:score", ""),
        "cards": ("capsie_release.cards:write_cards", ""),
        "confidence": ("capsie_release.confidence:fit_confidence", ""),
    }
    is_named = len(sys.argv) > 1 and sys.argv[1] in commands
    dispatch("training", commands, sys.argv[1:] if is_named else ["release", *sys.argv[1:]])
