"""For maintainers: from a finished run to the bundled weights and their cards."""

import sys
from pathlib import Path

COMMANDS = {
    "bundle": ("capsie_release.bundle:bundle", "ship the models of a finished run"),
    "score": ("capsie_release.cards:score", "score shipped models, and write the cards' tables"),
    "cards": ("capsie_release.cards:write_cards", "write the cards' tables from the stored scores"),
    "confidence": ("capsie_release.confidence:fit_confidence", "fit the pose estimator's confidence"),
}

if __name__ == "__main__":
    folder = Path(__file__).resolve().parent
    sys.path[:0] = [str(folder), str(folder.parent)]
    from capsie_hub.cli import dispatch

    dispatch("release.py", COMMANDS, None)
