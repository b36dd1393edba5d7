"""`capsie rotation`"""

from pathlib import Path

from capsie_hub.errors import CapsIEError

_FRAMES = {"camera": "the camera's frame (x right, y down, z forward)", "object": "the object's frame"}
UNCERTAIN_DEGREES = 30


def rotation(
    a: Path, b: Path, /, *, model: str = "capsie-32", modes: int = 1, crop: bool | None = None, device: str = "cpu"
) -> None:
    """Estimate the rotation that takes one view of an object to another.

    Args:
        a: The image before the rotation.
        b: The image after it.
        model: A zoo name, a folder or a Hub id.
        modes: List up to this many answers, best first. A symmetric object has several.
        crop: Find the object in each picture and crop to it. The model must have masks, as capsie-dino does.
        device: Such as cpu, cuda or auto.
    """
    import torch

    from capsie_hub.model import CapsIE
    from capsie_hub.rotations import angle_between

    for path in (a, b):
        if path.is_dir():
            raise CapsIEError(f"{path} is a folder. Give two image files.")
    loaded = CapsIE.from_pretrained(model, device=device)
    found = loaded.relative_rotation(a, b, modes=modes, crop=crop)
    print(f"Rotation in {_FRAMES[loaded.config.frame]}:")
    print(f"{'score':>6}  {'degrees':>7}  {'axis x y z':<20}  quaternion x y z w")
    for quaternion, score in zip(found.rotations[0], found.scores[0], strict=True):
        if score.isfinite():
            degrees = angle_between(quaternion, torch.tensor([0.0, 0, 0, 1]))
            axis = " ".join(f"{value:+.3f}" for value in torch.nn.functional.normalize(quaternion[:3], dim=0))
            print(f"{score:6.3f}  {degrees:7.1f}  {axis}  " + " ".join(f"{value:+.4f}" for value in quaternion))
    print(_in_words(float(found.uncertainty[0])))


def _in_words(degrees: float) -> str:
    if degrees < UNCERTAIN_DEGREES:
        return f"The error is probably below {degrees:.0f} degrees."
    return (
        f"This answer is uncertain: it may well be {degrees:.0f} degrees off. The pictures may show different "
        "objects or none, a symmetric object, or views with little in common."
    )
