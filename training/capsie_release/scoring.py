"""Scoring the zoo's weights as they are shipped, for their cards."""

import json
from pathlib import Path
from typing import Any

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.store.files import write_text
from capsie_hub.store.zoo import ZOO
from capsie_release.cards import CARDS_FOLDER, GALLERY_VIEW, PROPOSALS, RIVALS_FILE, TASKS, read_record, write_card
from capsie_train.evaluation.bop.proposals import score_proposals
from capsie_train.evaluation.protocol import evaluate_model


def score(
    names: list[str], /, *, furniture: Path, eth80: Path, lmo: Path, photographs: Path, rivals: bool = False
) -> None:
    """Score zoo models, and write their cards.

    Args:
        names: The models.
        furniture: Sweet Home 3D's catalogue.
        eth80: ETH-80.
        lmo: LM-O's test set, in BOP's layout.
        photographs: The pictures whose held-out fifth is printed on cans and boxes.
        rivals: Score the rivals again too. All the cards share their scores.
    """
    if unknown := [name for name in names if name not in ZOO]:
        raise CapsIEError(f"There is no model {unknown[0]!r} in the zoo. Choose from: {', '.join(ZOO)}.")
    for name in names:
        model = CapsIE.from_pretrained(name)
        with_rivals = rivals and name == names[0]
        results = evaluate_model(
            model,
            furniture,
            tasks=TASKS,
            photographs=eth80,
            gallery_view=GALLERY_VIEW,
            rivals=with_rivals,
            print_photographs=photographs,
        )
        proposals = score_proposals(model, lmo, rivals=with_rivals)
        ours, *others = proposals["methods"]
        results["scores"][PROPOSALS] = proposals["methods"][ours]
        results["sets"]["lmo"] = {key: proposals[key] for key in ("targets", "templates")}
        if with_rivals:
            _write(
                RIVALS_FILE,
                {rival: results["rivals"][rival] | {PROPOSALS: proposals["methods"][rival]} for rival in others},
            )
        record = read_record(ZOO[name])
        record["results"][name] = {key: results[key] for key in ("model", "sets", "scores", "chance")}
        _write(CARDS_FOLDER / ZOO[name].scores, record)
        write_card(ZOO[name])


def _write(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=1) + "\n")
