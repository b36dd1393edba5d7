"""The cells of a CSV file, however a spreadsheet saved it."""

import codecs
import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator

from capsie_hub.errors import CapsIEError

Row = tuple[int, list[str]]  # the line number, and the cells

HEADER_WITHIN = 50  # rows
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)


def read_rows(content: bytes, name: str, header_score: Callable[[list[str]], int]) -> list[Row]:
    """The header, which is the row that scores best with any delimiter, and the rows below that are not blank."""
    text = _decode(content, name)
    best, start, delimiter = 0, 0, ","
    lines = re.split(r"\r\n|\r|\n", text)
    for number, line in enumerate(lines[:HEADER_WITHIN]):
        for candidate in ",;\t|":
            score = header_score(next(_rows(line[:10_000], candidate, name, 0, strict=False), (0, []))[1])
            if score > best:
                best, start, delimiter = score, number, candidate
    return list(_rows("\n".join(lines[start:]), delimiter, name, start, strict=True))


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


def _decode(content: bytes, name: str) -> str:
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise CapsIEError(f"{name} is a workbook, not a CSV file. Save it as 'CSV UTF-8'.")
    if content.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif b"\0" in content[:4]:
        encodings = ["utf-16-be" if content[0] == 0 else "utf-16-le"]
    else:
        encodings = ["utf-8-sig", "cp1252"]
    for encoding in encodings:
        try:
            if "\0" not in (text := content.decode(encoding).rstrip("\0")):
                return text
        except UnicodeDecodeError:
            continue
    raise CapsIEError(f"{name} is not text in a known encoding. Save it as 'CSV UTF-8'.")
