"""A confusion matrix as a picture."""

from collections import Counter
from collections.abc import Hashable, Sequence

from PIL import Image, ImageDraw

from capsie_hub.commands.bulk import printable
from capsie_hub.images import natural_key
from capsie_hub.images.sheet import caption_font

MAX_CLASSES = 40
MAX_NAME = 30  # characters
CELL = 36
GAP = 8
LINE = 20
RIGHT_COLOUR = (30, 100, 180)
WRONG_COLOUR = (200, 70, 30)


def draw_confusion(pairs: Sequence[tuple[Hashable, Hashable]]) -> Image.Image:
    """Counts of (true, predicted) pairs: a row for each true class, shaded by the share of that row."""
    counts = Counter(pairs)
    totals = Counter(true for true, _ in pairs)
    mistakes = Counter(label for true, predicted in pairs if true != predicted for label in (true, predicted))
    classes = sorted({label for pair in counts for label in pair}, key=lambda label: (-mistakes[label], str(label)))
    title = f"Rows: true class. Columns: predicted class. {len(pairs)} held-out images."
    if len(classes) > MAX_CLASSES:
        title += f" These are the {MAX_CLASSES} most confused of {len(classes)} classes."
    classes = sorted(classes[:MAX_CLASSES], key=lambda label: natural_key(str(label)))

    font = caption_font()
    names = [_shortened(printable(str(label))) for label in classes]
    margin = round(max(map(font.getlength, names))) + 2 * GAP
    side = CELL * len(classes)
    top = GAP + LINE + margin
    picture = Image.new(
        "RGB", (max(margin + side, GAP + round(font.getlength(title))) + GAP, top + side + GAP), "white"
    )
    draw = ImageDraw.Draw(picture)
    draw.text((GAP, GAP), title, "black", font)
    headings = Image.new("RGB", (margin, side), "white")  # the columns' names, written as rows and then turned
    for row, (true, name) in enumerate(zip(classes, names, strict=True)):
        y = top + row * CELL
        draw.text((margin - GAP, y + CELL / 2), name, "black", font, anchor="rm")
        ImageDraw.Draw(headings).text((GAP, (row + 0.5) * CELL), name, "black", font, anchor="lm")
        for column, predicted in enumerate(classes):
            x = margin + column * CELL
            count = counts[true, predicted]
            share = count / max(1, totals[true])
            colour = RIGHT_COLOUR if true == predicted else WRONG_COLOUR
            shade = tuple(round(255 + share * (value - 255)) for value in colour)
            draw.rectangle((x, y, x + CELL, y + CELL), shade, "lightgrey")
            if count:
                draw.text((x + CELL / 2, y + CELL / 2), str(count), "white" if share > 0.6 else "black", font, "mm")
    picture.paste(headings.transpose(Image.Transpose.ROTATE_90), (margin, top - margin))
    return picture


def _shortened(name: str) -> str:
    """Without its middle, since names differ at either end."""
    kept = (MAX_NAME - 3) // 2
    return name if len(name) <= MAX_NAME else f"{name[:kept]}...{name[-kept:]}"
