"""`capsie rotation`"""

from pathlib import Path

import numpy as np
from tyro.conf import DisallowNone

from capsie_hub.errors import CapsIEError
from capsie_hub.store.zoo import DEFAULT_MODEL

_FRAMES = {"camera": "the camera's frame (x right, y down, z forward)", "object": "the object's frame"}
SHEET_SIZE = 320
# The first picture's orientation is unknown, so any axes would do. These are upright, and seen from a corner.
FIRST_AXES = np.array([[0.866, 0, -0.5], [0.171, -0.940, 0.296], [-0.470, -0.342, -0.814]])


def rotation(
    a: Path,
    b: Path,
    /,
    *,
    model: str = DEFAULT_MODEL,
    modes: int = 1,
    sheet: Path | None = None,
    crop: DisallowNone[bool | None] = None,
    device: str = "cpu",
    overwrite: bool = False,
) -> None:
    """Estimate the rotation that takes one view of an object to another.

    Args:
        a: The image before the rotation.
        b: The image after it.
        model: A zoo name, a folder or a Hub id.
        modes: List up to this many answers, best first. A symmetric object has several.
        sheet: Draw both crops, with a set of axes before and after the turn, into this .png, .jpg or .webp file.
        crop: Crop each picture to its object. By default a model that can find it does so.
        device: Such as cpu, cuda or auto.
        overwrite: Replace the sheet if it exists.
    """
    import torch

    from capsie_hub.commands.bulk import check_picture, printable, write_picture
    from capsie_hub.images.axes import draw_axes
    from capsie_hub.images.sheet import contact_sheet, cropped_picture
    from capsie_hub.matching.uncertainty import RELIABLE_DEGREES
    from capsie_hub.model import CapsIE
    from capsie_hub.rotations import angle_between, to_matrix

    for path in (a, b):
        if path.is_dir():
            raise CapsIEError(f"{path} is a folder. Give two image files.")
    if sheet:
        sheet = check_picture(sheet, "--sheet", [a, b], overwrite=overwrite)
    loaded = CapsIE.from_pretrained(model, device=device)
    if sheet and loaded.config.frame != "camera":
        raise CapsIEError("This model's rotations are in the object's frame, so --sheet cannot draw them. Use another.")
    views = loaded.extract([a, b], crop=crop)
    found = loaded.relative_rotation(views[0], views[1], modes=modes)

    print(printable(f"Rotation by {loaded.name} in {_FRAMES[loaded.config.frame]}:"))
    print(f"{'score':>6}  {'degrees':>7}  {'axis x y z':<20}  quaternion x y z w")
    angles = angle_between(found.rotations[0], torch.tensor([0.0, 0, 0, 1]))
    for quaternion, score, degrees in zip(found.rotations[0], found.scores[0], angles, strict=True):
        if score.isfinite():
            axis = " ".join(f"{value:+.3f}" for value in torch.nn.functional.normalize(quaternion[:3], dim=0))
            print(f"{score:6.3f}  {degrees:7.1f}  {axis}  " + " ".join(f"{value:+.4f}" for value in quaternion))
    bound = float(found.uncertainty[0])
    reliable = bound < RELIABLE_DEGREES
    verdict = "The error is probably below" if reliable else "Unreliable: the error may well be"
    verdict += f" {bound:.0f} degrees."
    doubts = "The pictures may show different objects or none, a symmetric object, or views with little in common."
    if not loaded.config.pair_layers:
        doubts = f"This model has no pair stage, so it cannot tell when it is right. {DEFAULT_MODEL} can."
    print(verdict if reliable else f"{verdict} {doubts}")
    if sheet:
        before, after = map(cropped_picture, (a, b), views.boxes.tolist(), (SHEET_SIZE, SHEET_SIZE))
        turned = draw_axes(after, to_matrix(found.rotations[0, 0]).numpy() @ FIRST_AXES, reliable=reliable)
        caption = f"{printable(b.name)}: turned by {angles[0]:.0f} degrees\n{verdict}"
        cells = [(draw_axes(before, FIRST_AXES), printable(a.name)), (turned, caption)]
        write_picture(sheet, contact_sheet([cells], size=SHEET_SIZE), overwrite=overwrite)
        print(printable(f"Wrote {sheet}"))
