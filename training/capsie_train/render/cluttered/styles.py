"""How the cluttered scenes differ."""

from typing import NamedTuple


class Style(NamedTuple):
    # For each way to frame: its share of the views, and the least and most of the width that the object spans.
    framings: tuple[tuple[float, float, float], ...]
    studio: float  # the share of the samples that are drawn in the 3DIEBench scene
    printed: float  # the share of the meshes that get print; plain shapes have their own
    weathered: float  # the share of the others that get stains
    rolled: float  # the share of the objects whose views are not upright
    far_apart: float  # the share of the objects whose views lie all round them
    far_reach: tuple[int, int, int] = (130, 50, 15)  # the most that those stray in azimuth, elevation and roll
    small_turns: float = 0  # the share of the objects whose views are only a few degrees apart
    shared_surroundings: float = 0  # the share of the objects whose views have one background, light and lens
    thickened: float = 0  # the share of the objects whose thin axes are stretched, since panels show little depth
    empty_views: float = 0  # the share of the objects whose last two training views show only noise or a background


STYLES = {
    "cluttered": Style(
        framings=((0.63, 0.74, 1.0), (0.19, 0.55, 0.8), (0.08, 0.34, 0.6), (0.03, 0.16, 0.34), (0.07, 1.0, 1.4)),
        studio=0.2,
        printed=0.25,
        weathered=0.4,
        rolled=0.5,
        far_apart=0.2,
    ),
    "handheld": Style(
        framings=((0.6, 0.76, 1.0), (0.14, 0.55, 0.8), (0.06, 0.34, 0.6), (0.03, 0.16, 0.34), (0.17, 1.0, 1.8)),
        studio=0.08,
        printed=0.33,
        weathered=0.6,
        rolled=0.4,
        far_apart=0.35,
        small_turns=0.1,
        shared_surroundings=0.6,
        thickened=0.7,
        empty_views=0.025,
    ),
}
STYLES["handheld-mixed"] = STYLES["handheld"]._replace(studio=0.28)
# As people walk round an object. With fewer half turns, a pair stage learns that they never happen.
STYLES["handheld-round"] = STYLES["handheld"]._replace(far_apart=0.75, far_reach=(180, 16, 7), rolled=0.15)
