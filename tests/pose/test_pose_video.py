"""A video's frames are those that a player shows."""

from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from capsie_hub import CapsIEError
from capsie_hub.pose.cameras.video import shown_frames
from helpers.pose_samples import write_clip

COLOURS = np.array([[(164, 42, 34), (40, 200, 40)], [(40, 110, 190), (150, 150, 150)]], np.uint8)
PICTURE = Image.fromarray(COLOURS).resize((64, 48), Image.Resampling.NEAREST)


def first_frame(path):
    return next(shown_frames(path))[0]


def quarters(image):
    return np.asarray(image.resize((2, 2), Image.Resampling.NEAREST), int)


def write_yuv(path, rgb, red, blue, bits, **tags):
    """Encoded from the standards' equations, apart from FFmpeg. `red` and `blue` are their weights in the luma."""
    luma = rgb @ (red, 1 - red - blue, blue)
    chroma = (rgb[..., 2] - luma) / (2 - 2 * blue), (rgb[..., 0] - luma) / (2 - 2 * red)
    planes = np.stack([16 + 219 * luma, *(128 + 224 * plane for plane in chroma)]) * 2 ** (bits - 8)
    frame = av.VideoFrame(64, 48, pixel_format := "yuv444p10le" if bits == 10 else "yuv444p")
    for plane, values in zip(frame.planes, planes.round().astype(np.uint16 if bits == 10 else np.uint8), strict=True):
        plane.update(values)

    def tag(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)

    return write_clip(path, frame, pixel_format=pixel_format, setup=tag)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_display_matrix_turns_and_flips(tmp_path, degrees, is_mirrored):
    def orient(stream):
        stream.set_display_rotation(degrees, hflip=is_mirrored)

    shown = first_frame(write_clip(tmp_path / "a.mp4", av.VideoFrame.from_image(PICTURE), setup=orient))
    turned = PICTURE.rotate(degrees, expand=True)
    assert shown.size == turned.size
    assert quarters(shown) == pytest.approx(quarters(ImageOps.mirror(turned) if is_mirrored else turned), abs=5)


@pytest.mark.parametrize(("degrees", "size"), [(0, (96, 48)), (90, (48, 96))])
def test_pixels_become_square(tmp_path, degrees, size):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)
        stream.set_display_rotation(degrees)

    assert first_frame(write_clip(tmp_path / "a.mp4", setup=widen)).size == size


def test_bt709_keeps_its_colours(tmp_path):
    path = write_yuv(tmp_path / "a.mp4", np.asarray(PICTURE) / 255, 0.2126, 0.0722, 8, colorspace=1, color_range=1)
    assert quarters(first_frame(path)) == pytest.approx(COLOURS, abs=3)


def test_hdr_is_converted_to_srgb(tmp_path):
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    light = 0.203 * ((np.asarray(PICTURE) / 255 + 0.055) / 1.055) ** 2.4 @ to_bt2020.T  # white is 203 of 1,000 nits
    scene = light * (light @ (0.2627, 0.678, 0.0593))[..., None] ** (1 / 1.2 - 1)
    hlg = np.where(scene < 1 / 12, np.sqrt(3 * scene), 0.17883 * np.log(np.abs(12 * scene - 0.28467)) + 0.55991)
    path = write_yuv(tmp_path / "a.mp4", hlg, 0.2627, 0.0593, 10, colorspace=9, color_primaries=9, color_trc=18)
    assert quarters(first_frame(path)) == pytest.approx(COLOURS, abs=20)  # FFmpeg softens the green


@pytest.mark.parametrize("suffix", [".avi", ".mkv", ".mp4", ".ts"])
def test_times_rise_evenly_and_a_whole_file_is_no_error(tmp_path, suffix):
    times = [time for _, time in shown_frames(write_clip(tmp_path / f"a{suffix}", count=12))]
    assert times == pytest.approx(np.arange(12) / 25)


@pytest.mark.parametrize(
    ("name", "share", "cause"), [("a.avi", 0.7, "cut short|damaged"), ("a.mp4", 0.5, "damaged"), ("a.mp4", 0, "empty")]
)
def test_a_cut_file_is_named_with_the_cause(tmp_path, name, share, cause):
    content = write_clip(tmp_path / name, count=60, codec="mjpeg", pixel_format="yuvj420p").read_bytes()
    (tmp_path / name).write_bytes(content[: int(share * len(content))])
    with pytest.raises(CapsIEError, match=f"{name} is ({cause})"):
        list(shown_frames(tmp_path / name))


def test_a_video_that_starts_late_is_whole_until_it_is_cut(tmp_path):
    path = tmp_path / "late.mp4"
    with av.open(str(path), "w", options={"movflags": "faststart"}) as container:
        stream = container.add_stream("mjpeg", 25, width=64, height=48, pix_fmt="yuvj420p")
        frame = av.VideoFrame.from_image(PICTURE)
        for frame.pts in range(250, 310):
            container.mux(stream.encode(frame))
    assert len(list(shown_frames(path))) == 60
    with av.open(str(path)) as container:
        middle = list(container.demux())[30].pos
    path.write_bytes(path.read_bytes()[:middle])
    with pytest.raises(CapsIEError, match="cut short"):
        list(shown_frames(path))
