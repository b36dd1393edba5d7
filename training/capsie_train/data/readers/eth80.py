"""ETH-80 (Leibe and Schiele, 2003) as it is published: car1/car1-066-027.png and so on, beside masks in car1/maps/."""

import re
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.images import natural_key
from capsie_train.data.readers.photographs import Table
from capsie_train.data.stored import Catalogue
from capsie_train.data.views.splits import held_out

VIEW_FILE = re.compile(r"((?:apple|car|cow|cup|dog|horse|pear|tomato)[0-9]+)-([0-9]{3})-([0-9]{3})\.png")
FOLDERS = ("[!.]*", "[0-9]/[0-9]*")  # a common copy numbers its folders: CLASS/OBJECT
ANGLE_STEP = 22.5  # degrees; the file names round its multiples to whole numbers


def read_eth80(root: Path) -> Table | None:
    views: dict[str, dict[tuple[int, int], str]] = {}  # by object, then by the two angles
    for path in (path for folder in FOLDERS for path in root.glob(f"{folder}/*.png")):
        if not (match := VIEW_FILE.fullmatch(path.name)):
            continue
        file = path.relative_to(root).as_posix()
        angles = int(match[2]), int(match[3])
        if (other := views.setdefault(match[1], {}).setdefault(angles, file)) != file:
            raise CapsIEError(f"{root} holds both {other} and {file}. Keep one copy of each view.")
    if not views:
        return None
    names = sorted(views, key=natural_key)
    kinds = [name.rstrip("0123456789") for name in names]
    classes = sorted(set(kinds))
    return Table(
        root,
        Catalogue(names, classes, [classes.index(kind) for kind in kinds], held_out(names).tolist()),
        [[file for _, file in sorted(views[name].items())] for name in names],
        [_rotations(np.array(sorted(views[name]))) for name in names],
    )


def _rotations(angles: np.ndarray) -> np.ndarray:
    """(N, 2) degrees down from the zenith and round the object, whose Y is down, to (N, 4) xyzw object to camera."""
    nearest_step = ANGLE_STEP * np.round(angles / ANGLE_STEP)
    polar, azimuth = np.where(abs(angles - nearest_step) <= 0.5, nearest_step, angles).T
    turns = Rotation.from_euler("yx", np.stack([azimuth, 90 - polar], axis=1), degrees=True)
    return np.asarray(turns.as_quat(), dtype=np.float32)
