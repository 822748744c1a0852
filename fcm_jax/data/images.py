"""The one way in which an image becomes pixels, for training, evaluation and prediction."""

import contextlib
import dataclasses
import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from fcm_jax.data import format1
from fcm_jax.data.colour import to_srgb
from fcm_jax.data.deep import SIXTEEN_BITS, Deep, Levels, Span, read_deep
from fcm_jax.data.fingerprints import fingerprints
from fcm_jax.data.framing import Framing, Shape, fit
from fcm_jax.errors import InputError

MAX_PIXELS = 120_000_000
NAMELESS = "a record"
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")

type Source = str | Path | bytes | Image.Image | np.ndarray
"""A file's path or its content, a PIL image, or an HW or HWC array."""

_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, TypeError, RuntimeError, struct.error)
# For each EXIF orientation from 2: whether to mirror, and then the anticlockwise quarter turns.
_TURNS = {2: (1, 0), 3: (0, 2), 4: (1, 2), 5: (1, 1), 6: (0, 3), 7: (1, 3), 8: (0, 1)}


@dataclass(frozen=True)
class Decoding:
    """How files become 8-bit pixels. It is stored with the weights, so that it never changes.

    Attributes:
        levels: Black and white for images with more than 8 bits. By default, each file's own.
        format1: Read the files, and split a data set, as runs of format 1 did.
        framing: For weights from PyTorch, how their pictures are scaled and cropped.
    """

    levels: Levels | None = None
    format1: bool = False
    framing: Framing | None = None


DEFAULT_DECODING = Decoding()


@dataclass(frozen=True)
class Picture:
    """An upright image, before any colour profile or scale is applied."""

    content: Image.Image | Deep
    profile: bytes | None = None

    def rgb(self, levels: Levels | None) -> Image.Image:
        content = self.content
        return to_srgb(
            content.reduce(levels) if isinstance(content, Deep) else content, self.profile
        )

    def span(self) -> Span | None:
        """None unless the image needs a data set's scale."""
        content = self.content
        return content.span() if isinstance(content, Deep) and not content.stated else None

    def fingerprint(self) -> int:
        """The same whatever the file's format and metadata, and the size that it is fitted to."""
        content = self.content
        if not isinstance(content, Deep):
            pixels = np.asarray(to_srgb(content))
        elif content.span().widened:
            pixels = np.asarray(to_srgb(content.reduce(SIXTEEN_BITS)))
        else:
            pixels = content.samples.astype("<u4")
        return int(fingerprints(pixels[None])[0])


def read_image(source: Source, shape: Shape, decoding: Decoding = DEFAULT_DECODING) -> np.ndarray:
    """The picture as a viewer shows it, fitted to (height, width, channels)."""
    if isinstance(source, np.ndarray) and (source.shape, source.dtype) == (shape, np.uint8):
        return source
    with naming_damage(source):
        if decoding.format1:
            return fit(open_as_format1(source), shape)
        return fit(open_picture(source).rgb(decoding.levels), shape, decoding.framing)


def try_read_image(source: Source, shape: Shape, decoding: Decoding) -> np.ndarray | InputError:
    """For working through many files, all of whose problems are to be reported."""
    try:
        return read_image(source, shape, decoding)
    except InputError as error:
        return InputError(str(error))  # Without the traceback, which holds the image.


def open_picture(source: Source) -> Picture:
    if isinstance(source, np.ndarray) and source.dtype != np.uint8:
        return Picture(Deep(np.atleast_3d(source), 8 * source.itemsize))
    with _opened(source) as image:
        if (found := read_deep(image)) is None:
            image.load()
            return Picture(_upright(image), image.info.get("icc_profile"))
        deep, loaded = found
        mirrored, turns = _turns(loaded)

        def upright(array: np.ndarray) -> np.ndarray:
            return np.rot90(array[:, ::-1] if mirrored else array, turns)

        alpha = None if deep.alpha is None else upright(deep.alpha)
        deep = dataclasses.replace(deep, samples=upright(deep.samples), alpha=alpha)
        return Picture(deep, loaded.info.get("icc_profile"))


def open_as_format1(source: Source, *, refuse_bad_exif: bool = False) -> Image.Image:
    """`refuse_bad_exif` fails on the files that were left out of a format-1 run's data."""
    with _opened(source) as image:
        image.load()
        turned = ImageOps.exif_transpose(image) if refuse_bad_exif else _upright(image)
        return format1.to_rgb(turned)


@contextlib.contextmanager
def naming_damage(source: Source) -> Iterator[None]:
    """Turn whatever Pillow makes of a bad file into an error that names the file."""
    name = source if isinstance(source, str | Path) else getattr(source, "filename", "")
    name = name or (NAMELESS if isinstance(source, bytes) else "an image")
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(f"{name}: larger than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{name}: not a JPEG, PNG, WebP, BMP, GIF, TIFF or AVIF image") from error
    except _DAMAGE as error:
        raise InputError(f"{name}: {error}") from error


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[Image.Image]:
    if isinstance(source, np.ndarray):
        if source.ndim == 3 and source.shape[2] > 4:
            raise ValueError(f"an array of shape {source.shape} is not a picture")
        yield Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)
    elif isinstance(source, Image.Image):
        yield source
    else:
        file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).expanduser()
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image


def _upright(image: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which also rewrites every tag, and fails on a mistyped one."""
    mirrored, turns = _turns(image)
    image = ImageOps.mirror(image) if mirrored else image
    return image.rotate(90 * turns, expand=True) if turns else image


def _turns(image: Image.Image) -> tuple[int, int]:
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if isinstance(orientation, bytes):
            orientation = orientation[0]
        return _TURNS.get(int(orientation), (0, 0))
    except (*_DAMAGE, ArithmeticError, LookupError):  # A viewer shows the pixels as they are.
        return 0, 0
