"""The result tables of the paper's first arXiv version: their layout, their figures, and what gives each cell here."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from capsie_train.evaluation.tasks.table import tasks_named

Score = tuple[str, str]  # task, metric

SIZE = "size"  # takes the place of a task for what is counted on the model
EMPTY = "-"  # a cell that does not apply to its row
UNPUBLISHED = "?"  # a cell that applies, and for which the paper has no figure


class Column(NamedTuple):
    title: str
    task: str  # in which each row fills in its {invariant} or {equivariant} features
    metric: str


class Row(NamedTuple):
    title: str
    recipe: str  # in which each column fills in its {probe}, since a supervised model is trained for one
    figures: str  # the paper's, as it prints them, one for each of the table's listed columns
    invariant: str = "invariant-half"
    equivariant: str = "equivariant-half"


class Cell(NamedTuple):
    recipe: str
    score: Score
    paper: str


class Table(NamedTuple):
    title: str
    columns: tuple[Column, ...]
    sections: dict[str, list[Row]]
    note: str = ""
    preset: str = "paper"
    listed: tuple[Column, ...] = ()  # what the rows have figures for, where that is more than the columns

    def cells(self, row: Row) -> Iterator[Cell | None]:
        figures = dict(zip(self.listed or self.columns, row.figures.split(), strict=True))
        for column in self.columns:
            task = column.task.format(invariant=row.invariant, equivariant=row.equivariant)
            probe = next((name for name in ("rotation", "colour") if task.startswith(name)), "class")
            cell = Cell(row.recipe.replace("{probe}", probe), (task, column.metric), figures[column])
            yield None if cell.paper == EMPTY else cell

    def with_rows(self, recipes: Sequence[str]) -> "Table":
        """With a section for recipes that the paper lacks. Their projectors' outputs stand under Inv. and Equi."""
        rows = [Row(name, name, " ".join(UNPUBLISHED * len(self.listed or self.columns)), *OUTPUTS) for name in recipes]
        return self._replace(sections=self.sections | {"Not in the paper": rows}) if rows else self

    def tasks(self, only: Sequence[str] = ()) -> dict[str, list[str]]:
        """The table's recipes, each with the tasks that its cells need, or those of them that `only` names."""
        cells = [cell for rows in self.sections.values() for row in rows for cell in self.cells(row) if cell]
        wanted = tasks_named(only, dict.fromkeys(cell.score[0] for cell in cells))
        tasks: dict[str, list[str]] = {cell.recipe: [] for cell in cells}
        for recipe, task in dict.fromkeys((cell.recipe, cell.score[0]) for cell in cells):
            tasks[recipe] += [task] if task in wanted or not only else []
        return {recipe: names for recipe, names in tasks.items() if names}


# What stands under Inv. and Equi., where it is not the halves of SIE's embedding.
OUTPUTS = ("invariant", "poses")
PRIMARY = ("capsule-head", "primary")
HIDDEN = ("invariant-hidden", "equivariant-hidden")
SUPERVISED_CAPSULES = ("capsule-head", "poses")


def _probe(title: str, task: str, metric: str) -> tuple[Column, ...]:
    features = {"All": "embedding", "Inv.": "{invariant}", "Equi.": "{equivariant}"}
    return tuple(Column(f"{title}, {part}", f"{task}/{feature}", metric) for part, feature in features.items())


LOAD = (Column("Parameters", SIZE, "parameters"), Column("FLOPs", SIZE, "multiply_adds"))
DIMENSIONS = (Column("Dims, Inv.", SIZE, "invariant"), Column("Dims, Equi.", SIZE, "equivariant"))
CLASSIFICATION = _probe("Top-1 %", "classification", "top1")
REGRESSION = (*_probe("Rotation R^2", "rotation", "r2_paper"), *_probe("Colour R^2", "colour", "r2_paper"))
RANKS = {"MRR": "mrr", "H@1": "h@1", "H@5": "h@5"}

SUPERVISED_NOTE = "A supervised model is scored by a new head on its frozen features, and not by the one it trained."
BASELINES_NOTE = (
    "SIE * is the authors' own run of SIE. Both of its rows show the same run here. "
    "The rows with g kept identical need fresh renders, so they stay empty unless the data is meshes."
)

# Tables 1, 2, 9 and 10 show parts of these rows and columns.
PROBED = (*LOAD, *DIMENSIONS, *CLASSIFICATION, *REGRESSION)
SUPERVISED = [
    Row("ResNet-18", "supervised-{probe}", "11.2M 3.09G - - 87.47 - - 0.76 - - 0.99 - -"),
    Row("SR-Caps - 16", "sr-caps-16-{probe}", "11.0M 3.16G - - - 73.85 - - - 0.83 - - 0.99", *SUPERVISED_CAPSULES),
    Row("SR-Caps - 32", "sr-caps-32-{probe}", "13.0M 4.27G - - - 59.70 - - - 0.84 - - 0.99", *SUPERVISED_CAPSULES),
    Row("SR-Caps - 64", "sr-caps-64-{probe}", "18.7M 8.22G - - - 69.45 - - - 0.80 - - 0.99", *SUPERVISED_CAPSULES),
]
SIE = Row("SIE", "sie", "20.1M 13.07G 512 512 82.94 82.08 80.32 0.73 0.23 0.73 0.07 0.05 0.02")
SIE_HIDDEN = Row("SIE", "sie", "20.1M 13.07G 512 512 - 80.53 77.64 - 0.38 0.58 - 0.45 0.09", *HIDDEN)
CAPSIE = [
    Row("CapsIE - 16", "paper-16", "12.7M 3.49G 16 256 78.96 - - 0.78 - - 0.97 - -"),
    Row("CapsIE - 32", "paper-32", "14.7M 4.57G 32 512 80.00 - - 0.75 - - 0.97 - -"),
    Row("CapsIE - 64", "paper-64", "20.4M 8.69G 64 1024 80.26 - - 0.72 - - 0.97 - -"),
]
CAPSIE_PRIMARY = [
    Row("CapsIE - 16", "paper-16", "12.7M 3.49G 16 256 - 82.96 - - - 0.78 - - 0.97", *PRIMARY),
    Row("CapsIE - 32", "paper-32", "14.7M 4.57G 32 512 - 83.49 - - - 0.77 - - 0.97", *PRIMARY),
    Row("CapsIE - 64", "paper-64", "20.4M 8.69G 64 1024 - 83.64 - - - 0.78 - - 0.97", *PRIMARY),
]
BASELINES = [
    Row("VICReg", "vicreg", "- - - - 84.74 - - 0.41 - - 0.06 - -"),
    Row("VICReg, g kept identical", "vicreg-same-rotation", "- - - - 72.81 - - 0.56 - - 0.25 - -"),
    Row("SimCLR", "simclr", "- - - - 86.73 - - 0.50 - - 0.30 - -"),
    Row("SimCLR, g kept identical", "simclr-same-rotation", "- - - - 71.21 - - 0.54 - - 0.83 - -"),
    Row("SimCLR + AugSelf", "simclr-augself", "- - - - 85.11 - - 0.75 - - 0.12 - -"),
    Row("EquiMod (Original predictor)", "equimod", "- - - - 87.19 - - 0.47 - - 0.21 - -"),
    Row("EquiMod (SIE predictor)", "equimod-hypernetwork", "- - - - 87.19 - - 0.60 - - 0.13 - -"),
    SIE,
    Row("SIE *", "sie", "- - 512 512 82.54 82.11 80.74 0.72 0.21 0.71 0.06 0.05 0.03"),
    *CAPSIE,
]
ENCODER = "Encoder Representation"
PROJECTOR = "Projector - 1st Intermediate Embedding"
MAIN_SECTIONS = {"Supervised": SUPERVISED, ENCODER: [SIE, *CAPSIE], PROJECTOR: [SIE_HIDDEN, *CAPSIE_PRIMARY]}

TABLES = {
    "1": Table(
        "Table 1: invariant properties, by classification",
        (*LOAD, *DIMENSIONS, *CLASSIFICATION),
        MAIN_SECTIONS,
        "Our parameters include the routing weights, which the paper leaves out. Our FLOPs are the multiply-adds of "
        f"one image through the encoder and the projector. {SUPERVISED_NOTE}",
        listed=PROBED,
    ),
    "2": Table(
        "Table 2: equivariant properties, by predicting rotation and colour",
        REGRESSION,
        MAIN_SECTIONS,
        SUPERVISED_NOTE,
        listed=PROBED,
    ),
    "3": Table(
        "Table 3: the predictor, by retrieval",
        (
            *(Column(f"PRE, {splits}", f"pre/{splits}", "pre") for splits in ("train-train", "val-val", "val-all")),
            *(
                Column(f"{title}, {split}", task, metric)
                for title, metric in RANKS.items()
                for split, task in (("train", "train/retrieval"), ("val", "retrieval"))
            ),
        ),
        {
            "": [
                Row("EquiMod", "equimod-hypernetwork", "0.47 0.48 0.48 0.17 0.16 0.06 0.05 0.24 0.22"),
                Row("Only Equivariance", "only-equivariance", "0.47 0.48 0.48 0.17 0.17 0.06 0.05 0.24 0.22"),
                Row("SIE", "sie", "0.26 0.29 0.27 0.51 0.41 0.41 0.30 0.60 0.51"),
                Row("CapsIE", "paper-32", "0.17 0.21 0.20 0.60 0.47 0.50 0.36 0.71 0.58"),
            ]
        },
        "A lower PRE is better. Every row has the hypernetwork as its predictor. The paper does not say how many "
        "capsules its CapsIE has here; ours has 32.",
    ),
    "4": Table(
        "Table 4: rotation from the representation, after training on rotation or on colour",
        REGRESSION[:1],
        {
            "": [
                Row("SIE - Rotation", "ablation-sie-rotation", "0.43"),
                Row("SIE - Colour", "ablation-sie-hue", "0.29"),
                Row("CapsIE - Rotation", "ablation-capsie-rotation", "0.59"),
                Row("CapsIE - Colour", "ablation-capsie-hue", "0.48"),
            ]
        },
    ),
    "8": Table(
        "Table 8: classification from the projector's output",
        (
            *DIMENSIONS,
            Column("Top-1 %, Representations", "classification/embedding", "top1"),
            Column("Top-1 %, Embeddings", "classification/{invariant}", "top1"),
        ),
        {
            "": [Row("Supervised", "supervised-{probe}", "- - 87.47 -"), Row("SIE", "sie", "512 512 82.94 -")],
            "Capsule Projector Naive Evaluation": [
                Row("CapsIE - 16", "paper-16", "16 256 78.96 65.83", *OUTPUTS),
                Row("CapsIE - 32", "paper-32", "32 512 80.00 69.12", *OUTPUTS),
                Row("CapsIE - 64", "paper-64", "64 1024 80.26 56.64", *OUTPUTS),
            ],
        },
        "The paper does not say which of the output capsules' values it classifies. Ours are the activations. "
        + SUPERVISED_NOTE,
    ),
    "9": Table(
        "Table 9: invariant properties of the baselines, by classification",
        (*DIMENSIONS, *CLASSIFICATION),
        {ENCODER: BASELINES, f"Capsule {PROJECTOR}": CAPSIE_PRIMARY},
        BASELINES_NOTE,
        listed=PROBED,
    ),
    "10": Table(
        "Table 10: equivariant properties of the baselines, by predicting rotation and colour",
        REGRESSION,
        {ENCODER: BASELINES, PROJECTOR: CAPSIE_PRIMARY},
        BASELINES_NOTE,
        listed=PROBED,
    ),
    "frozen": Table(
        "The paper's methods on one set of frozen DINOv2 features",
        (
            *(Column(title, "retrieval", metric) for title, metric in RANKS.items()),
            Column("PRE, val-val", "pre/val-val", "pre"),
            *CLASSIFICATION[1:],
            REGRESSION[2],
        ),
        {
            "": [
                Row("CapsIE - 16", "dino-paper", "? ? ? ? 65.83 ? 0.78", *OUTPUTS),
                Row("CapsIE - 32", "dino-paper-32", "0.47 0.36 0.58 0.21 69.12 ? 0.77", *OUTPUTS),
                Row("SIE", "dino-sie", "0.41 0.30 0.51 0.29 80.53 77.64 0.58", *OUTPUTS),
                Row("EquiMod", "dino-equimod", "0.16 0.05 0.22 0.48 87.19 ? 0.60", *OUTPUTS),
                Row("Only Equivariance", "dino-only-equivariance", "0.17 0.05 0.22 0.48 - ? ?", *OUTPUTS),
                Row("EquiCaps", "dino-equicaps", "? ? ? ? ? ? ?", *OUTPUTS),
            ]
        },
        "A lower PRE is better. The probes read the projector's invariant and equivariant outputs. The paper's "
        "figures are for ResNet-18s trained on 3DIEBench, so compare only the order of its retrieval scores. Its "
        "CapsIE in table 3 has an unstated number of capsules. Its probes are of different layers, those nearest to "
        "the outputs: CapsIE's output for classes (table 8), the projector's first layer for CapsIE's rotations and "
        "for SIE (tables 1 and 2), and the encoder for EquiMod (tables 9 and 10).",
        preset="light",
    ),
}
