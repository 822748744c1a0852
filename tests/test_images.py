import struct
import zlib

import numpy as np
import pytest
from helpers import linear_profile, save_image
from PIL import Image

from fcm_jax.data.images import read_image
from fcm_jax.errors import InputError

SHAPE = (32, 48, 3)
COLOURS = np.array(
    [[[250, 10, 10], [10, 250, 10], [90, 90, 90]], [[10, 10, 250], [0, 0, 0], [200, 200, 0]]]
)
CLEAN = COLOURS.astype(np.uint8).repeat(16, 0).repeat(16, 1)
GREY = CLEAN[..., 0]

SAVED_AS = {
    "a.png": (CLEAN, {}),
    "a.BMP": (CLEAN, {}),
    "a.gif": (CLEAN, {}),
    "a.tiff": (CLEAN, {"compression": "tiff_lzw"}),
    "a.webp": (CLEAN, {"lossless": True}),
    "really a png.jpg": (CLEAN, {"format": "PNG"}),
    "palette.png": (Image.fromarray(CLEAN).quantize(6), {}),
    "alpha.png": (Image.fromarray(CLEAN).convert("RGBA"), {}),
    "cmyk.tif": (Image.fromarray(CLEAN).convert("CMYK"), {}),
    "broken profile.png": (CLEAN, {"icc_profile": b"nonsense"}),
    "a.JPG": (CLEAN, {"quality": 100, "subsampling": 0}),
    "cmyk.jpeg": (Image.fromarray(CLEAN).convert("CMYK"), {"quality": 100}),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_every_format_gives_the_clean_pixels(name, tmp_path):
    pixels, options = SAVED_AS[name]
    image = read_image(save_image(tmp_path / name, pixels, **options), SHAPE)
    assert np.abs(image.astype(int) - CLEAN).max() <= (2 if "quality" in options else 0)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(
    "pixels", [GREY, GREY.astype(np.uint16) * 257, np.dstack([GREY, GREY * 0 + 255])]
)
def test_grey_of_any_depth(pixels, suffix, tmp_path):
    image = read_image(save_image(tmp_path / f"a.{suffix}", pixels), SHAPE)
    np.testing.assert_array_equal(image, np.dstack([GREY] * 3))


# How a camera stores the upright picture under each EXIF orientation.
STORED = {
    1: CLEAN,
    2: CLEAN[:, ::-1],
    3: CLEAN[::-1, ::-1],
    4: CLEAN[::-1],
    5: CLEAN.swapaxes(0, 1),
    6: np.rot90(CLEAN),
    7: CLEAN[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(CLEAN, -1),
}


@pytest.mark.parametrize("suffix", ["png", "jpg", "tiff", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(
        suffix, {}
    )
    path = save_image(tmp_path / f"a.{suffix}", STORED[orientation], exif=exif, **options)
    assert np.abs(read_image(path, SHAPE).astype(int) - CLEAN).max() <= 2


def test_transparent_pixels_are_white_whatever_is_behind_them(tmp_path):
    path = save_image(tmp_path / "a.png", np.dstack([CLEAN, GREY * 0]))
    assert read_image(path, SHAPE).min() == 255


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", range(1, 13))
@pytest.mark.parametrize("tag", [282, 296, 305, 34665])
def test_a_mistyped_exif_tag_changes_nothing(tag, kind, tmp_path):
    entries = struct.pack("<HHII", 274, 3, 1, 6) + struct.pack("<HHII", tag, kind, 1, 38)
    exif = b"Exif\0\0II*\0\x08\0\0\0\x02\0" + entries + bytes(4) + struct.pack("<II", 3, 2)
    path = save_image(tmp_path / "a.jpg", STORED[6], exif=exif, quality=100, subsampling=0)
    assert np.abs(read_image(path, SHAPE).astype(int) - CLEAN).max() <= 2


@pytest.mark.parametrize("mode", ["L", "LA", "I;16", "P", "RGB", "RGBA"])
def test_colour_profiles_apply_in_every_mode_whatever_their_name(mode, tmp_path):
    image = Image.new(mode, (4, 4), 51 * 257) if mode == "I;16" else Image.new("L", (4, 4), 51)
    profile = linear_profile(b"RGB " if mode in ("P", "RGB", "RGBA") else b"GRAY")
    path = save_image(tmp_path / "a.png", image.convert(mode), icc_profile=profile)
    expected = 255 * (1.055 * 0.2 ** (1 / 2.4) - 0.055)  # sRGB's curve, at a fifth of white.
    np.testing.assert_allclose(read_image(path, (4, 4, 3)), expected, atol=1)


def test_another_shape_is_cropped_not_squashed(tmp_path):
    image = read_image(save_image(tmp_path / "a.png", CLEAN), (32, 16, 3))
    np.testing.assert_array_equal(image, CLEAN[:, 16:32])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [11_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(side, tmp_path):
    path = save_image(tmp_path / "a.png", CLEAN)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(InputError, match="limit of 120,000,000 pixels"):
        read_image(path, SHAPE)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp", "bmp", "gif"])
def test_a_truncated_file_is_named(suffix, tmp_path):
    path = save_image(tmp_path / f"cut.{suffix}", CLEAN)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"cut.{suffix}"):
        read_image(path, SHAPE)


def test_a_damaged_avif_is_named(tmp_path):
    path = save_image(tmp_path / "bad.avif", CLEAN)
    start, marker, data = path.read_bytes().partition(b"mdat")
    path.write_bytes(start + marker + bytes(len(data)))
    with pytest.raises(InputError, match=r"bad\.avif"):
        read_image(path, SHAPE)
