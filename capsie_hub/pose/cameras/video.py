"""The frames of a video file, as a player shows them."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from capsie_hub.errors import CapsIEError, video_library

FRAME_RATE = 30  # where none is stated
HDR_TRANSFERS = (16, 18)  # PQ and HLG, in the numbers of ITU-T H.273
WIDE_PRIMARIES = (9, 11, 12)  # BT.2020, DCI-P3 and Display P3
AUDIO_PADDING = 0.15  # seconds that an audio codec may add to the stated duration


def shown_frames(file: Path) -> Iterator[tuple[Image.Image, float]]:
    """Upright sRGB pictures with square pixels, and their seconds since the first."""
    filters = None
    for frame, stream, seconds in decoded_frames(file):
        filters = filters or _filters(frame, stream.sample_aspect_ratio or 1)
        graph = _filter_graph(frame.width, frame.height, frame.format.name, filters)
        graph.push(frame)
        yield graph.pull().to_image(), seconds


def decoded_frames(file: Path) -> Iterator[tuple[Any, Any, float]]:
    """PyAV's frames with their stream and time. A file that was cut short raises after the frames that it has."""
    av = video_library("av")
    if not file.stat().st_size:
        raise CapsIEError(f"{file} is empty. Copy it again.")
    count = 0
    start = seconds = end = 0.0
    try:
        with file.open("rb") as opened, av.open(opened, metadata_errors="replace") as container:
            stream = container.streams.best("video")
            if stream is None:
                raise CapsIEError(f"{file} holds no pictures. Give a video, or a folder of frames.")
            interval = 1 / float(stream.guessed_rate or FRAME_RATE)
            is_avi = container.format.name == "avi"  # which stores only decoding times, and counts them in `frames`
            duration = float(stream.frames * stream.time_base) if is_avi else (container.duration or 0) / av.time_base
            if stream.duration and not is_avi:  # an MP4's duration leaves out the time before a late start
                duration = max(duration, float(((stream.start_time or 0) + stream.duration) * stream.time_base))
            tolerance = 1.5 * interval + AUDIO_PADDING * bool(container.streams.audio)
            for packet in container.demux():  # of all the streams, since the sound may outlast the pictures
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                for frame in packet.decode() if packet.stream is stream else ():
                    ticks = frame.dts if is_avi else frame.pts
                    stamp = 0 if ticks is None else float(ticks * stream.time_base)
                    if not count or stamp - start <= seconds:  # times may be missing, or start again in a joined file
                        start = stamp - (seconds + interval if count else 0)
                    seconds = stamp - start
                    yield frame, stream, round(seconds, 6)
                    count += 1
    except av.FFmpegError as error:
        raise CapsIEError(
            f"{file} is damaged at frame {count}, or is no video ({error.strerror}). Copy it again, or convert it."
        ) from None
    if not count:
        raise CapsIEError(f"{file} holds no frames. Copy it again, or convert it.")
    if end + tolerance < duration:
        raise CapsIEError(f"{file} is cut short: it ends after {end:.2f} of its {duration:.2f} seconds. Copy it again.")


def _filters(frame: Any, pixel_aspect: Any) -> tuple[tuple[str, ...], ...]:
    """FFmpeg's filters with their arguments."""
    scale = f"w={round(frame.width * pixel_aspect)}:h={frame.height}:flags=bicubic+accurate_rnd+full_chroma_int"
    if frame.color_trc in HDR_TRANSFERS:
        scale += ":out_transfer=iec61966-2-1"
    if frame.color_primaries in WIDE_PRIMARIES:
        scale += ":out_primaries=bt709"
    filters = [("scale", f"{scale}:intent=relative_colorimetric"), ("format", "rgb24")]
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        # A stored pixel (x, y) is shown at (a x + c y, b x + d y).
        a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
        if abs(b) > abs(a):
            filters.append(("transpose", "cclock_flip"))
            a, d = c, b
        return (*filters, *((flip,) for flip, sign in (("hflip", a), ("vflip", d)) if sign < 0))
    return tuple(filters)


@lru_cache(maxsize=1)  # FFmpeg takes seconds to tabulate a conversion of colours
def _filter_graph(width: int, height: int, pixel_format: str, filters: tuple[tuple[str, ...], ...]) -> Any:
    graph = video_library("av").filter.Graph()
    source = graph.add("buffer", video_size=f"{width}x{height}", pix_fmt=pixel_format, time_base="1/1000")
    graph.link_nodes(source, *(graph.add(*entry) for entry in filters), graph.add("buffersink")).configure()
    return graph
