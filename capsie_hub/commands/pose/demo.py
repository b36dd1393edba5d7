"""`capsie demo --pose` and `--track`"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from capsie_hub.commands.pose import describe
from capsie_hub.images.sheet import caption_font
from capsie_hub.model import CapsIE
from capsie_hub.pose.cameras.geometry import degrees_between
from capsie_hub.pose.estimator import PoseEstimator
from capsie_hub.pose.sample import load_pose_sample, sample_frames
from capsie_hub.store.files import atomic_path

FRAMES = 48
CAPTION = "A render, not a photograph. The outline and the axes show the estimated pose."


def pose_demo(model: str, out: Path, *, overwrite: bool) -> None:
    sample = load_pose_sample()
    estimator = PoseEstimator(CapsIE.from_pretrained(model), sample.mesh)
    found = estimator.estimate(sample.image, intrinsics=sample.intrinsics)
    overlay = _captioned(estimator.overlay(sample.image, found))
    with atomic_path(out, overwrite=overwrite) as partial:
        overlay.save(partial, format=None if out.suffix else "png")
    print(f"{model} searched a picture for a toy engine, given only its mesh and the camera.")
    print("The sample is a render, which is easier than a photograph.")
    print(f"Found: {describe(found.to_dict())}")
    distance = np.linalg.norm(found.translation - sample.pose[:3, 3])
    print(f"That is {degrees_between(found.matrix, sample.pose):.1f} degrees and {distance:.1f} mm from the true pose.")
    print(f"Wrote {out}")


def track_demo(model: str, out: Path, *, overwrite: bool) -> None:
    sample = load_pose_sample()
    estimator = PoseEstimator(CapsIE.from_pretrained(model), sample.mesh)
    frames, truths = zip(*sample_frames(sample, FRAMES), strict=True)
    poses = list(estimator.track(frames, box=sample.box, intrinsics=sample.intrinsics))
    first, *later = (_captioned(estimator.overlay(*pair)) for pair in zip(frames, poses, strict=True))
    with atomic_path(out, overwrite=overwrite) as partial:
        first.save(partial, None if out.suffix else "gif", save_all=True, append_images=later, duration=70, loop=0)
    degrees = degrees_between(np.stack([found.matrix for found in poses]), np.stack(truths))
    print(f"{model} found a toy engine in a box, and followed it through {FRAMES} rendered frames.")
    print(f"It was {np.median(degrees):.1f} degrees from the true pose in the median, and {degrees.max():.1f} at most.")
    print(f"Wrote {out}")


def _captioned(overlay: Image.Image) -> Image.Image:
    ImageDraw.Draw(overlay).text((8, 6), CAPTION, "white", caption_font(), stroke_width=2, stroke_fill="black")
    return overlay
