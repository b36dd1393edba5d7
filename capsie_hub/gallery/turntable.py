"""The rotations of pictures that make one full turn in even steps."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from capsie_hub.errors import CapsIEError
from capsie_hub.gallery.keys import Key
from capsie_hub.matching.features import ViewFeatures
from capsie_hub.matching.uncertainty import RELIABLE_DEGREES
from capsie_hub.model import CapsIE
from capsie_hub.rotations import angle_between, canonical, multiply
from capsie_hub.viewpoints.angles import about_axis, from_viewpoints

LEAST_PICTURES = 6
COMPARED_DEGREES = 20  # pictures about this far apart are compared, since a smaller turn is mostly noise
LEAST_TOLERANCE = 35  # a step past an object's front can be misjudged by this much, with confidence
UNRELATED_DEGREES = 150  # the uncertainty between pictures of different objects
SEEN_TURNS = (0.7, 1.5)  # of 360 degrees. This must catch a half turn, whose two ends can look alike
NAMED = 6
ADVICE = (
    "Give the pictures in order, in even steps of at most 30 degrees. If the object looks alike from several sides, "
    "or the model cannot follow it, give the angles instead, as rotations= or in a views.csv."
)


def turntable_rotations(model: CapsIE, views: ViewFeatures, names: Sequence[Key]) -> Tensor:
    """(N, 4) object to camera. The axis is the mean of the turns between near pictures, and becomes the object's Z."""
    if model.config.frame != "camera":
        raise CapsIEError("This model cannot find a turntable's axis in the picture. Use one like capsie-dino-224.")
    if (count := len(views)) < LEAST_PICTURES:
        raise CapsIEError(f"A turntable needs at least {LEAST_PICTURES} pictures, and there are {count}. {ADVICE}")
    stride = max(1, round(count * COMPARED_DEGREES / 360))
    step = stride * 360 / count
    found = model.relative_rotation(views, views[torch.arange(count).roll(-stride)], modes=1)
    turns = found.rotations[:, 0]
    vectors = normalize(turns[:, :3]) * angle_between(turns, torch.eye(4)[3]).unsqueeze(1)
    capped = vectors.renorm(2, 0, step)  # or one large gap would outweigh all the steps
    axis = normalize((capped / found.uncertainty.unsqueeze(1) ** 2).sum(0), dim=0)

    seen = float((vectors @ axis).median()) / step
    if not SEEN_TURNS[0] <= seen <= SEEN_TURNS[1]:
        raise CapsIEError(f"The pictures seem to turn by about {360 * seen:.0f} degrees in all, not by 360. {ADVICE}")
    is_off = angle_between(turns, about_axis(axis, torch.tensor(step))) > max(step, LEAST_TOLERANCE)
    _refuse_misfits(is_off, found.uncertainty, stride, names)

    x, y, z = axis if axis[1] + axis[2] < 0 else -axis  # up points up in the picture, or towards the camera
    level = from_viewpoints(torch.zeros(()), -z.clamp(-1, 1).asin().rad2deg())
    first = multiply(about_axis(torch.eye(3)[2], torch.atan2(x, -y).rad2deg()), level)
    return canonical(multiply(about_axis(axis, torch.arange(count) * 360 / count), first))


def _refuse_misfits(is_off: Tensor, uncertainty: Tensor, stride: int, names: Sequence[Key]) -> None:
    """Pair i leads from picture i to the one `stride` later. One uncertain pair may be the model's own mistake."""
    is_doubtful = is_off | (uncertainty > UNRELATED_DEGREES)
    is_stray = is_doubtful & is_doubtful.roll(stride)
    closes_turn = torch.arange(len(names)) >= len(names) - stride
    is_gap = is_off & ((uncertainty < RELIABLE_DEGREES) | closes_turn) & ~is_stray & ~is_stray.roll(-stride)
    misfits = [f"picture {names[i]}" for i in is_stray.nonzero()[:, 0]]
    misfits += [f"the step from {names[i]} to {names[(i + stride) % len(names)]}" for i in is_gap.nonzero()[:, 0]]
    if misfits:
        more = f", and {len(misfits) - NAMED} more" if len(misfits) > NAMED else ""
        raise CapsIEError(f"These do not fit one full turn: {', '.join(misfits[:NAMED])}{more}. {ADVICE}")
