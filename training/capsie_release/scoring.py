"""Scoring the zoo's weights as they are shipped, for their cards."""

import json
from pathlib import Path
from typing import Any

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.store.files import write_text
from capsie_hub.store.zoo import ZOO
from capsie_release.cards import (
    BUILTIN_TASKS,
    CAPTURE_TASKS,
    GALLERY_VIEW,
    PROPOSALS,
    RIVALS_FILE,
    TASKS,
    read_record,
    record_file,
    write_cards,
)
from capsie_train.data.views.view_set import BUILTIN
from capsie_train.evaluation.bop.proposals import score_proposals
from capsie_train.evaluation.features.cache import model_key
from capsie_train.evaluation.protocol import evaluate_model


def score(
    names: list[str],
    /,
    *,
    furniture: Path | None = None,
    eth80: Path | None = None,
    lmo: Path | None = None,
    photographs: Path | None = None,
    captures: Path | None = None,
    builtin: bool = False,
    rivals: bool = False,
) -> None:
    """Score zoo models, and write their cards. The scores on sets that are not named stay, so new weights need all.

    Args:
        names: The models, with their tags.
        furniture: Sweet Home 3D's catalogue.
        eth80: ETH-80.
        lmo: LM-O's test set, in BOP's layout.
        photographs: The pictures whose held-out fifth is printed on cans and boxes.
        captures: The objects photographed from all round.
        builtin: Score the held-out built-in objects too.
        rivals: Score the rivals again too. All the cards share their scores.
    """
    if unknown := [name for name in names if name not in ZOO]:
        raise CapsIEError(f"There is no model {unknown[0]!r} in the zoo. Choose from: {', '.join(ZOO)}.")
    if rivals and not (eth80 and lmo):
        raise CapsIEError("The rivals are scored on ETH-80 and LM-O. Pass --eth80 and --lmo.")
    for name in names:
        model = CapsIE.from_pretrained(name)
        with_rivals = rivals and name == names[0]
        record = read_record(ZOO[name])
        blank = {"model": {"source": None, "key": model_key(model)}, "sets": {}, "scores": {}, "chance": {}}
        stored = record["results"].setdefault(name, blank)
        if furniture or eth80 or photographs:
            results = evaluate_model(
                model,
                furniture or (),
                tasks=TASKS,
                photographs=eth80,
                gallery_view=GALLERY_VIEW if eth80 else None,
                crop=False,
                rivals=with_rivals,
                print_photographs=photographs,
            )
            for key in ("sets", "scores", "chance"):
                stored[key] |= results[key]
        if lmo:
            proposals = score_proposals(model, lmo, rivals=with_rivals)
            ours, *others = proposals["methods"]
            stored["scores"][PROPOSALS] = proposals["methods"][ours]
            stored["sets"]["lmo"] = {key: proposals[key] for key in ("targets", "templates")}
        if with_rivals:
            _write(
                RIVALS_FILE,
                {rival: results["rivals"][rival] | {PROPOSALS: proposals["methods"][rival]} for rival in others},
            )
        if captures:
            crop = model.projector.finds_object
            results = evaluate_model(model, tasks=list(CAPTURE_TASKS), photographs=captures, crop=crop)
            stored["sets"]["captures"] = results["sets"]["photographs"] | {"crop": crop}
            _add_renamed(stored, results, CAPTURE_TASKS)
        if builtin:
            results = evaluate_model(model, BUILTIN, tasks=list(BUILTIN_TASKS), frozen_encoder=bool(ZOO[name].backbone))
            stored["sets"][BUILTIN] = results["sets"]["val"]
            _add_renamed(stored, results, BUILTIN_TASKS)
        _write(record_file(ZOO[name]), record)
    write_cards()


def _add_renamed(stored: dict[str, Any], results: dict[str, Any], names: dict[str, str]) -> None:
    for key in ("scores", "chance"):
        stored[key] |= {names[task]: figures for task, figures in results[key].items()}


def _write(path: Path, values: dict[str, Any]) -> None:
    write_text(path, json.dumps(values, indent=1) + "\n")
