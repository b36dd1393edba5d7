"""The result tables of the paper's first arXiv version: their layout, their figures, and what gives each cell here."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from capsie_hub import CapsIEError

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
    figures: str  # the paper's, as it prints them, one for each column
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

    def cells(self, row: Row) -> Iterator[Cell | None]:
        for column, figure in zip(self.columns, row.figures.split(), strict=True):
            task = column.task.format(invariant=row.invariant, equivariant=row.equivariant)
            probe = next((name for name in ("rotation", "colour") if task.startswith(name)), "class")
            cell = Cell(row.recipe.replace("{probe}", probe), (task, column.metric), figure)
            yield None if figure == EMPTY else cell

    def with_rows(self, recipes: Sequence[str]) -> "Table":
        """With a section for recipes that the paper lacks. Their projectors' outputs stand under Inv. and Equi."""
        rows = [Row(name, name, " ".join(UNPUBLISHED * len(self.columns)), *OUTPUTS) for name in recipes]
        return self._replace(sections=self.sections | {"Not in the paper": rows}) if rows else self

    def tasks(self) -> dict[str, list[str]]:
        """The table's recipes, each with the tasks that its cells need."""
        tasks: dict[str, dict[str, None]] = {}
        for cell in (cell for rows in self.sections.values() for row in rows for cell in self.cells(row) if cell):
            tasks.setdefault(cell.recipe, {})[cell.score[0]] = None
        return {recipe: list(names) for recipe, names in tasks.items()}


# What stands under Inv. and Equi., where it is not the halves of SIE's embedding.
OUTPUTS = ("invariant", "poses")
PRIMARY = ("capsule-head", "primary")
HIDDEN = ("invariant-hidden", "equivariant-hidden")
SUPERVISED_CAPSULES = ("capsule-head", "poses")


def _probe(title: str, task: str, metric: str) -> tuple[Column, ...]:
    features = {"All": "embedding", "Inv.": "{invariant}", "Equi.": "{equivariant}"}
    return tuple(Column(f"{title}, {part}", f"{task}/{feature}", metric) for part, feature in features.items())


def _by_capsules(title: str, recipe: str, figures: tuple[str, str, str], *features: str) -> list[Row]:
    counts = zip((16, 32, 64), figures, strict=True)
    return [Row(f"{title} - {count}", recipe.replace("{count}", str(count)), row, *features) for count, row in counts]


def _capsie(small: str, middle: str, large: str, features: tuple[str, str] = PRIMARY) -> list[Row]:
    return _by_capsules("CapsIE", "paper-{count}", (small, middle, large), *features)


def _sr_caps(small: str, middle: str, large: str) -> list[Row]:
    return _by_capsules("SR-Caps", "sr-caps-{count}-{probe}", (small, middle, large), *SUPERVISED_CAPSULES)


LOAD = (Column("Parameters", SIZE, "parameters"), Column("FLOPs", SIZE, "multiply_adds"))
DIMENSIONS = (Column("Dims, Inv.", SIZE, "invariant"), Column("Dims, Equi.", SIZE, "equivariant"))
CLASSIFICATION = _probe("Top-1 %", "classification", "top1")
REGRESSION = (*_probe("Rotation R^2", "rotation", "r2_paper"), *_probe("Colour R^2", "colour", "r2_paper"))
RANKS = {"MRR": "mrr", "H@1": "h@1", "H@5": "h@5"}

SUPERVISED_NOTE = "A supervised model is scored by a new head on its frozen features, and not by the one it trained."
SAME_ROTATION_NOTE = "The rows with g kept identical need fresh renders, so they stay empty unless the data is meshes."
SIE_NOTE = "SIE * is the authors' own run of SIE. Both of its rows show the same run here."

TABLES = {
    "1": Table(
        "Table 1: invariant properties, by classification",
        (*LOAD, *DIMENSIONS, *CLASSIFICATION),
        {
            "Supervised": [
                Row("ResNet-18", "supervised-{probe}", "11.2M 3.09G - - 87.47 - -"),
                *_sr_caps("11.0M 3.16G - - - 73.85 -", "13.0M 4.27G - - - 59.70 -", "18.7M 8.22G - - - 69.45 -"),
            ],
            "Encoder Representation": [
                Row("SIE", "sie", "20.1M 13.07G 512 512 82.94 82.08 80.32"),
                *_capsie(
                    "12.7M 3.49G 16 256 78.96 - -", "14.7M 4.57G 32 512 80.00 - -", "20.4M 8.69G 64 1024 80.26 - -"
                ),
            ],
            "Projector - 1st Intermediate Embedding": [
                Row("SIE", "sie", "20.1M 13.07G 512 512 - 80.53 77.64", *HIDDEN),
                *_capsie(
                    "12.7M 3.49G 16 256 - 82.96 -", "14.7M 4.57G 32 512 - 83.49 -", "20.4M 8.69G 64 1024 - 83.64 -"
                ),
            ],
        },
        "Our parameters include the routing weights, which the paper leaves out. Our FLOPs are the multiply-adds of "
        f"one image through the encoder and the projector. {SUPERVISED_NOTE}",
    ),
    "2": Table(
        "Table 2: equivariant properties, by predicting rotation and colour",
        REGRESSION,
        {
            "Supervised": [
                Row("ResNet-18", "supervised-{probe}", "0.76 - - 0.99 - -"),
                *_sr_caps("- - 0.83 - - 0.99", "- - 0.84 - - 0.99", "- - 0.80 - - 0.99"),
            ],
            "Encoder Representation": [
                Row("SIE", "sie", "0.73 0.23 0.73 0.07 0.05 0.02"),
                *_capsie("0.78 - - 0.97 - -", "0.75 - - 0.97 - -", "0.72 - - 0.97 - -"),
            ],
            "Projector - 1st Intermediate Embedding": [
                Row("SIE", "sie", "- 0.38 0.58 - 0.45 0.09", *HIDDEN),
                *_capsie("- - 0.78 - - 0.97", "- - 0.77 - - 0.97", "- - 0.78 - - 0.97"),
            ],
        },
        SUPERVISED_NOTE,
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
            "Capsule Projector Naive Evaluation": _capsie(
                "16 256 78.96 65.83", "32 512 80.00 69.12", "64 1024 80.26 56.64", features=OUTPUTS
            ),
        },
        "The paper does not say which of the output capsules' values it classifies. Ours are the activations. "
        + SUPERVISED_NOTE,
    ),
    "9": Table(
        "Table 9: invariant properties of the baselines, by classification",
        (*DIMENSIONS, *CLASSIFICATION),
        {
            "Encoder Representation": [
                Row("VICReg", "vicreg", "- - 84.74 - -"),
                Row("VICReg, g kept identical", "vicreg-same-rotation", "- - 72.81 - -"),
                Row("SimCLR", "simclr", "- - 86.73 - -"),
                Row("SimCLR, g kept identical", "simclr-same-rotation", "- - 71.21 - -"),
                Row("SimCLR + AugSelf", "simclr-augself", "- - 85.11 - -"),
                Row("EquiMod (Original predictor)", "equimod", "- - 87.19 - -"),
                Row("EquiMod (SIE predictor)", "equimod-hypernetwork", "- - 87.19 - -"),
                Row("SIE", "sie", "512 512 82.94 82.08 80.32"),
                Row("SIE *", "sie", "512 512 82.54 82.11 80.74"),
                *_capsie("16 256 78.96 - -", "32 512 80.00 - -", "64 1024 80.26 - -"),
            ],
            "Capsule Projector - 1st Intermediate Embedding": _capsie(
                "16 256 - 82.96 -", "32 512 - 83.49 -", "64 1024 - 83.64 -"
            ),
        },
        f"{SIE_NOTE} {SAME_ROTATION_NOTE}",
    ),
    "10": Table(
        "Table 10: equivariant properties of the baselines, by predicting rotation and colour",
        REGRESSION,
        {
            "Encoder Representation": [
                Row("VICReg", "vicreg", "0.41 - - 0.06 - -"),
                Row("VICReg, g kept identical", "vicreg-same-rotation", "0.56 - - 0.25 - -"),
                Row("SimCLR", "simclr", "0.50 - - 0.30 - -"),
                Row("SimCLR, g kept identical", "simclr-same-rotation", "0.54 - - 0.83 - -"),
                Row("SimCLR + AugSelf", "simclr-augself", "0.75 - - 0.12 - -"),
                Row("EquiMod (Original predictor)", "equimod", "0.47 - - 0.21 - -"),
                Row("EquiMod (SIE predictor)", "equimod-hypernetwork", "0.60 - - 0.13 - -"),
                Row("SIE", "sie", "0.73 0.23 0.73 0.07 0.05 0.02"),
                Row("SIE *", "sie", "0.72 0.21 0.71 0.06 0.05 0.03"),
                *_capsie("0.78 - - 0.97 - -", "0.75 - - 0.97 - -", "0.72 - - 0.97 - -"),
            ],
            "Projector - 1st Intermediate Embedding": _capsie(
                "- - 0.78 - - 0.97", "- - 0.77 - - 0.97", "- - 0.78 - - 0.97"
            ),
        },
        f"{SIE_NOTE} {SAME_ROTATION_NOTE}",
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


def named_table(name: str) -> Table:
    if name not in TABLES:
        raise CapsIEError(f"There is no table of results {name!r}. Choose from: {', '.join(TABLES)}.")
    return TABLES[name]
