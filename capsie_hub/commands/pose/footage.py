"""What `capsie pose` looks at, pictures or a video with their masks and depths, and the overlays that it draws."""

import glob
import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from capsie_hub.commands.bulk import named_images, note
from capsie_hub.errors import CapsIEError, video_library
from capsie_hub.images.folders import image_files, list_images, natural_key
from capsie_hub.pose.cameras.video import FRAME_RATE, decoded_frames, shown_frames
from capsie_hub.store.files import atomic_path

WRITTEN_VIDEOS = (".mp4", ".mov", ".mkv")
VIDEOS = (*WRITTEN_VIDEOS, ".m4v", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".ts", ".wmv", ".ogv", ".3gp")
TICKS = 90_000  # in a second of an overlay video
LONGEST_NAME = 230  # bytes, which leaves room for a suffix within the 255 of most file systems
NUMBER = re.compile(r"([0-9]+(?:\.[0-9]+)?)")
TIME = re.compile(r"[0-9]+\.[0-9]+|[1-9][0-9]{6,}")  # seconds, or too many ticks for a frame's number


class Frame(NamedTuple):
    file: Path
    number: int  # from 0
    mask: Path | None = None
    depth: Path | None = None
    decoded: Image.Image | None = None  # of a video
    time: float | None = None  # seconds since a video's first frame

    @property
    def image(self) -> Path | Image.Image:
        return self.decoded or self.file

    @property
    def label(self) -> str:
        return f"{self.file}, frame {self.number}" if self.decoded else str(self.file)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEOS and not path.is_dir()


def named_files(images: list[Path], *others: Path | None) -> list[Path]:
    """Without the overlays, masks and depths that are in a subfolder."""
    if videos := list(filter(is_video, images)):
        if len(images) > 1:
            raise CapsIEError(f"{videos[0]} is a video, and other pictures or videos were given. Give it alone.")
        return videos
    apart = [other.resolve() for other in others if other]
    files = []
    for path in images:
        inner = [other for other in apart if path.resolve() in other.parents and other.is_dir()]
        pictures = _in_order(named_images(path))
        files += [file for file in pictures if not any(other in file.resolve().parents for other in inner)]
    if not files:
        raise CapsIEError("No images were named. Give the mesh, and then at least one image, folder or video.")
    return list(dict.fromkeys(files))


def _in_order(files: list[Path]) -> list[Path]:
    """In natural order, but with 12.05 before 12.1. If there is a 12.10 too, they are no decimals."""
    keys = {}
    for file in files:
        parts = enumerate(NUMBER.split(file.stem.casefold()))
        keys[file] = (file.parent, file.suffix, *(Decimal(part) if index % 2 else part for index, part in parts))
    if len(set(keys.values())) < len(files):
        return sorted(files, key=natural_key)
    return sorted(files, key=lambda file: (natural_key(file.parent), keys[file][2:]))


def listed_frames(files: list[Path], mask: Path | None, depth: Path | None) -> list[Frame]:
    """The files of each frame. A video's depth files go with its frames in order, and without any it has one entry."""
    depths = _depth_files(depth) if depth else []
    if is_video(video := files[0]):
        if mask and mask.is_dir():
            raise CapsIEError("A video's frames have no names, so --mask cannot be a folder. Give one mask, or a box.")
        if depth and (count := sum(1 for _ in decoded_frames(video))) != len(depths):  # headers count hidden frames too
            raise CapsIEError(f"{video} shows {count} frames, and {depth} has {len(depths)} files. Give one for each.")
        return [Frame(video, number, mask, path) for number, path in enumerate(depths)] or [Frame(video, 0, mask)]
    if depth and not depth.is_dir() and len(files) > 1:
        raise CapsIEError(f"{depth} is one file, for {len(files)} pictures. Give --depth a folder with one for each.")
    masks = _paired_by_name(files, mask, image_files(mask) if mask else [], "masks")
    paired = _paired_by_time(files, depths) or _paired_by_name(files, depth, depths, "depth files")
    return list(map(Frame, files, itertools.count(), masks, paired))


def _paired_by_name(files: list[Path], source: Path | None, available: list[Path], kind: str) -> list[Path | None]:
    """For each picture, the file with its name, or else with a name such as 07_depth for 07_rgb."""
    if source is None or not source.is_dir():
        return [source] * len(files)
    if len({file.stem for file in files}) < len(files):
        raise CapsIEError(f"Some pictures share a name, so they would share {kind}. Give one folder at a time.")
    by_name = defaultdict(list)
    for path in available:
        by_name[_bare_name(path)].append(path)
    paired: list[Path | None] = []
    for file in files:
        alike = by_name[_bare_name(file)]
        others = [path for path in alike if path.resolve() != file.resolve()]
        matches = [path for path in others if path.stem == file.stem] or others or alike  # a cut-out is its own mask
        if len(matches) != 1:
            raise CapsIEError(
                f"{source} holds {len(matches)} {kind} named {file.stem}, for {file}. Give each picture one."
            )
        paired.append(matches[0])
    return paired


def _bare_name(path: Path) -> str:
    return re.sub(r"rgb|colou?r|image|depth|mask|(?!(?<=\d)\.\d)[\W_]", "", path.stem.casefold())


def _paired_by_time(files: list[Path], depths: list[Path]) -> list[Path | None]:
    """For each picture, the depth that is nearest in time, if within half a frame. Empty unless names are times."""
    pictures = {file.resolve() for file in files}
    depths = [path for path in depths if path.resolve() not in pictures]
    stamps = [TIME.findall(path.stem) for path in (*files, *depths)]
    rests = {_bare_name(Path(TIME.sub("", path.name, count=1))) for path in depths}
    clocks = {tuple(re.findall("[0-9]{2,}", TIME.sub("", path.stem))) for path in (*files, *depths)}  # such as minutes
    is_named_alike = {_bare_name(file) for file in files} <= {_bare_name(path) for path in depths}
    if is_named_alike or len(rests) != 1 or len(clocks) != 1 or any(len(found) != 1 for found in stamps):
        return []
    times, depth_times = np.split(np.array(stamps, float)[:, 0], [len(files)])
    intervals = [np.median(np.diff(np.sort(series))) for series in (times, depth_times) if len(series) > 1]
    tolerance = min(intervals, default=np.inf) / 2
    all_gaps = (np.abs(depth_times - time) for time in times)
    paired = [depths[gaps.argmin()] if gaps.min() <= tolerance else None for gaps in all_gaps]
    if not any(paired):
        raise CapsIEError(f"No file in {depths[0].parent} is within half a frame of a picture's time. Check the names.")
    if missing := paired.count(None):
        note(f"{missing} of {len(files)} pictures have no depth within half a frame of their time, and go without.")
    return paired


def _depth_files(source: Path) -> list[Path]:
    arrays = [path for path in source.glob("[!.]*") if path.suffix.lower() in (".npy", ".exr")]
    return _in_order(arrays + list_images(source) if arrays else image_files(source))


def listed(frames: list[Frame], number: int) -> Frame:
    return frames[min(number, len(frames) - 1)]


def video_frames(frames: list[Frame]) -> Iterator[Frame]:
    for number, (image, time) in enumerate(shown_frames(frames[0].file)):
        yield listed(frames, number)._replace(number=number, decoded=image, time=time)


def shortened(name: str) -> str:
    """Its end, which tells frames apart."""
    return name if len(os.fsencode(name)) <= LONGEST_NAME else os.fsencode(name)[-LONGEST_NAME:].decode(errors="ignore")


def overlay_paths(overlay: Path, files: list[Path]) -> dict[Path, Path]:
    """NAME-pose.jpg, with a number where pictures share a name."""
    counts: Counter[str] = Counter()
    paths = {}
    for file in files:
        stem = shortened(file.stem)
        counts[stem.casefold()] += 1
        count = counts[stem.casefold()]
        paths[file] = overlay / f"{stem}-pose{f'-{count}' if count > 1 else ''}.jpg"
    return paths


def overlay_targets(overlay: Path, files: list[Path]) -> list[Path]:
    if is_video(overlay):
        return [overlay]
    if is_video(files[0]):
        return list(overlay.glob(f"{glob.escape(shortened(files[0].stem))}-pose-{'[0-9]' * 6}.jpg"))
    return list(overlay_paths(overlay, files).values())


def write_overlays(overlay: Path, files: list[Path], drawn: Iterable[tuple[Frame, Image.Image]]) -> None:
    """Pictures appear one by one, and a video when it is whole."""
    if not is_video(overlay):
        paths = overlay_paths(overlay, files)
        for frame, image in drawn:
            path = paths[frame.file]
            with atomic_path(path.with_stem(f"{path.stem}-{frame.number:06}") if frame.decoded else path) as partial:
                image.save(partial, quality=92)
        return
    av = video_library("av")
    with atomic_path(overlay) as partial, av.open(str(partial.absolute()), "w") as container:
        stream = container.add_stream("h264", FRAME_RATE, {"preset": "veryfast"})
        stream.codec_context.time_base = Fraction(1, TICKS)
        tick = -1
        for frame, image in drawn:
            encoded = av.VideoFrame.from_image(image.crop((0, 0, image.width // 2 * 2, image.height // 2 * 2)))
            if tick < 0:  # players want even sides
                stream.width, stream.height = encoded.width, encoded.height
            time = frame.number / FRAME_RATE if frame.time is None else frame.time
            encoded.pts = tick = max(tick + 1, round(time * TICKS))
            encoded.time_base = Fraction(1, TICKS)
            container.mux(stream.encode(encoded))
        container.mux(stream.encode())
