"""Contact sheets: rows of pictures with captions."""

from collections.abc import Sequence
from contextlib import suppress

from PIL import Image, ImageDraw, ImageFont

from capsie_hub.images import fit_image, read_image
from capsie_hub.images.read import ImageSource

Cell = tuple[ImageSource | None, str]  # a picture, or None for a gap, and a caption of any number of lines

_GAP = 8
_LINE_HEIGHT = 15
_FONT_SIZE = 12


def contact_sheet(rows: Sequence[Sequence[Cell]], *, size: int = 128, headings: Sequence[str] = ()) -> Image.Image:
    """Each picture fitted to `size` with its caption below, and `headings` above the columns."""
    font = caption_font()
    columns = max([len(headings), *map(len, rows)])
    caption_lines = max((len(caption.splitlines()) for row in rows for _, caption in row), default=0)
    width, height = size + _GAP, size + caption_lines * _LINE_HEIGHT + _GAP
    top = _GAP + (_LINE_HEIGHT + 2 if headings else 0)
    sheet = Image.new("RGB", (_GAP + columns * width, top + len(rows) * height), "white")
    draw = ImageDraw.Draw(sheet)

    def write(text: str, x: int, y: int) -> None:
        shown = text
        kept = min(len(text), size)
        while kept and font.getlength(shown) > size:  # keep the end, which is where file names differ
            kept -= 1
            shown = "..." + text[len(text) - kept :]
        draw.text((x + (size - font.getlength(shown)) / 2, y), shown, fill="black", font=font)

    for column, heading in enumerate(headings):
        write(heading, _GAP + column * width, _GAP)
    for row, cells in enumerate(rows):
        for column, (source, caption) in enumerate(cells):
            x, y = _GAP + column * width, top + row * height
            if source is not None:
                sheet.paste(Image.fromarray(fit_image(read_image(source, min_size=size), size)), (x, y))
            for line, text in enumerate(caption.splitlines()):
                write(text, x, y + size + 1 + line * _LINE_HEIGHT)
    return sheet


def cropped_picture(source: ImageSource, box: Sequence[float], size: int) -> Image.Image:
    """The part of a picture in one of `ViewFeatures.boxes`, as a square. What lies outside the picture is white."""
    left, top, right, bottom = map(round, box)
    crop = Image.new("RGB", (max(1, right - left), max(1, bottom - top)), "white")
    crop.paste(read_image(source), (-left, -top))
    return Image.fromarray(fit_image(crop, size))


def caption_font(size: int = _FONT_SIZE) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """A system font where there is one, since Pillow's own has only ASCII."""
    for name in ("DejaVuSans.ttf", "Arial.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, size - 1)
    return ImageFont.load_default(size)
