"""An object that is prepared for the search."""

import math

import numpy as np

from capsie_hub.pose.cameras.geometry import look_at
from capsie_hub.pose.settings import SearchSettings
from capsie_hub.pose.target.colours import mesh_colours, mesh_histogram, opponent_colours
from capsie_hub.pose.target.network import Network
from capsie_hub.pose.target.ranking import Ranker
from capsie_hub.pose.target.shape import Shape
from capsie_hub.pose.target.templates import Templates, spread_cells

UP_TOLERANCE = 40  # degrees
WORDS = 12  # tokens of each template that are looked for in a frame


class Target:
    """It does not change once it is made, so threads can share it. `up` is a unit vector in the shape's frame."""

    def __init__(
        self, network: Network, shape: Shape, templates: Templates, settings: SearchSettings, up: np.ndarray | None
    ) -> None:
        self.network = network
        self.shape = shape
        self.templates = templates
        self.settings = settings
        self.up = up
        self.symmetries = np.eye(4)[None]  # (N, 4, 4) in the shape's frame, if the user declares more
        self.ranker = Ranker(templates, shape.hull, network.ranking_channels)
        colours = mesh_colours(shape)
        self.histogram = mesh_histogram(colours)
        self.mean_colour = opponent_colours(colours).sum(0) / max(len(colours), 1)
        cells = np.stack([spread_cells(cover, WORDS) for cover in templates.cover.numpy()])
        self.words = templates.tokens[np.arange(len(cells))[:, None], cells, network.locating_channels].float()
        self.is_allowed = np.ones(len(self.ranker.rotations), bool)  # for each of the ranker's rotations
        if up is not None and (is_upright := _is_upright(self.ranker.rotations @ up)).any():
            self.is_allowed = is_upright

    def stands(self, camera_from_shape: np.ndarray) -> bool:
        """Whether a pose agrees with `up`."""
        return bool(_is_upright((look_at(camera_from_shape[:3, 3]) @ camera_from_shape[:3, :3] @ self.up)[None])[0])


def _is_upright(ups: np.ndarray) -> np.ndarray:
    """Whether each (N, 3) direction is about where up is for a level camera, or for one that looks down."""
    pitch = np.arctan2(-ups[:, 2], -ups[:, 1]).clip(0, np.pi / 2)
    return np.asarray(-ups[:, 1] * np.cos(pitch) - ups[:, 2] * np.sin(pitch) > math.cos(math.radians(UP_TOLERANCE)))
