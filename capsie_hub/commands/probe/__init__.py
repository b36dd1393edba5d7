"""`capsie probe fit` and `capsie probe predict`"""

from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any, Literal

from tyro.conf import DisallowNone, UseAppendAction

from capsie_hub.errors import CapsIEError
from capsie_hub.store.files import locked, refuse_existing
from capsie_hub.store.zoo import DEFAULT_MODEL

COMMANDS = {
    "fit": (f"{__name__}:fit", "learn labels from a folder for each class, or from a table"),
    "predict": (f"{__name__}:predict", "label images with a fitted probe"),
}
CONFUSION_NAME = "confusion.png"
NAMED_GROUPS = 8


def fit(
    examples: Path,
    /,
    *,
    out: Path,
    model: str = DEFAULT_MODEL,
    finetune: bool = False,
    label_column: UseAppendAction[tuple[str, ...]] = (),
    period: UseAppendAction[tuple[str, ...]] = (),
    group_column: str | None = None,
    group_by_folder: DisallowNone[bool | None] = None,
    encoding: Path | None = None,
    task: Literal["classification", "regression"] | None = None,
    features: Literal["embedding", "activations", "poses", "primary"] | None = None,
    head: Literal["linear", "mlp", "capsule"] = "linear",
    epochs: int | None = None,
    learning_rate: float | None = None,
    validation: float = 0.2,
    seed: int = 0,
    device: str = "cpu",
    crop: bool = False,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Learn to label images from examples, score that on some of them held out, and save the probe.

    Args:
        examples: A folder with a subfolder of images for each class, or a CSV file or workbook of files and labels.
        out: The folder for the probe and its confusion matrix.
        model: A zoo name, a folder or a Hub id.
        finetune: Also train a copy of the model, which is slower and often more accurate.
        label_column: The heading of the table's labels. By default label or class, or else its only other column.
            Repeat it to learn several columns.
        period: The labels are angles that wrap round at this value, such as 360. For one of several columns, give
            its name too, as in azimuth=360.
        group_column: The heading of a column that names each image's object. Validation holds out whole objects.
            By default the column headed object, if there is one.
        group_by_folder: The same, where the images of each object have a folder of their own, as in CLASS/OBJECT/.
            Such folders are used by default, and --no-group-by-folder holds out single images.
        encoding: A file that `capsie embed` wrote with the same model, so that the images are not encoded again.
        task: By default, labels that are all numbers, some with a fraction, are regressed. Any others are classes.
        features: The model's output that the head learns from. By default the embedding, or primary for a capsule head.
        head: The network on top of the features.
        epochs: Passes over the examples; with --finetune, those of the fine-tuning.
        learning_rate: Adam's learning rate; with --finetune, that of the fine-tuning.
        validation: The fraction of each class to hold out for the validation score.
        seed: The random seed that chooses the held-out examples and the order of training.
        device: Such as cpu, cuda or auto.
        crop: Find the object in each picture and crop to it. The probe remembers this.
        skip_unreadable: Report and skip files that are damaged or are not images, instead of stopping.
        overwrite: Replace a probe that is already there.
    """
    from capsie_hub.commands.bulk import printable, read_files, write_picture
    from capsie_hub.commands.probe.confusion import draw_confusion
    from capsie_hub.commands.probe.encoded import stored_encoding
    from capsie_hub.commands.probe.examples import read_examples, read_groups
    from capsie_hub.model import CapsIE
    from capsie_hub.probe import Probe
    from capsie_hub.store.storage import CONFIG_NAME, check_destination

    out = out.expanduser()
    picture = out / CONFUSION_NAME
    listed = read_examples(examples.expanduser(), label_column, period, task, without=picture)
    groups = read_groups(examples.expanduser(), listed, group_column, group_by_folder)
    loaded = CapsIE.from_pretrained(model, device=device)
    # The lock keeps the probe and its picture together, and an unwritable place fails before the work.
    with locked(out / "fit", out):
        check_destination(out, "probe", overwrite=overwrite)
        replaces_probe = (out / CONFIG_NAME).exists()
        if not overwrite:
            refuse_existing(picture)
        files = listed.files
        if skip_unreadable:  # a pass of its own, since the labels must be known before the fit
            names, batches = read_files(loaded, files, skip_unreadable=True)
            files = [Path(name) for pixels in batches for name in names[-len(pixels) :]]
        is_kept = [*map(set(files).__contains__, listed.files)]
        probe = Probe.fit(
            loaded,
            stored_encoding(encoding.expanduser(), loaded, crop=crop, files=files)[1]
            if encoding
            else read_files(loaded, files, skip_unreadable=False, crop=crop)[1],
            _kept(listed.labels, is_kept),
            task=task,
            period=listed.period,
            groups=_kept(groups, is_kept),
            features=features,
            head=head,
            finetune=finetune,
            epochs=epochs,
            learning_rate=learning_rate,
            validation=validation,
            seed=seed,
        )
        probe.crop = crop  # it was given pictures that were cropped already
        probe.save_pretrained(out, overwrite=overwrite)
        if probe.held_out:
            write_picture(picture, draw_confusion(probe.held_out), overwrite=True)
        elif replaces_probe:
            picture.unlink(missing_ok=True)
    if held := probe.held_out_groups:
        more = f" and {len(held) - NAMED_GROUPS} more" if len(held) > NAMED_GROUPS else ""
        named = printable(", ".join(map(str, held[:NAMED_GROUPS])))
        print(f"Held out whole, with {probe.validation['examples']} images in all: {named}{more}.")
    elif probe.validation:
        print(
            f"Held out {probe.validation['examples']} images at random. If several images show one object, the score "
            "is too high: give each object a subfolder, or name it in a column headed object."
        )
    elif validation:
        print("There were too few examples to hold any out, so there is no validation score.")
    remark = f" See {picture}." if probe.held_out else ""
    print(printable(f"Wrote {out}, fitted on {len(files)} images with {loaded.name}.{remark}"))


def _kept(values: Any, is_kept: list[bool]) -> Any:
    if isinstance(values, dict):
        return {name: _kept(column, is_kept) for name, column in values.items()}
    return values and list(compress(values, is_kept))


def predict(
    probe: Path,
    images: list[Path],
    /,
    *,
    csv: Path | None = None,
    device: str = "cpu",
    crop: DisallowNone[bool | None] = None,
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> None:
    """Print each image's label, and for a class its probability. Several columns come in the order of the fit.

    Args:
        probe: The folder of a saved probe.
        images: Image files, or folders to read with their subfolders; or one file that `capsie embed` wrote.
        csv: Also write the labels into this file.
        device: Such as cpu, cuda or auto.
        crop: Find the object in each picture and crop to it. By default as in the fit.
        skip_unreadable: Report and skip files that are damaged or are not images, instead of stopping.
        overwrite: Replace that file if it exists.
    """
    from capsie_hub.commands.bulk import cell_text, check_csv, printable, read_files, write_csv
    from capsie_hub.commands.embed import SUFFIXES
    from capsie_hub.commands.probe.encoded import stored_encoding
    from capsie_hub.probe import Probe

    if csv:
        check_csv(csv, overwrite=overwrite)
    loaded = Probe.from_pretrained(probe, device=device)
    crop = bool(loaded.crop) if crop is None else crop
    classes = None
    with suppress(CapsIEError):  # a probe of numbers or of several columns has none
        classes = loaded.classes
    inputs: Any
    if any(path.suffix in SUFFIXES for path in images):
        if len(images) > 1:
            raise CapsIEError("A file of `capsie embed` cannot be mixed with other inputs. Give it alone.")
        names, inputs = stored_encoding(images[0].expanduser(), loaded.model, crop=crop)
    else:
        names, inputs = read_files(loaded.finder, images, skip_unreadable=skip_unreadable, crop=crop)
    if classes:
        chances, numbers = (values.tolist() for values in loaded.probabilities(inputs, crop=False).max(1))
        columns = {"label": [classes[n] for n in numbers], "probability": [round(value, 4) for value in chances]}
    else:
        columns = _as_columns("label", loaded.predict(inputs, crop=False))
    table = list(zip(names, *columns.values(), strict=True))
    if csv:
        write_csv(csv, ([*map(cell_text, row)] for row in [("file", *columns), *table]), overwrite=overwrite)
    for row in table:
        print(printable("  ".join(map(str, row))))


def _as_columns(name: str, predicted: Any) -> dict[str, list[Any]]:
    """What `Probe.predict` returned, as a list for each heading."""
    if isinstance(predicted, dict):
        return {key: cells for item in predicted.items() for key, cells in _as_columns(*item).items()}
    if isinstance(predicted, list):
        return {name: predicted}
    columns = [[float(f"{value:.7g}") for value in column] for column in predicted.reshape(len(predicted), -1).T]
    return {name if len(columns) == 1 else f"{name}_{place}": column for place, column in enumerate(columns)}
