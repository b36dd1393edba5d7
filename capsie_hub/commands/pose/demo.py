"""`capsie demo --pose` and `--track`"""

from pathlib import Path

import numpy as np
from PIL import ImageDraw

from capsie_hub.commands.pose import describe
from capsie_hub.images.sheet import caption_font
from capsie_hub.model import CapsIE
from capsie_hub.pose.cameras.geometry import degrees_between
from capsie_hub.pose.estimator import PoseEstimator
from capsie_hub.pose.sample import load_pose_sample, sample_frames
from capsie_hub.store.files import atomic_path

FRAMES = 48
CAPTION = "A render, not a photograph. The outline and the axes show the estimated pose."


def pose_demo(model: str, out: Path, *, track: bool, overwrite: bool) -> None:
    sample = load_pose_sample()
    loaded = CapsIE.from_pretrained(model)
    estimator = PoseEstimator(loaded, sample.mesh)
    frames, truths = zip(*sample_frames(sample, FRAMES if track else 1), strict=True)
    if track:
        poses = list(estimator.track(frames, box=sample.box, intrinsics=sample.intrinsics))
        print(f"{loaded.name} found a toy engine in a box, and followed it through {FRAMES} rendered frames.")
    else:
        poses = [estimator.estimate(sample.image, intrinsics=sample.intrinsics)]
        print(f"{loaded.name} searched a picture for a toy engine, given only its mesh and the camera.")
        print(f"Found: {describe(poses[0].to_dict())}")
    overlays = list(map(estimator.overlay, frames, poses))
    for overlay in overlays:
        ImageDraw.Draw(overlay).text((8, 6), CAPTION, "white", caption_font(), stroke_width=2, stroke_fill="black")
    animation = {"save_all": True, "append_images": overlays[1:], "duration": 70, "loop": 0} if track else {}
    with atomic_path(out, overwrite=overwrite) as partial:
        overlays[0].save(partial, None if out.suffix else "gif" if track else "png", **animation)
    found, true = np.stack([pose.matrix for pose in poses]), np.stack(truths)
    degrees, distances = degrees_between(found, true), np.linalg.norm((found - true)[:, :3, 3], axis=1)
    error = f"{degrees.max():.1f} degrees and {distances.max():.1f} mm"
    print(f"That is {'at most ' * track}{error} from the true pose.")
    print(f"The sample is a render, which is easier than a photograph.\nWrote {out}")
