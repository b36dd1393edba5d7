"""How well a pose explains the photograph, and the chance that the object is there and the pose is right.

That chance is a logistic function of a few cues. They come from the pixels and from the frozen encoder alone, so the
one fit that `training/release.py confidence` makes on rendered scenes serves every model with that encoder.
"""

import functools
import json
import math
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import expit

from capsie_hub.pose.alignment.matching import agreement, share_in_place
from capsie_hub.pose.alignment.outline import colour_histograms, edge_support, inner_edge_support
from capsie_hub.pose.search.refining import EncodedCrop, EncodedRendering
from capsie_hub.pose.target.colours import opponent_colours
from capsie_hub.pose.target.shape import Rendering
from capsie_hub.store.zoo import WEIGHTS_FOLDER

FIT_FILE = WEIGHTS_FOLDER / "confidence.json"
ENOUGH_PIXELS = 112  # across the window. With fewer, any blob of the right colour begins to fit
# A thin object looks alike tilted and near, or flat and far. Only its width tells which, and edges are 2 pixels vague.
THIN = 14  # pixels
# No fit of the shape makes up for other paint, though it would in a sum. Right poses hardly ever differ so much in hue.
OTHER_PAINT = 0.6
COLOUR_CELLS = 16  # across the window
FAINT_HUE = 0.3  # in opponent colours


class Cues(NamedTuple):
    agreement: float  # of the rendering's tokens with the photograph's
    in_place: float  # the share of the rendering's tokens whose best match in the photograph is where they are
    outline: float  # its support by the photograph's edges
    inner_edges: float  # the same for the edges of the rendering's shading and print
    camouflage: float  # how alike the colours inside and around the outline are, as they are for a part of something
    few_pixels: float
    colourless: float  # 1 if the mesh or the photograph has no colours to compare
    other_hue: float


class Evidence(NamedTuple):
    cues: Cues
    width: float  # of the render at its narrowest, in pixels of the photograph or of the render, whichever are fewer
    is_allowed: bool  # by the range of distances, and by the other instances

    @property
    def log_odds(self) -> float:
        bias, weights = _fit()
        return bias + float(weights @ self.cues) if self.is_allowed else -math.inf

    @property
    def confidence(self) -> float:
        is_thick_enough = -math.expm1(-((self.width / THIN) ** 2))
        is_same_paint = float(expit((OTHER_PAINT - self.cues.other_hue) / 0.05))
        return float(expit(self.log_odds)) * is_thick_enough * is_same_paint


def score(seen: EncodedCrop, drawn: EncodedRendering) -> Evidence:
    render = drawn.render
    mask = np.asarray(Image.fromarray(render.mask).resize(seen.picture.shape[:2]))
    pixels = seen.photograph.pixels_across(seen.window)
    is_colourless = not seen.target.shape.has_colours_in(seen.photograph)
    cues = Cues(
        agreement=agreement(render, drawn.tokens.deep, seen.tokens.deep),
        in_place=share_in_place(render, drawn.tokens.deep, seen.tokens.deep),
        outline=edge_support(seen.picture, render),
        inner_edges=inner_edge_support(seen.picture, drawn.picture, mask),
        camouflage=float(np.sqrt(colour_histograms(seen.picture, mask).prod(0)).sum()),
        few_pixels=-math.log(np.clip(pixels / ENOUGH_PIXELS, 0.05, 1)),
        colourless=float(is_colourless),
        other_hue=0.0 if is_colourless else _hue_difference(render, drawn.picture, seen.picture),
    )
    width = _width(render.mask) * min(pixels / len(render.mask), 1)
    return Evidence(cues, width, seen.photograph.allows(render.camera_from_shape))


@functools.cache
def _fit() -> tuple[float, np.ndarray]:
    stored = json.loads(FIT_FILE.read_bytes())
    return stored["bias"], np.array([stored["weights"][name] for name in Cues._fields])


def _hue_difference(render: Rendering, drawn: np.ndarray, seen: np.ndarray) -> float:
    """From 0 to 1. It is the median over the cells on the shape, so a part that is hidden does not count."""
    cover = render.cells(COLOUR_CELLS)[0]
    cells = (Image.fromarray(picture).resize((COLOUR_CELLS,) * 2, Image.Resampling.BOX) for picture in (drawn, seen))
    one, other = (opponent_colours(np.asarray(cell).reshape(-1, 3))[cover >= 0.8 * cover.max(), 1:] for cell in cells)
    gaps, *strengths = np.linalg.norm([one - other, one, other], axis=2)
    return float(np.median(gaps / (sum(strengths) + FAINT_HUE)))


def _width(mask: np.ndarray) -> float:
    """The shorter axis of the ellipse that has the mask's moments."""
    pixels = np.argwhere(mask)
    return 4 * math.sqrt(abs(np.linalg.eigvalsh(np.cov(pixels.T))[0])) if len(pixels) > 1 else 0.0
