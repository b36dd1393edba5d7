"""Where a frame shows the mesh's colours, which finds objects too small or too hidden for the tokens alone."""

import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from capsie_hub.pose.target.shape import Shape
from capsie_hub.pose.target.templates import draw_template, upright_views

BINS = (24, 24, 8)  # of the logarithms of red over green, of blue over green, and of the brightness
VIEWS = 8
FRAME_ODDS = 3  # against the object, for a colour that is as common in the frame as on the mesh


def mesh_colours(shape: Shape) -> np.ndarray:
    """(N, 3) pixels of renderings from all round. A colourless mesh has none: its grey says nothing of the object."""
    renderings = [draw_template(shape, view) for view in upright_views(VIEWS)]
    return np.concatenate([render.colours[render.mask & (not shape.is_colourless)] for render in renderings])


def mesh_histogram(colours: np.ndarray) -> np.ndarray:
    return _counts(_bins(colours), blur=1) / max(len(colours), 1)


def opponent_colours(pixels: np.ndarray) -> np.ndarray:
    """(..., 3): brightness counts for less than hue, since shading changes it within one object."""
    red, green, blue = np.moveaxis(np.log(pixels + np.float32(30)), -1, 0)
    return np.stack([(red + green + blue) / 6, red - green, (red + green) / 2 - blue], axis=-1)


class FrameColours:
    def __init__(self, image: Image.Image) -> None:
        self.pixels = np.asarray(image)
        self._histogram = _counts(_bins(self.pixels), blur=0.7) / (image.width * image.height)

    def chances(self, histogram: np.ndarray, pixels: np.ndarray) -> Tensor:
        """For (..., 3) pixels of this frame: how likely each is to show a mesh with that histogram."""
        by_bin = histogram / (histogram + FRAME_ODDS * self._histogram + 1e-6)
        return torch.from_numpy(by_bin[_bins(pixels)]).float()


def _bins(colours: np.ndarray) -> np.ndarray:
    """Ratios of channels change little with the light's strength."""
    red, green, blue = np.moveaxis(np.log(colours + np.float32(12)), -1, 0)
    scaled = 6 * (red - green) + 12, 6 * (blue - green) + 12, 2.5 * ((red + green + blue) / 3 - 2.5)
    return np.asarray(np.ravel_multi_index([values.astype(int) for values in scaled], BINS, mode="clip"))


def _counts(bins: np.ndarray, blur: float) -> np.ndarray:
    counts = np.bincount(bins.ravel(), minlength=np.prod(BINS)).reshape(BINS).astype(float)
    return np.asarray(ndimage.gaussian_filter(counts, blur, mode="nearest").ravel())
