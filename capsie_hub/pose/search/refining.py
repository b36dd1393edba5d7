"""From a rough pose to a precise one: matched tokens move it first, and the outline then makes it exact."""

from typing import NamedTuple

import numpy as np

from capsie_hub.pose.alignment.fitting import Matches, Term, robust_fit
from capsie_hub.pose.alignment.matching import token_matches
from capsie_hub.pose.alignment.outline import Edges
from capsie_hub.pose.alignment.surface import depth_terms
from capsie_hub.pose.cameras.geometry import Photograph, Window
from capsie_hub.pose.target.network import Tokens
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.shape import Rendering, Shape

CROP_MARGIN = 1.25
STRIDES = (0.027, 0.018, 0.013)  # of the search for edges, in half widths of the window
TOKEN_TOLERANCES = (0.3, 0.2, 0.12, 0.08, 0.08)
OUTLINE_TOLERANCES = (0.08, 0.04, 0.04)
TOKEN_SHARE = 0.1  # of the tokens' matches beside the outline's


class EncodedCrop(NamedTuple):
    """The photograph around a rough pose. It is encoded once, for every pose that is tried there."""

    photograph: Photograph
    window: Window
    picture: np.ndarray  # (S, S, 3)
    tokens: Tokens


class EncodedRendering(NamedTuple):
    """A pose, drawn and encoded through a crop's window. It serves both to score the pose and to refine it."""

    render: Rendering
    picture: np.ndarray
    tokens: Tokens


def encoded_crop(target: Target, photograph: Photograph, camera_from_shape: np.ndarray) -> EncodedCrop:
    window = target.shape.window(camera_from_shape, CROP_MARGIN)
    picture = photograph.crop(window, target.network.in_whole_patches(target.settings.refine_size))
    return EncodedCrop(photograph, window, picture, target.network.tokens(picture))


def encoded_rendering(target: Target, seen: EncodedCrop, camera_from_shape: np.ndarray) -> EncodedRendering:
    render = target.shape.draw(camera_from_shape, seen.window)
    picture = render.picture(len(seen.picture), detail=seen.photograph.pixels_across(seen.window))
    return EncodedRendering(render, picture, target.network.tokens(picture))


def refine(target: Target, seen: EncodedCrop, start: EncodedRendering) -> np.ndarray:
    """One round, which runs no network."""
    matches = token_matches(start.render, start.tokens.shallow, seen.tokens.shallow)
    terms = [matches, *depth_terms(seen.photograph, start.render)]
    matched = robust_fit(start.render.camera_from_shape, terms, seen.window, TOKEN_TOLERANCES)
    return fit_outline(target.shape, seen.photograph, matched, seen.window, matches)


def fit_outline(
    shape: Shape, photograph: Photograph, camera_from_shape: np.ndarray, window: Window, tokens: Matches | None = None
) -> np.ndarray:
    """The tokens' matches hold what the outline leaves free, such as the turn of a printed can."""
    edges = None
    for stride in STRIDES:
        render = shape.draw(camera_from_shape, window)
        edges = edges or Edges(photograph, window, render.mask)
        outline = edges.matches(render, stride)
        terms: list[Term] = [outline, *depth_terms(photograph, render)]
        if tokens is not None:
            terms.append(tokens.scaled(TOKEN_SHARE * len(outline.points) / (tokens.weights.sum() + 1e-9)))
        camera_from_shape = robust_fit(camera_from_shape, terms, window, OUTLINE_TOLERANCES)
    return camera_from_shape
