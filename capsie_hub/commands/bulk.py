"""What the commands share, chiefly to read many files and to report on them."""

import csv
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.images.folders import SUFFIXES, image_files
from capsie_hub.images.rendered import is_contact_sheet
from capsie_hub.matching.running import model_batches
from capsie_hub.model import CapsIE
from capsie_hub.store.files import atomic_path, refuse_existing

# Control characters, and the surrogates that stand for a file name's bytes that are not UTF-8.
_NOT_TEXT = re.compile("[\0-\x1f\x7f-\x9f\ud800-\udfff]")

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")


def named_images(path: Path) -> list[Path]:
    """The file, or the images in the folder without the contact sheet that `capsie-train render` puts there."""
    return [file for file in image_files(path) if file == path or not is_contact_sheet(file)]


def read_files(
    model: CapsIE, paths: Sequence[Path], *, skip_unreadable: bool, crop: bool = False, batch_size: int = 64
) -> tuple[list[str], Iterator[Tensor]]:
    """A list that fills with the files' names as they are read, and their batches of pixels. Progress is on stderr."""
    files = [file for path in paths for file in named_images(path)]
    if not files:
        raise CapsIEError("No images were named. Give at least one image or folder.")
    names: list[str] = []

    def unreadable(name: str, error: CapsIEError) -> None:
        if not skip_unreadable:
            raise CapsIEError(f"{error} To pass over such files, add --skip-unreadable.")
        tqdm.write(printable(f"Skipped: {error}"), file=sys.stderr)

    def pixels() -> Iterator[Tensor]:
        with tqdm(total=len(files), unit="image", disable=None, leave=False) as progress:
            for batch in model_batches(model, files, batch_size=batch_size, crop=crop, on_error=unreadable):
                names.extend(map(str, batch.names))
                yield batch.pixels
                progress.update(len(batch.names))
        if not names:
            raise CapsIEError(f"No file in {', '.join(map(str, paths[:3]))} could be read. See the reasons above.")
        if len(names) < len(files):
            note(f"Skipped {len(files) - len(names)} of {len(files)} files.")

    return names, pixels()


def printable(text: str) -> str:
    """The text with escapes for what would break a line, drive a terminal or fail to encode."""
    return _NOT_TEXT.sub(lambda found: ascii(found[0])[1:-1], text)


def note(message: str) -> None:
    """Something the user should know, kept apart from the results on stdout."""
    print(printable(message), file=sys.stderr)


def check_picture(path: Path, flag: str, inputs: Iterable[Path], *, overwrite: bool) -> Path:
    """Before the work: the path of a picture to write, which must not take the place of an input."""
    path = path.expanduser()
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise CapsIEError(f"{flag} is {path}; its name must end in one of {', '.join(PICTURE_SUFFIXES)}.")
    if not overwrite:
        refuse_existing(path)
    if path.exists() and any(path.samefile(file) for file in inputs):
        raise CapsIEError(f"{path} is one of the images to read, so it is not replaced. Choose another {flag}.")
    return path


def write_picture(path: Path, picture: Image.Image, *, overwrite: bool) -> None:
    with atomic_path(path, overwrite=overwrite) as partial:
        picture.save(partial, format=None if path.suffix else "png", quality=92)


def check_csv(path: Path, *, overwrite: bool) -> None:
    """Before the work. A slip must not put a table in the place of a picture, or of a part of a saved folder."""
    if not overwrite:
        refuse_existing(path)
    if path.exists() and path.suffix.lower() in {*SUFFIXES, ".json", ".npz", ".safetensors"}:
        raise FileExistsError(f"{path} is no table, so --csv does not replace it. Choose another file.")


def write_csv(path: Path, rows: Iterable[Sequence[object]], *, overwrite: bool) -> None:
    with atomic_path(path, overwrite=overwrite) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)


def cell_text(value: object) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    text = printable(str(value))
    return f"'{text}" if isinstance(value, str) and text.lstrip().startswith(("=", "+", "-", "@")) else text
