import struct
import zlib

import numpy as np
import pytest
from helpers import save_image, tiny_config
from PIL import Image

import fcm_jax
from fcm_jax.config import DataConfig
from fcm_jax.data.images import Decoding, read_image

RAMP = np.arange(256).reshape(16, 16)
COLOUR = np.dstack([RAMP, RAMP.T, 255 - RAMP])


def png(samples, colour_type, **chunks):
    """16 bits a sample, which Pillow can write only for plain grey."""
    header = struct.pack(">IIBBBBB", *samples.shape[1::-1], 16, colour_type, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples))
    content = b"\x89PNG\r\n\x1a\n"
    for name, data in {"IHDR": header, **chunks, "IDAT": rows, "IEND": b""}.items():
        chunk = name.encode() + data
        content += struct.pack(">I", len(data)) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return content


def tiff(data, bits, photometric=1, channels=1, deflate=False):
    data = zlib.compress(data) if deflate else data
    tags = {256: 16, 257: 16, 258: bits, 259: 8 if deflate else 1, 262: photometric, 273: 8}
    tags |= {277: channels, 278: 16, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    start = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    return start + data + struct.pack("<H", len(tags)) + entries + bytes(4)


def at_depth(pixels, bits):
    return np.round(pixels / 255 * (2**bits - 1)).astype(np.int64)


def test_a_file_that_states_its_depth_or_polarity_is_believed():
    packed = np.packbits(at_depth(RAMP, 12)[..., None] >> np.arange(11, -1, -1) & 1).tobytes()
    pgm = b"P5 16 16 1023\n" + at_depth(RAMP, 10).astype(">u2").tobytes()
    for content in (tiff(packed, 12), pgm):
        for levels in (None, (0, 255)):
            assert (read_image(content, (16, 16, 1), Decoding(levels))[..., 0] == RAMP).all()
    inverted = tiff((65535 - RAMP * 257).astype("<u2").tobytes(), 16, photometric=0)
    unsigned = tiff(at_depth(RAMP, 32).astype("<u4").tobytes(), 32)
    for content in (inverted, unsigned):
        assert (read_image(content, (16, 16, 1))[..., 0] == RAMP).all()


def test_colour_keeps_its_low_bits():
    samples = at_depth(COLOUR, 12)
    raw = samples.astype("<u2").tobytes()
    files = [png(samples, 2), png(np.dstack([samples, RAMP * 0 + 65535]), 6)]
    files += [tiff(raw, 16, 2, 3), tiff(raw, 16, 2, 3, deflate=True)]
    files += [b"P6 16 16 65535\n" + samples.astype(">u2").tobytes()]
    for content in files:
        assert (read_image(content, (16, 16, 3), Decoding((0, 4095))) == COLOUR).all()


def test_transparency_at_sixteen_bits():
    grey, key = RAMP * 257, struct.pack(">H", 7 * 257)
    files = [png(grey, 0, tRNS=key), png(np.dstack([grey] * 3), 2, tRNS=key * 3)]
    files.append(png(np.dstack([grey, (RAMP != 7) * 65535]), 4))
    for content in files:
        assert (read_image(content, (16, 16, 1))[..., 0] == np.where(RAMP == 7, 255, RAMP)).all()


@pytest.mark.parametrize(
    ("dtype", "low", "high", "levels"),
    [
        (np.uint16, 0, 1000, (0, 1023)),
        (np.uint16, 0, 4095, (0, 4095)),
        (np.uint16, 0, 100 * 257, (0, 32767)),
        (np.uint16, 29_000, 30_000, (29_000, 30_000)),
        (np.int32, 0, 255, (0, 255)),
        (np.int32, 0, 1_000_000, (0, 2**20 - 1)),
        (np.int32, -1000, 3000, (-1024, 4095)),
    ],
)
def test_one_scale_serves_a_data_set(dtype, low, high, levels, tmp_path):
    bright = np.linspace(low, high, 256).reshape(16, 16).astype(dtype)
    dim = np.minimum(bright, bright[4, 0])
    for name, pixels in {"train/a": bright, "train/b": dim, "test/b": dim.T}.items():
        save_image(tmp_path / name / "0.tif", pixels)
    dataset = fcm_jax.load_dataset(DataConfig("folder", tmp_path))
    assert dataset.decoding.levels == levels
    expected = (np.stack([bright, dim]).astype(float) - levels[0]) * 255 / (levels[1] - levels[0])
    np.testing.assert_allclose(dataset.train.images[:][..., 0], expected, atol=0.51)


def test_the_scale_travels_with_the_weights(tmp_path):
    random = np.random.default_rng(0)
    for name, count in {"train/a": 20, "train/b": 20, "test/a": 1}.items():
        for number in range(count):
            pixels = random.integers(0, 4096 if count > 1 else 500, (8, 8), np.uint16)
            path = save_image(tmp_path / "data" / name / f"{number}.png", pixels)
    changes = {"data.name": "folder", "data.dir": tmp_path / "data", "steps": 2}
    fcm_jax.train(tiny_config(tmp_path / "run", **changes))
    classifier = fcm_jax.load(tmp_path / "run" / "weights.safetensors")
    expected = classifier.logits(np.round(pixels / 4095 * 255).astype(np.uint8))
    for form in (path, Image.open(path), pixels):
        np.testing.assert_array_equal(classifier.logits(form), expected)
