"""The layout: a title, the tiles, and two charts side by side."""

import math

import torch
from PIL import Image

from capsie_hub.commands.bulk import printable
from capsie_hub.commands.inspect.canvas import INK, Canvas
from capsie_hub.commands.inspect.charts import draw_bars, draw_numbers, draw_path, pose_path
from capsie_hub.commands.inspect.tiles import HEAT, Tiles, coloured, draw_tiles
from capsie_hub.commands.inspect.views import Views

WIDTH = 1280
MARGIN = 24
GAP = 10
LINE = 19
TITLE_HEIGHT = 64
HEADING_HEIGHT = 2 * LINE + GAP
LEGEND_HEIGHT = 46
SHOWN_VIEWS = 6
TILES_ACROSS = 6  # for one picture
SMALLEST_TILE = 112
BARS_HEIGHT = 130
PATH_HEIGHT = 420


def draw_page(views: Views, model_name: str, capsules: int) -> Image.Image:
    count = len(views.names)
    shown = sorted({row * count // SHOWN_VIEWS for row in range(SHOWN_VIEWS)})
    tiles = draw_tiles(views, shown, views.busiest(capsules))

    # One picture's tiles wrap onto several rows. Several views have a row each, under one row of titles.
    lines = math.ceil(len(tiles) / TILES_ACROSS) if count == 1 else 1
    across = math.ceil(len(tiles) / lines)
    size = max(SMALLEST_TILE, (WIDTH - 2 * MARGIN + GAP) // max(across, 5) - GAP)
    line_height = LINE + len(shown) * (size + LINE + GAP // 2) + GAP
    legend_top = TITLE_HEIGHT + lines * line_height
    charts_top = legend_top + LEGEND_HEIGHT
    charts_height = HEADING_HEIGHT + min(PATH_HEIGHT, len(shown) * BARS_HEIGHT + LINE)
    canvas = Canvas(max(WIDTH, 2 * MARGIN + across * (size + GAP) - GAP), charts_top + charts_height + MARGIN)

    subject = views.names[0] if count == 1 else f"{count} views"
    subject += f", {len(shown)} of them in full" if len(shown) < count else ""
    canvas.text((MARGIN, MARGIN - 4), f"{printable(model_name)}: {subject}", 20, INK, room=canvas.width - 2 * MARGIN)
    for place, kind in enumerate(tiles):
        line, column = divmod(place, across)
        numbers = [f"{view + 1}. " if place == 0 and count > 1 else "" for view in shown]
        _draw_column(canvas, MARGIN + column * (size + GAP), TITLE_HEIGHT + line * line_height, size, kind, numbers)
    _draw_legend(canvas, legend_top, views)
    if count == 1:
        _draw_one_views_charts(canvas, charts_top, views)
    else:
        _draw_charts_of_views(canvas, charts_top, views, shown)
    return canvas.finished()


def _draw_column(canvas: Canvas, left: int, top: int, size: int, tiles: Tiles, numbers: list[str]) -> None:
    canvas.text((left, top), tiles.title, 14, INK)
    for row, (pixels, caption, number) in enumerate(zip(tiles.pixels, tiles.captions, numbers, strict=True)):
        y = top + LINE + 2 + row * (size + LINE + GAP // 2)
        canvas.picture((left, y), size, size, pixels)
        indent = 7 * len(number)
        canvas.text((left, y + size + 3), number, 11, INK)
        canvas.text((left + indent, y + size + 3), caption, 11, room=size + GAP / 2 - indent)


def _draw_legend(canvas: Canvas, top: int, views: Views) -> None:
    capsules, height, width = views.maps.shape[1:]
    canvas.text((MARGIN + 32, top + 8), "none", anchor="rm")
    canvas.picture((MARGIN + 38, top + 2), 110, 12, coloured(torch.linspace(0, 1, 64), HEAT)[None].byte().numpy())
    canvas.text((MARGIN + 154, top + 8), "its peak", anchor="lm")
    canvas.text(
        (MARGIN + 222, top + 8),
        f"The weight that each of {width} x {height} places routes to a capsule. "
        f"Of the {capsules} capsules, these receive the most.",
        anchor="lm",
    )


def _draw_heading(canvas: Canvas, left: float, top: float, title: str, explanation: str) -> None:
    canvas.text((left, top), title, 14, INK)
    canvas.text((left, top + LINE), explanation)


def _draw_activations_heading(canvas: Canvas, top: int, views: Views) -> None:
    if views.routing_gives_activations:
        origin = "Each is the sum of a capsule's map."
    else:
        origin = "These are not the sums of the maps, so other capsules can lead."
    explanation = f"{origin} The highest is {views.activations.max():.1%}."
    _draw_heading(canvas, MARGIN, top, "Activations", explanation)


def _draw_one_views_charts(canvas: Canvas, top: int, views: Views) -> None:
    _draw_activations_heading(canvas, top, views)
    charts = [views.activations[0]] if views.routing_gives_activations else [views.activations[0], views.routed[0]]
    width = (canvas.width - MARGIN) / len(charts) - MARGIN
    if len(charts) > 1:
        explanation = f"The sum of each capsule's map, on the same scale. The highest is {views.routed.max():.1%}."
        _draw_heading(canvas, 2 * MARGIN + width, top, "Routed weight", explanation)
    for place, values in enumerate(charts):
        left = MARGIN + place * (width + MARGIN)
        draw_bars(canvas, (left, top + HEADING_HEIGHT), width, BARS_HEIGHT, values, float(torch.cat(charts).max()))
        draw_numbers(canvas, (left, top + HEADING_HEIGHT + BARS_HEIGHT), width, len(values))


def _draw_charts_of_views(canvas: Canvas, top: int, views: Views, shown: list[int]) -> None:
    _draw_activations_heading(canvas, top, views)
    width = (canvas.width - MARGIN) / 2 - MARGIN
    height = canvas.height - MARGIN - top - HEADING_HEIGHT
    step = (height - LINE) // len(shown)
    side = step - GAP // 2
    left, bars_width = MARGIN + side + GAP, width - side - GAP
    for row, view in enumerate(shown):
        floor = top + HEADING_HEIGHT + (row + 1) * step
        canvas.picture((MARGIN, floor - side), side, side, views.pictures[view].numpy())
        draw_bars(
            canvas, (left, floor - side), bars_width, side, views.activations[view], views.activations.max().item()
        )
    draw_numbers(canvas, (left, floor), bars_width, views.activations.shape[1])

    path, share = pose_path(views.poses)
    explanation = f"The views in order, along two principal components that hold {share:.0%} of the variance."
    _draw_heading(canvas, 2 * MARGIN + width, top, "Path of the poses", explanation)
    draw_path(canvas, (2 * MARGIN + width, top + HEADING_HEIGHT), (width, height), path, views, shown)
