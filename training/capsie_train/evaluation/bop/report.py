"""The scores on a BOP data set, in Markdown."""

from collections.abc import Mapping
from typing import Any

from capsie_train.evaluation.bop.poses import RIGHT_DEGREES
from capsie_train.evaluation.report import format_figure, format_table

ROTATION_COLUMNS = {"median_degrees": "Median error, degrees", "within_15": "Within 15", "within_30": "Within 30"}
POSE_COLUMNS = ROTATION_COLUMNS | {"mssd_recall": "MSSD recall", "mspd_recall": "MSPD recall", "mean_recall": "Mean"}
DECIMALS = dict.fromkeys(POSE_COLUMNS, 2) | {"median_degrees": 1, "targets": 0, "right": 0}
STAGES = {
    "patches": "Encoder's patches alone, from the same templates",
    "proposed": "Propose: the capsules and the predictor alone",
    "ranked": "Propose: ranked by parts and patches too",
    "verified": "Verify",
    "outlined": "Refine (the answer)",
}


def proposals_report(results: Mapping[str, Any]) -> list[str]:
    return [
        f"Rotations from {results['templates']} templates, neither verified nor refined, for the "
        f"{results['targets']:,} targets in {results['frames']:,} frames that are at least 70% visible.",
        "The true boxes were used, and errors respect the objects' symmetries.",
        "",
        *_table("Method", results["methods"], ROTATION_COLUMNS),
    ]


def poses_report(results: Mapping[str, Any]) -> list[str]:
    if results["true_boxes"]:
        boxes = "The true boxes were used, which BOP's leaderboards do not allow."
    else:
        boxes = "No boxes were used. Each object listed for a frame was searched for once, so at most one instance of "
        boxes += "it is found. Every stage is scored at the place that the whole search chose, "
        boxes += "where parts and patches rank nothing."
    boxes += " The meshes' colours were removed." * results["colourless"]
    boxes += " The settings were the fast ones." * results["fast"]
    ranges = {f"{row['from']} to {row['to']}": row for row in results["calibration"]}
    return [
        f"Poses from {results['templates']} templates, for {results['targets']:,} targets in {results['frames']:,} "
        f"frames. Recalls are of all targets, and rotation errors of the {results['well_visible_targets']:,} that are "
        "at least 70% visible. All respect the objects' symmetries.",
        boxes,
        "VSD is left out, so the mean is not BOP's average recall.",
        "",
        *_table("Stage", {STAGES[stage]: row for stage, row in results["stages"].items()}, POSE_COLUMNS),
        "",
        *_table("Confidence", ranges, {"targets": "Targets", "right": f"Within {RIGHT_DEGREES} degrees"}),
        "",
        *_table("Object", results["objects"], POSE_COLUMNS),
    ]


def _table(heading: str, summaries: Mapping[str, Mapping[str, float]], columns: Mapping[str, str]) -> list[str]:
    rows = [[name, *(format_figure(row.get(key), DECIMALS[key]) for key in columns)] for name, row in summaries.items()]
    return format_table([heading, *columns.values()], rows, text_columns=1)
