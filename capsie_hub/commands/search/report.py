"""A search's hits, as text, as a table and as a picture."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from capsie_hub.commands.bulk import cell_text, note, printable, write_csv
from capsie_hub.errors import CapsIEError
from capsie_hub.gallery import Hits, Key
from capsie_hub.images import read_image
from capsie_hub.images.sheet import Cell, contact_sheet
from capsie_hub.store.files import atomic_path

SHEET_QUERIES = 50
SHEET_HITS = 20
SHEET_SIZE = 128


def print_hits(names: Sequence[str], hits: Hits) -> None:
    for row, name in enumerate(names):
        print(printable(name))
        for rank, key in enumerate(hits.keys[row]):
            orientation = _orientation(hits, row, rank)
            remark = f"  (query's orientation, xyzw: {' '.join(orientation)})" if orientation else ""
            print(f"  {hits.scores[row, rank]:.3f}  {printable(str(key))}{remark}")


def write_hits(path: Path, names: Sequence[str], hits: Hits, *, overwrite: bool) -> None:
    def rows() -> Iterator[list[object]]:
        yield ["query", "rank", "key", "score", *([] if hits.orientations is None else ["qx", "qy", "qz", "qw"])]
        for row, name in enumerate(names):
            for rank, key in enumerate(hits.keys[row]):
                score = f"{hits.scores[row, rank]:.6f}"
                yield [cell_text(name), rank + 1, cell_text(key), score, *_orientation(hits, row, rank)]

    write_csv(path, rows(), overwrite=overwrite)


def write_sheet(path: Path, names: Sequence[str], hits: Hits, *, overwrite: bool) -> None:
    rows = []
    for name, keys, scores in zip(names[:SHEET_QUERIES], hits.keys, hits.scores, strict=False):
        found = [_cell(key, f"\n{score:.3f}") for key, score in zip(keys[:SHEET_HITS], scores, strict=False)]
        rows.append([_cell(name, ""), *found])
    headings = ["query", *(f"hit {rank}" for rank in range(1, len(rows[0])))]
    with atomic_path(path, overwrite=overwrite) as partial:
        contact_sheet(rows, size=SHEET_SIZE, headings=headings).save(partial)
    if blank := [caption for row in rows for picture, caption in row if picture is None]:
        note(
            f"{len(blank)} tiles of {path} are blank: a gallery stores no pictures, and keys such as "
            f"{blank[0].splitlines()[0]!r} name no readable image file. Build it from files, and leave them in place."
        )


def _orientation(hits: Hits, row: int, rank: int) -> list[str]:
    return [] if hits.orientations is None else [f"{value:.4f}" for value in hits.orientations[row, rank].tolist()]


def _cell(key: Key, remark: str) -> Cell:
    """A key that names no readable image leaves a gap above its caption."""
    try:
        picture = read_image(key, min_size=SHEET_SIZE) if isinstance(key, str) and Path(key).is_file() else None
    except (CapsIEError, OSError):
        picture = None
    if picture is not None:
        picture.thumbnail((SHEET_SIZE, SHEET_SIZE))
    return picture, printable(str(key)) + remark
