"""From a rough pose to a precise one: matched tokens move it first, and the outline then makes it exact."""

from typing import NamedTuple

import numpy as np

from capsie_hub.pose.alignment.fitting import Matches
from capsie_hub.pose.alignment.matching import token_matches
from capsie_hub.pose.alignment.outline import Edges
from capsie_hub.pose.alignment.surface import fit_rendering
from capsie_hub.pose.cameras.geometry import Photograph
from capsie_hub.pose.target.network import Tokens
from capsie_hub.pose.target.prepared import Target
from capsie_hub.pose.target.shape import Rendering

CROP_MARGIN = 1.25
STRIDES = (0.027, 0.018, 0.013)  # of the search for edges, in half widths of the window
TOKEN_TOLERANCES = (0.3, 0.2, 0.12, 0.08, 0.08)
OUTLINE_TOLERANCES = (0.08, 0.04, 0.04)
TOKEN_SHARE = 0.1  # of the tokens' matches beside the outline's


class EncodedRendering(NamedTuple):
    """A pose, drawn and encoded through a crop's window. It serves both to score the pose and to refine it."""

    render: Rendering
    picture: np.ndarray
    tokens: Tokens


class EncodedCrop:
    """The photograph around a rough pose. It is encoded once, for every pose that is tried there."""

    def __init__(self, target: Target, photograph: Photograph, camera_from_shape: np.ndarray) -> None:
        self.target = target
        self.photograph = photograph
        self.window = target.shape.window(camera_from_shape, CROP_MARGIN)
        self.picture = photograph.crop(self.window, target.network.in_whole_patches(target.settings.refine_size))
        self.tokens = target.network.tokens(self.picture[None])[0]

    def draw(self, camera_from_shape: np.ndarray) -> EncodedRendering:
        render = self.target.shape.draw(camera_from_shape, self.window)
        picture = render.picture(len(self.picture), detail=self.photograph.pixels_across(self.window))
        return EncodedRendering(render, picture, self.target.network.tokens(picture[None])[0])

    def refine(self, start: EncodedRendering) -> np.ndarray:
        """One round, which runs no network."""
        matches = token_matches(start.render, start.tokens.shallow, self.tokens.shallow)
        return self.fit_outline(fit_rendering(self.photograph, start.render, TOKEN_TOLERANCES, matches), matches)

    def fit_outline(self, camera_from_shape: np.ndarray, *tokens: Matches) -> np.ndarray:
        """The tokens' matches hold what the outline leaves free, such as the turn of a printed can."""
        edges = None
        for stride in STRIDES:
            render = self.target.shape.draw(camera_from_shape, self.window)
            edges = edges or Edges(self.photograph, self.window, render.mask)
            outline = edges.matches(render, stride)
            lighter = (one.scaled(TOKEN_SHARE * len(outline.points) / (one.weights.sum() + 1e-9)) for one in tokens)
            camera_from_shape = fit_rendering(self.photograph, render, OUTLINE_TOLERANCES, outline, *lighter)
        return camera_from_shape
