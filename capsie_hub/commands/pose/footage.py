"""What `capsie pose` looks at, pictures or a video with their masks and depths, and the overlays that it draws."""

import glob
import itertools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from capsie_hub.commands.bulk import named_images
from capsie_hub.errors import CapsIEError, video_library
from capsie_hub.images.folders import image_files, list_images, natural_key
from capsie_hub.store.files import atomic_path

WRITTEN_VIDEOS = (".mp4", ".mov", ".mkv")
VIDEOS = (*WRITTEN_VIDEOS, ".m4v", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".ts", ".wmv", ".ogv", ".3gp")
FRAME_RATE = 30  # of an overlay video of pictures, which have no times
TICKS = 90_000  # in a second of an overlay video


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
        files += [file for file in named_images(path) if not any(other in file.resolve().parents for other in inner)]
    if not files:
        raise CapsIEError("No images were named. Give the mesh, and then at least one image, folder or video.")
    return list(dict.fromkeys(files))


def frames_to_check(files: list[Path], mask: Path | None, depth: Path | None) -> list[Frame]:
    """All the pictures, or a video's first frame."""
    if is_video(files[0]):
        return [next(video_frames(files[0], mask, depth))]
    if depth and not depth.is_dir() and len(files) > 1:
        raise CapsIEError(f"{depth} is one file, for {len(files)} pictures. Give --depth a folder with one for each.")
    masks = _paired(files, mask, image_files(mask) if mask else [], "masks")
    depths = _paired(files, depth, _depth_files(depth) if depth else [], "depth files")
    return list(map(Frame, files, itertools.count(), masks, depths))


def _paired(files: list[Path], source: Path | None, available: list[Path], kind: str) -> list[Path | None]:
    """For each picture, the file with its name, or else with a name such as 07_depth for 07_rgb."""

    def bare(path: Path) -> str:
        return re.sub(r"rgb|colou?r|image|depth|mask|[\W_]", "", path.stem.casefold())

    if source is None or not source.is_dir():
        return [source] * len(files)
    if len({file.stem for file in files}) < len(files):
        raise CapsIEError(f"Some pictures share a name, so they would share {kind}. Give one folder at a time.")
    by_name = defaultdict(list)
    for path in available:
        by_name[bare(path)].append(path)
    paired = []
    for file in files:
        alike = by_name[bare(file)]
        others = [path for path in alike if path.resolve() != file.resolve()]
        matches = [path for path in others if path.stem == file.stem] or others or alike  # a cut-out is its own mask
        if len(matches) != 1:
            raise CapsIEError(
                f"{source} holds {len(matches)} {kind} named {file.stem}, for {file}. Give each picture one."
            )
        paired.append(matches[0])
    return [*paired]


def _depth_files(source: Path) -> list[Path]:
    arrays = sorted(source.glob("*.npy"), key=natural_key)
    return arrays + list_images(source) if arrays else image_files(source)


def video_frames(file: Path, mask: Path | None, depth: Path | None) -> Iterator[Frame]:
    """Upright, as a player shows them. A folder's depth files go with them in natural order."""
    av = video_library("av")
    if mask and mask.is_dir():
        raise CapsIEError("A video's frames have no names, so --mask cannot be a folder. Give one mask, or a box.")
    depths = _depth_files(depth) if depth else []
    uneven = f"{file} does not have {len(depths)} frames, as {depth} has files. Give one depth file for each frame."
    number = packets = 0
    start = None
    try:
        with file.open("rb") as opened, av.open(opened, metadata_errors="replace") as container:
            if not container.streams.video:
                raise CapsIEError(f"{file} holds no pictures. Give a video, or a folder of frames.")
            stream = container.streams.video[0]
            if depth and stream.frames not in (0, len(depths)):
                raise CapsIEError(uneven)
            for packet in container.demux(stream):
                packets += 1
                for frame in packet.decode():
                    if depth and number >= len(depths):
                        raise CapsIEError(uneven)
                    time = number / float(stream.guessed_rate or FRAME_RATE) if frame.time is None else frame.time
                    start = time if start is None else start
                    image = frame.to_image().rotate(frame.rotation, expand=True)
                    yield Frame(file, number, mask, depths[number] if depth else None, image, round(time - start, 6))
                    number += 1
            if packets < stream.frames:
                warnings.warn(f"{file} ends after {number} of its {stream.frames} frames.", stacklevel=1)
    except av.FFmpegError as error:
        raise CapsIEError(
            f"{file} is damaged at frame {number}, or is no video ({error.strerror}). Copy it again, or convert it."
        ) from None
    if not number:
        raise CapsIEError(f"{file} holds no frames. Copy it again, or convert it.")


def overlay_paths(overlay: Path, files: list[Path]) -> dict[Path, Path]:
    """NAME-pose.jpg, with a number where pictures share a name."""
    counts: Counter[str] = Counter()
    paths = {}
    for file in files:
        counts[file.stem.casefold()] += 1
        count = counts[file.stem.casefold()]
        paths[file] = overlay / f"{file.stem}-pose{f'-{count}' if count > 1 else ''}.jpg"
    return paths


def overlays_at_stake(overlay: Path, files: list[Path]) -> list[Path]:
    if is_video(overlay):
        return [overlay]
    if is_video(files[0]):
        return list(overlay.glob(f"{glob.escape(files[0].stem)}-pose-{'[0-9]' * 6}.jpg"))
    return list(overlay_paths(overlay, files).values())


@contextmanager
def overlay_writer(overlay: Path, files: list[Path]) -> Iterator[Callable[[Frame, Image.Image], None]]:
    """Pictures appear one by one, and a video when it is whole."""
    paths = overlay_paths(overlay, files)

    def write_picture(frame: Frame, image: Image.Image) -> None:
        path = paths[frame.file]
        with atomic_path(path.with_stem(f"{path.stem}-{frame.number:06}") if frame.decoded else path) as partial:
            image.save(partial, quality=92)

    if not is_video(overlay):
        yield write_picture
        return
    av = video_library("av")
    with atomic_path(overlay) as partial, av.open(str(partial.absolute()), "w") as container:
        stream: Any = None
        tick = -1

        def write_frame(frame: Frame, image: Image.Image) -> None:
            nonlocal stream, tick
            encoded = av.VideoFrame.from_image(image.crop((0, 0, image.width // 2 * 2, image.height // 2 * 2)))
            if stream is None:  # players want even sides
                stream = container.add_stream("h264", FRAME_RATE, {"preset": "veryfast"})
                stream.width, stream.height = encoded.width, encoded.height
                stream.codec_context.time_base = Fraction(1, TICKS)
            time = frame.number / FRAME_RATE if frame.time is None else frame.time
            encoded.pts = tick = max(tick + 1, round(time * TICKS))
            encoded.time_base = Fraction(1, TICKS)
            container.mux(stream.encode(encoded))

        yield write_frame
        container.mux(stream.encode())
