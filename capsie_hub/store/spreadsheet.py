"""The cells of a workbook or CSV file, however a spreadsheet program saved it."""

import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from capsie_hub.errors import CapsIEError
from capsie_hub.store.text import decode_text

Row = tuple[int, list[str]]  # the line number, and the cells
HeaderScore = Callable[[list[str]], int]

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ZIP_SIGNATURE = b"PK\x03\x04"
XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
MAX_DESCRIPTION_BYTES = 256 << 20  # a table, a split file or a latent
HEADER_WITHIN = 50  # rows
_NOT_TEXT = re.compile("[\0\x81\x8d\x8f\x90\x9d]")  # the bytes that Windows-1252 leaves out
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)


def read_rows(content: bytes, name: str, header_score: HeaderScore) -> list[Row]:
    """The header, which is the row that scores best, and the rows below that are not blank."""
    if content.startswith((ZIP_SIGNATURE, XLS_SIGNATURE)):
        return _workbook_rows(content, name, header_score)
    text = decode_text(content)
    if _NOT_TEXT.search(text):
        raise CapsIEError(f"{name} is not text in a known encoding. Save it as 'CSV UTF-8'.")
    start, delimiter = _find_header(text, name, header_score)
    return list(_rows(text.split("\n", start)[-1], delimiter, name, start, strict=True))


def refuse_large_description(name: str, size: int) -> None:
    if size > MAX_DESCRIPTION_BYTES:
        raise CapsIEError(f"{name} holds {size:,} bytes; the limit is {MAX_DESCRIPTION_BYTES:,}. Split it.")


def locate(folder: Path, file: str) -> Path:
    """macOS writes accented file names decomposed, and the table's are composed."""
    decomposed = folder / unicodedata.normalize("NFD", file)
    return decomposed if not file.isascii() and decomposed.exists() else folder / file


def _find_header(text: str, name: str, header_score: HeaderScore) -> tuple[int, str]:
    """The number of lines above the row that scores best, and its delimiter."""
    best = (0, 0, ",")
    for number, line in enumerate(text.split("\n", HEADER_WITHIN)[:HEADER_WITHIN]):
        for delimiter in ",;\t|":
            score = header_score(next(_rows(line[:10_000], delimiter, name, 0, strict=False), (0, []))[1])
            if score > best[0]:
                best = (score, number, delimiter)
    return best[1:]


def parse_number(cell: str) -> float | None:
    """With a decimal point or comma, any minus sign, and perhaps a degree sign. None if it is no number."""
    text = re.sub("^[\u2212\u2013]", "-", cell.removeprefix("'")).rstrip("°º ")
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def _rows(text: str, delimiter: str, name: str, skipped: int, *, strict: bool) -> Iterator[Row]:
    if strict:  # blanks after a closing quote are harmless, and the strict reader would refuse them
        text = re.sub(f'" +(?=[{delimiter}]|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=strict)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cleaned := [_clean(cell) for cell in cells]):
                yield line, cleaned
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise CapsIEError(f"{name}, line {line}: a quotation mark is out of place ({error}). Correct it.") from None


def _clean(cell: str) -> str:
    text = unicodedata.normalize("NFC", re.sub("[\ufeff\u200b\x1a]", "", cell)).strip()
    return text[2:-1] if text.startswith('="') and text.endswith('"') else text  # how Excel keeps a cell as text


def _workbook_rows(content: bytes, name: str, header_score: HeaderScore) -> list[Row]:
    tables: list[tuple[int, list[Row]]] = []
    for sheet in _visible_sheets(content, name):
        rows = [(line, cells) for line, row in enumerate(sheet, 1) if any(cells := [_cell(value) for value in row])]
        scores = [header_score(cells) for _, cells in rows[:HEADER_WITHIN]] or [0]
        tables.append((max(scores), rows[scores.index(max(scores)) :]))
    best, rows = max(tables, key=lambda table: table[0], default=(0, []))
    if best and sum(score == best for score, _ in tables) > 1:
        raise CapsIEError(f"{name} has several sheets with such a table. Join them, or hide all but one.")
    return rows


def _visible_sheets(content: bytes, name: str) -> list[list[list[Any]]]:
    try:
        if content.startswith(ZIP_SIGNATURE):
            unzipped = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
            refuse_large_description(f"{name}, once unzipped,", unzipped)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        return [workbook.get_sheet_by_name(sheet).to_python(skip_empty_area=False) for sheet in visible]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise CapsIEError(f"{name} is a damaged or locked workbook ({error}). Save it as 'CSV UTF-8'.") from None


def _cell(value: object) -> str:
    if isinstance(value, float):
        return re.sub(r"\.[0-9]{3}$", r"\g<0>0", f"{value:.15g}")  # in a number cell, 1.234 cannot mean thousands
    return _clean(" ".join(str(value).splitlines()))
