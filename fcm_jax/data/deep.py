"""Images with more than 8 bits a sample, and the one scale that brings a data set's to 8."""

import io
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from PIL.ExifTags import Base as Tag

type Levels = tuple[int, int]
"""The sample values that stand for black and for white."""

SIXTEEN_BITS = (0, 65535)
WIDENING = 257  # What an 8-bit value is multiplied by to fill 16 bits.
MIN_GREY_LEVELS = 32


class Span(NamedTuple):
    """An image's extreme samples, and whether it is merely an 8-bit image saved with 16."""

    low: int
    high: int
    widened: bool


@dataclass(frozen=True)
class Deep:
    """An image as its file's own numbers.

    Attributes:
        samples: Integers of shape (height, width, 1 or 3), larger where brighter.
        bits: How many the file gives each sample.
        alpha: 8-bit opacity, if any pixel can be transparent.
        stated: Whether `bits` is a statement about the data, as 12 is, or only its container.
    """

    samples: np.ndarray
    bits: int
    alpha: np.ndarray | None = None
    stated: bool = False

    def span(self) -> Span:
        low, high = int(self.samples.min()), int(self.samples.max())
        return Span(low, high, low >= 0 and high <= 65535 and not (self.samples % WIDENING).any())

    def reduce(self, levels: Levels | None) -> Image.Image:
        """With 8 bits. Samples beyond `levels` become black or white."""
        black, white = self._own_levels() if self.stated or levels is None else levels
        scaled = np.subtract(self.samples, black, dtype=np.float64 if self.bits > 16 else "f4")
        scaled *= 255 / (white - black)
        pixels = scaled.round(out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
        if self.alpha is not None:
            pixels = np.dstack([pixels, self.alpha])
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def _own_levels(self) -> Levels:
        low, high, _ = self.span()
        if low < 0:
            raise ValueError("it has negative pixels, for which this model has no scale")
        # Hardly any 32-bit file fills its range, so its content has to say what it holds.
        depths = (8, 16, 31, 32) if self.bits == 32 else (self.bits,)
        return 0, next(2**bits - 1 for bits in depths if high < 2**bits)


def choose_levels(spans: Sequence[Span], preferred: Levels | None = None) -> Levels | None:
    """The scale for a data set: `preferred` if it suits, or else the fewest bits that hold it."""
    if not spans:
        return preferred
    low, high = min(span.low for span in spans), max(span.high for span in spans)

    def suits(levels: Levels) -> bool:
        black, white = levels
        step = (white - black) / 255
        return black <= low and high <= white and high - low >= MIN_GREY_LEVELS * step

    if preferred and suits(preferred):
        return preferred
    if all(span.widened for span in spans):
        return SIXTEEN_BITS
    black = -(2 ** (-low - 1).bit_length()) if low < 0 else 0
    whole_bits = (black, 2 ** max(max(high, 0).bit_length(), 8) - 1)
    # Some sensors, such as thermal ones, use a narrow band far from zero.
    return (
        whole_bits if suits(whole_bits) or whole_bits == (0, 255) else (low, max(high, low + 255))
    )


def read_deep(image: Image.Image) -> tuple[Deep, Image.Image] | None:
    """For an image with more than 8 bits: its samples, and the image that holds its metadata."""
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed scale; save it with 8 or 16 bits")
    if image.mode.startswith("I"):
        return _grey(image), image
    if re.fullmatch(r"(RGB[AX]?|LA);16[BLN]", _layout(image)):
        return _colour(image)
    return None


def _grey(image: Image.Image) -> Deep:
    tags = getattr(image, "tag_v2", {})
    bits = tags.get(Tag.BitsPerSample, (16,))[0]
    if image.mode == "I" and image.format not in ("TIFF", "PPM"):
        bits = 32
    # Pillow stretches these to 16 bits by the maximum in their header.
    stretched = image.format == "PPM" and _ppm_maximum(image) not in (None, 65535)
    samples = np.asarray(image)[..., None]
    if tags and bits == 32 and tags.get(Tag.SampleFormat, (1,))[0] == 1:
        samples = samples.view(np.uint32)  # Pillow has only a signed type.
    if tags.get(Tag.PhotometricInterpretation) == 0:  # Pillow inverts only up to 8 bits.
        samples = 2**bits - 1 - samples
    return Deep(samples, bits, _keyed_alpha(samples, image), stretched or bits not in (16, 32))


def _colour(image: Any) -> tuple[Deep, Image.Image]:
    """Pillow keeps only each sample's high byte. Told the other byte order, it keeps the low."""
    layout = _layout(image)
    image.fp.seek(0)
    content = image.fp.read()

    def decode(layout: str) -> Any:
        twin: Any = Image.open(io.BytesIO(content), formats=[image.format])
        twin.seek(image.tell())
        if image.format == "PPM":
            twin.tile = [twin.tile[0]._replace(codec_name="raw", args=layout)]
        twin.tile = [
            tile._replace(args=layout if isinstance(tile.args, str) else (layout, *tile.args[1:]))
            for tile in twin.tile
        ]
        twin.load()
        return twin

    if layout == "LA;16B":
        loaded = decode("RGBA")
        samples = np.asarray(loaded).view(">u2").astype(np.uint16)
    else:
        big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
        loaded, low = decode(layout), decode(layout[:-1] + ("L" if big_endian else "B"))
        samples = np.asarray(loaded, np.uint16) << 8 | np.asarray(low)
    if loaded.mode == "RGBA":
        return Deep(samples[..., :-1], 16, (samples[..., -1] >> 8).astype(np.uint8)), loaded
    return Deep(samples[..., :3], 16, _keyed_alpha(samples, loaded)), loaded


def _keyed_alpha(samples: np.ndarray, image: Image.Image) -> np.ndarray | None:
    """A PNG may name one colour as transparent."""
    key = image.info.get("transparency")
    return None if key is None else (samples != key).any(2) * np.uint8(255)


def _layout(image: Image.Image) -> str:
    """Pillow's name for the order of the bytes in a file that it has yet to decode."""
    if image.format == "PPM" and _ppm_maximum(image) == 65535:
        return "RGB;16B"
    tiles = getattr(image, "tile", None)
    if not tiles or image.format not in ("PNG", "TIFF"):
        return ""
    return tiles[0].args if isinstance(tiles[0].args, str) else tiles[0].args[0]


def _ppm_maximum(image: Any) -> int | None:
    return next((tile.args[-1] for tile in image.tile if tile.codec_name == "ppm"), None)
