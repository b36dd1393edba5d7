"""Every form of a picture reads as the clean picture, and the rest is refused."""

import io
import struct
import sys
import tempfile
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageCms, ImageOps

from capsie_hub.errors import CapsIEError
from capsie_hub.images import fit_image, image_batches, list_images, read, read_image

ROWS, COLUMNS = np.mgrid[:24, :40]
CLEAN = np.stack([ROWS * 10, COLUMNS * 6, (ROWS + COLUMNS) * 4], axis=-1).astype(np.uint8)
GREY = CLEAN[..., 2]


def encoded(image, form, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, form, **options)
    return file.getvalue()


def difference(source, expected):
    return np.abs(np.asarray(read_image(source)).astype(int) - expected).max()


@pytest.mark.parametrize(
    ("mode", "form", "options", "tolerance"),
    [
        ("RGB", "PNG", {}, 0),
        ("RGB", "BMP", {}, 0),
        ("RGB", "PPM", {}, 0),
        ("RGB", "WEBP", {"lossless": True}, 0),
        ("RGB", "TIFF", {"compression": "tiff_lzw"}, 0),
        ("RGB", "JPEG", {"progressive": True, "quality": 100, "subsampling": 0}, 4),
        ("CMYK", "JPEG", {"quality": 100}, 4),
        ("CMYK", "TIFF", {}, 0),
        ("RGBA", "PNG", {}, 0),
    ],
)
def test_file_formats(mode, form, options, tolerance):
    assert difference(encoded(Image.fromarray(CLEAN).convert(mode), form, **options), CLEAN) <= tolerance


@pytest.mark.parametrize(
    ("pixels", "form"),
    [(GREY, "PNG"), (GREY.astype(np.float32) / 255, "TIFF"), (GREY.astype(np.int32), "TIFF")]
    + [(GREY.astype(np.uint16) * 257, form) for form in ("PNG", "TIFF")]
    + [(GREY.astype(np.int32) * 257, "PPM")],  # written with 16 bits
)
def test_grey_of_any_depth_is_scaled(pixels, form):
    assert difference(encoded(pixels, form), GREY[..., None]) == 0


def test_palette_and_one_bit():
    blocks = CLEAN // 64 * 64
    assert difference(encoded(Image.fromarray(blocks).quantize(256), "GIF"), blocks) == 0
    assert difference(encoded(GREY > 100, "PNG"), (GREY > 100)[..., None] * 255) == 0


@pytest.mark.parametrize(("shade", "background"), [(200, 255), (250, 128), (255, 128)])
def test_a_cut_out_keeps_its_shape_however_light_it_is(shade, background):
    pixels = np.zeros((20, 20, 4), np.uint8)
    pixels[5:15, 5:15] = (shade, shade, shade, 255)
    pixels[8:12, 8:12, :3] = 30  # a logo
    assert difference(encoded(pixels, "PNG"), np.where(pixels[..., 3:], pixels[..., :3], background)) == 0


def profile_with_red_and_green_swapped():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")


@pytest.mark.parametrize(("form", "mode"), [("PNG", "RGB"), ("PNG", "RGBA"), ("PNG", "P"), ("TIFF", "RGB")])
def test_a_colour_profile_is_applied_once(form, mode):
    stored = Image.fromarray(CLEAN).convert(mode)
    stored.save(file := io.BytesIO(), form, icc_profile=profile_with_red_and_green_swapped())
    expected = np.asarray(stored.convert("RGB"))[..., [1, 0, 2]]
    for source in (file.getvalue(), Image.open(file), read_image(file.getvalue())):
        assert difference(source, expected) <= 1


def test_a_profile_of_srgb_or_a_useless_one_changes_nothing():
    for profile in (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), b"damaged"):
        assert difference(encoded(CLEAN, "PNG", icc_profile=profile), CLEAN) == 0
    assert difference(encoded(GREY, "PNG", icc_profile=profile_with_red_and_green_swapped()), GREY[..., None]) == 0


def test_transparency_shows_white():
    alpha = np.where(COLUMNS < 20, 0, 128).astype(np.uint8)[..., None]
    expected = CLEAN * (alpha / 255) + (255 - alpha)
    rgba = np.concatenate([CLEAN, alpha], axis=-1)
    assert difference(rgba, expected) <= 1
    assert difference(encoded(rgba, "PNG"), expected) <= 1
    keyed = np.where(GREY == 0, 255, GREY)[..., None]
    assert difference(encoded(GREY, "PNG", transparency=0), keyed) == 0
    assert difference(encoded(GREY.astype(np.uint16) * 257, "PNG", transparency=0), keyed) == 0


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, CLEAN[:, ::-1]), (3, CLEAN[::-1, ::-1]), (5, CLEAN.swapaxes(0, 1)), (6, np.rot90(CLEAN))],
)
def test_exif_orientation(form, orientation, stored):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = encoded(stored, form, exif=exif)
    assert difference(file, CLEAN) == 0
    assert difference(Image.open(io.BytesIO(file)), CLEAN) == 0


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_picture_is_turned_once_and_as_pillow_turns_it(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = encoded(CLEAN, "JPEG", exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert difference(file, expected) == difference(read_image(file), expected) == 0


def test_malformed_exif_does_not_spoil_a_sound_picture():
    turned, text_for_a_number = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 286, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + turned + text_for_a_number + bytes(4)
    assert difference(encoded(np.rot90(CLEAN), "PNG", exif=exif), CLEAN) == 0
    assert difference(encoded(CLEAN, "PNG", exif=b"Exif\0\0not TIFF data"), CLEAN) == 0


def test_heic_and_the_message_without_its_reader(monkeypatch):
    file = io.BytesIO()
    pytest.importorskip("pillow_heif").from_pillow(Image.fromarray(CLEAN)).save(file, quality=-1, chroma=444)
    assert difference(file.getvalue(), CLEAN) <= 3
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(CapsIEError, match="pip install pillow-heif"):
        read_image(file.getvalue())


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(
    shape=st.tuples(st.integers(1, 3), st.sampled_from([5, 8, 13]), st.sampled_from([6, 8]), st.sampled_from([1, 3])),
    dtype=st.sampled_from(["uint8", "uint16", "int16", "int64", "float16", "float32", "float64"]),
    channels_first=st.booleans(),
    storage=st.sampled_from(["array", "tensor", "read-only", "reversed"]),
    container=st.sampled_from([lambda batch: batch, list, iter]),
)
def test_every_array_form_gives_the_clean_picture(shape, dtype, channels_first, storage, container):
    clean = np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)
    white = {"uint8": 255, "uint16": 65535, "int16": 32767, "int64": 255}.get(dtype, 1)
    array = (clean * (white / 255)).astype(dtype)
    array = array.transpose(0, 3, 1, 2) if channels_first else array
    if storage == "tensor":
        array = torch.from_numpy(array)
    elif storage == "read-only":
        array.flags.writeable = False
    elif storage == "reversed":
        array = np.flip(np.flip(array).copy())
    pixels = torch.cat([batch.pixels for batch in image_batches(container(array), 8, batch_size=2)])
    expected = [fit_image(Image.fromarray(image.repeat(3 // shape[3], axis=2)), 8) for image in clean]
    np.testing.assert_array_equal(pixels, expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (CLEAN.astype(np.float32), "divide by 255"),
        (torch.linspace(-2, 2, 192).view(3, 8, 8), "already normalised"),
        (np.full((8, 8, 3), np.nan), "NaN"),
        (np.zeros((3, 8, 3), np.uint8), "ambiguous"),
        (np.zeros((7, 8, 8), np.uint8), "no channel axis"),
        (np.zeros((0, 8, 3), np.uint8), "no pixels"),
        (np.zeros(8), r"shape \(8,\)"),
        (np.full((8, 8), -1), "negative"),
        (np.full((8, 8), 4000), "uint16"),
        (np.zeros((8, 8), complex), "complex"),
        (None, "NoneType"),
        ({"a": CLEAN}, "dict"),
        (io.StringIO("text"), "'rb'"),
        (b"", "empty"),
        (b"some text", "not an image"),
        (b"version https://git-lfs", "LFS"),
        (encoded(CLEAN, "PNG")[:-40], "truncated"),
        (encoded(CLEAN, "JPEG")[:-40], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_item_and_the_cause(source, message):
    with pytest.raises(CapsIEError, match=rf"^images\[1\].*{message}"):
        list(image_batches([CLEAN, source], 8))


@pytest.mark.parametrize("turns", [0, 1])
def test_padding_keeps_the_shape_and_continues_the_background(turns):
    picture = np.full((16, 32, 3), 50, np.uint8)
    picture[8:] = 200
    picture[:8, :8] = 255  # an object touching two edges
    expected = np.concatenate([np.full((8, 32, 3), 50), picture, np.full((8, 32, 3), 200)])
    fitted = fit_image(Image.fromarray(np.rot90(picture, turns)), 32)
    np.testing.assert_array_equal(fitted, np.rot90(expected, turns))


def test_stretch_is_torchvisions_resize():
    from torchvision.transforms import Resize

    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8))
    np.testing.assert_array_equal(fit_image(picture, 16, "stretch"), Resize((16, 16))(picture))


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photograph_is_read_reduced():
    limit = Image.MAX_IMAGE_PIXELS
    image = read_image(encoded(Image.new("L", (16320, 12240), 90), "JPEG"), min_size=256)
    assert (image.size, image.getpixel((9, 9))) == ((2040, 1530), (90, 90, 90))
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("form", ["PNG", "TIFF"])
def test_pillows_own_limit_does_not_apply(form, monkeypatch):
    file = encoded(CLEAN, form)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    monkeypatch.setattr(read, "_HUGE_PIXELS", 50)
    assert difference(file, CLEAN) == 0
    assert read_image(file, min_size=12).size == (20, 12)


def test_where_pillows_limit_does_apply_the_file_is_not_called_damaged(monkeypatch):
    file = bytearray(encoded(CLEAN, "GIF"))
    file[6:10] = struct.pack("<HH", 1, 1)  # Pillow checks a frame that outgrows its canvas
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(CapsIEError, match="more pixels than Pillow"):
        read_image(bytes(file))


def test_too_many_pixels_are_refused_from_the_header():
    file = bytearray(encoded(CLEAN, "PNG"))
    file[16:24] = struct.pack(">II", 100_000, 100_000)
    file[29:33] = struct.pack(">I", zlib.crc32(file[12:29]))
    with pytest.raises(CapsIEError, match=r"100000 x 100000, over the limit of 300 megapixels"):
        read_image(bytes(file))


def test_folders_are_read_in_natural_order_without_clutter(tmp_path):
    names = ["a 2.PNG", "A 10.png", "sub/9.jpg", "sub/10.jpg", "żółw.webp"]
    for name in [*names, ".DS_Store", "._a 2.PNG", "notes.txt", ".cache/1.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert list_images(tmp_path) == [tmp_path / name for name in names]


def test_unreadable_files_are_refused_or_skipped(tmp_path):
    with pytest.raises(CapsIEError, match="holds no images"):
        list(image_batches(tmp_path, 8))
    with pytest.raises(FileNotFoundError, match="absent"):
        list(image_batches(tmp_path / "absent", 8))
    (tmp_path / "1.png").write_text("text")
    (tmp_path / "2.png").write_bytes(encoded(CLEAN, "PNG"))
    (tmp_path / "3.png").symlink_to(tmp_path / "absent")
    with pytest.raises(CapsIEError, match=r"1\.png is not an image"):
        list(image_batches(tmp_path, 8))
    skipped = []
    (batch,) = image_batches([tmp_path, GREY], 8, on_error=lambda name, _: skipped.append(name))
    assert batch.names == [str(tmp_path / "2.png"), None]
    assert skipped == [str(tmp_path / "1.png"), str(tmp_path / "3.png")]


def test_an_endless_stream_is_read_one_batch_ahead(tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(CLEAN, "PNG"))
    taken = []
    stream = iter(lambda: taken.append(1) or tmp_path / "a.png", None)
    assert len(next(image_batches(stream, 8, batch_size=4)).pixels) == 4
    assert len(taken) == 8


def test_a_stream_may_reuse_its_buffer():
    frame = np.zeros((8, 8, 3), np.uint8)
    (batch,) = image_batches((np.add(frame, 1, out=frame) for _ in range(3)), 8)
    assert batch.pixels[:, 0, 0, 0].tolist() == [1, 2, 3]


def test_an_open_file_is_one_image():
    (batch,) = image_batches(io.BytesIO(encoded(CLEAN[:, :24], "PNG")), 24)
    np.testing.assert_array_equal(batch.pixels, CLEAN[None, :, :24])


def test_uploads_buffers_and_other_libraries_arrays_are_one_image():
    square = CLEAN[:, :24]

    class Foreign:
        ndim = 3

        def __array__(self, dtype=None, copy=None):
            return square

        def __iter__(self):
            return iter(square)

    with tempfile.SpooledTemporaryFile() as upload:
        upload.write(file := encoded(square, "PNG"))
        upload.seek(0)
        (batch,) = image_batches([upload, bytearray(file), Foreign()], 24)
    np.testing.assert_array_equal(batch.pixels, [square] * 3)


@pytest.mark.parametrize("batch_size", [0, 2.5, None])
def test_a_batch_size_is_a_positive_whole_number(batch_size):
    with pytest.raises(CapsIEError, match="batch_size"):
        list(image_batches(CLEAN, 8, batch_size=batch_size))


def test_bytes_at_size_are_not_copied():
    pixels = torch.zeros(5, 8, 8, 3, dtype=torch.uint8)
    assert [batch.pixels.data_ptr() for batch in image_batches(pixels, 8, batch_size=4)] == [
        pixels[0].data_ptr(),
        pixels[4].data_ptr(),
    ]


@pytest.mark.parametrize("nothing", [[], np.array([]), torch.zeros(0, 3, 8, 8), np.zeros((0, 9, 9, 3))])
def test_no_images_give_no_batches(nothing):
    assert list(image_batches(nothing, 8)) == []


def test_public_samples(third_party):
    folder = third_party("image-formats.tar.gz")
    refused = []
    pixels = {
        name.rpartition("/")[2]: image.float()
        for batch in image_batches(folder, 32, on_error=lambda name, _: refused.append(name.rpartition("/")[2]))
        for name, image in zip(batch.names, batch.pixels, strict=True)
    }
    assert set(refused) <= {"testorig12.jpg", "hpredict_cmyk.tiff", "rgb32f_bw.tiff", "rgb32f_color.tiff"}
    for turned in (3, 6, 7):
        assert (pixels[f"Landscape_{turned}.jpg"] - pixels["Landscape_1.jpg"]).abs().mean() < 2
    for keyed in ("tbbn0g04", "tbbn2c16", "tbwn0g16", "tbbn3p08"):
        assert pixels[f"{keyed}.png"][0, 0].tolist() == [255, 255, 255]
