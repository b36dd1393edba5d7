"""`capsie demo --pose`"""

from pathlib import Path

import numpy as np
from PIL import ImageDraw

from capsie_hub.commands.pose import describe
from capsie_hub.model import CapsIE
from capsie_hub.pose.camera import degrees_between
from capsie_hub.pose.estimator import PoseEstimator
from capsie_hub.pose.sample import load_pose_sample
from capsie_hub.sheet import caption_font
from capsie_hub.store.files import atomic_path


def pose_demo(model: str, out: Path, *, overwrite: bool) -> None:
    sample = load_pose_sample()
    estimator = PoseEstimator(CapsIE.from_pretrained(model), sample.mesh)
    found = estimator.estimate(sample.image, intrinsics=sample.intrinsics)
    overlay = estimator.overlay(sample.image, found)
    caption = "A render, not a photograph. The outline and the axes show the estimated pose."
    ImageDraw.Draw(overlay).text((8, 6), caption, "white", caption_font(), stroke_width=2, stroke_fill="black")
    with atomic_path(out, overwrite=overwrite) as partial:
        overlay.save(partial, format=None if out.suffix else "png")
    print(f"{model} searched a picture for a toy engine, given only its mesh and the camera.")
    print("The sample is a render, which is easier than a photograph.")
    print(f"Found: {describe(found)}")
    distance = np.linalg.norm(found.translation - sample.pose[:3, 3])
    print(f"That is {degrees_between(found.matrix, sample.pose):.1f} degrees and {distance:.1f} mm from the true pose.")
    print(f"Wrote {out}")
