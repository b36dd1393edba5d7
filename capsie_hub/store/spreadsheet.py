"""The cells of a workbook or CSV file, however a spreadsheet program saved it."""

import csv
import io
import math
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from charset_normalizer import from_bytes
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from capsie_hub.errors import CapsIEError

Row = tuple[int, list[str]]  # the line number, and the cells

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
ZIP_SIGNATURE = b"PK\x03\x04"
XLS_SIGNATURE = b"\xd0\xcf\x11\xe0"
ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "utf_16_le", "utf_16_be"]  # of two that fit, the earlier is meant
MAX_DESCRIPTION_BYTES = 256 << 20  # a table, a split file or a latent
HEADER_WITHIN = 50  # rows
LINE_END = re.compile(r"\r\n|\r|\n")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)


def read_rows(content: bytes, name: str, header_score: Callable[[list[str]], int]) -> list[Row]:
    """The header, which is the row that scores best, and the rows below that are not blank."""
    is_workbook = content.startswith((ZIP_SIGNATURE, XLS_SIGNATURE))
    texts = _sheets(content, name) if is_workbook else _decodings(content)
    if not texts:
        raise CapsIEError(f"{name} is not text in a known encoding. Save it as 'CSV UTF-8'.")
    headers = [_find_header(text, name, header_score) for text in texts]
    scores = [score for score, _, _ in headers]
    best = scores.index(max(scores))
    if is_workbook and scores[best] and scores.count(scores[best]) > 1:
        raise CapsIEError(f"{name} has several sheets with such a table. Join them, or hide all but one.")
    _, start, delimiter = headers[best]
    return list(_rows(LINE_END.sub("\n", texts[best]).split("\n", start)[-1], delimiter, name, start, strict=True))


def refuse_large_description(name: str, size: int) -> None:
    if size > MAX_DESCRIPTION_BYTES:
        raise CapsIEError(f"{name} holds {size:,} bytes; the limit is {MAX_DESCRIPTION_BYTES:,}. Split it.")


def locate(folder: Path, file: str) -> Path:
    """macOS writes accented file names decomposed, and the table's are composed."""
    decomposed = folder / unicodedata.normalize("NFD", file)
    return decomposed if not file.isascii() and decomposed.exists() else folder / file


def _find_header(text: str, name: str, header_score: Callable[[list[str]], int]) -> tuple[int, int, str]:
    """The best score, the number of lines above the row that has it, and its delimiter."""
    best = (0, 0, ",")
    for number, line in enumerate(LINE_END.split(text, HEADER_WITHIN)[:HEADER_WITHIN]):
        for delimiter in ",;\t|":
            score = header_score(next(_rows(line[:10_000], delimiter, name, 0, strict=False), (0, []))[1])
            if score > best[0]:
                best = (score, number, delimiter)
    return best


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


def _decodings(content: bytes) -> list[str]:
    """Every reading of the bytes. The header then decides, since the library's own ranking is made for prose."""
    matches = from_bytes(content, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    texts = [str(match).rstrip("\0") for match in sorted(matches, key=lambda match: ENCODINGS.index(match.encoding))]
    return [text for text in texts if "\0" not in text]


def _sheets(content: bytes, name: str) -> list[str]:
    """Each visible sheet as CSV text, with a line for each row."""
    try:
        if content.startswith(ZIP_SIGNATURE):
            unzipped = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist())
            refuse_large_description(f"{name}, once unzipped,", unzipped)
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(content))
        visible = [sheet.name for sheet in workbook.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
        sheets = [workbook.get_sheet_by_name(sheet).to_python(skip_empty_area=False) for sheet in visible]
    except (CalamineError, zipfile.BadZipFile) as error:
        raise CapsIEError(f"{name} is a damaged or locked workbook ({error}). Save it as 'CSV UTF-8'.") from None
    return ["\n".join(",".join(map(_csv_cell, row)) for row in rows) for rows in sheets]


def _csv_cell(value: object) -> str:
    if isinstance(value, float):
        return re.sub(r"\.[0-9]{3}$", r"\g<0>0", f"{value:.15g}")  # in a number cell, 1.234 cannot mean thousands
    return '"' + LINE_END.sub(" ", str(value)).replace('"', '""') + '"'
