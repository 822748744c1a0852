"""The one way in which an image file becomes pixels, for training, evaluation and prediction."""

import functools
import io
import struct
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from fcm_jax.errors import InputError

MAX_PIXELS = 120_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM")

Shape = tuple[int, int, int]
Source = str | Path | bytes
"""A file's path, or its content."""


def read_image(source: Source, shape: Shape) -> np.ndarray:
    """The picture as a viewer shows it, fitted to (height, width, channels)."""
    return fit(open_image(source), shape)


def try_read_image(source: Source, shape: Shape) -> np.ndarray | InputError:
    """For working through many files, all of whose problems are to be reported."""
    try:
        return read_image(source, shape)
    except InputError as error:
        return InputError(str(error))  # Without the traceback, which holds the image.


def open_image(source: Source) -> Image.Image:
    """The picture upright, in 8-bit sRGB, on white where it is transparent."""
    file, path = (io.BytesIO(source), "a record") if isinstance(source, bytes) else (source, source)
    try:
        with Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return to_rgb(image)
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: larger than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise InputError(f"{path}: not a JPEG, PNG, WebP, BMP, GIF, TIFF or AVIF image") from error
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        raise InputError(f"{path}: {error}") from error


def to_rgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F":
        raise ValueError("floating-point pixels have no fixed scale; save it with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow's own conversion would clip at 255.
        levels = np.asarray(image)
        if levels.min() < 0 or levels.max() > 65535:
            raise ValueError("32-bit pixels have no fixed scale; save it with 8 or 16 bits")
        image = Image.fromarray(np.round(levels / 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    if profile and (transform := _to_srgb(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where a viewer would ignore the profile too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if mode not in ("RGB", "CMYK") or "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ImageCms.PyCMSError):
        return None


def fit(image: Image.Image, shape: Shape) -> np.ndarray:
    """Scale the image to cover `shape`, keeping its proportions, and keep the centre."""
    height, width, channels = shape
    if channels not in (1, 3):
        raise InputError(f"pictures have 1 or 3 channels, but this model takes {channels}")
    if image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(shape)


def fit_array(pixels: np.ndarray, shape: Shape) -> np.ndarray:
    """`fit` for one HWC array of uint8 or uint16."""
    if pixels.shape == shape and pixels.dtype == np.uint8:
        return pixels
    if pixels.shape[-1] > 4 or pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(
            f"cannot turn {pixels.dtype} of shape {pixels.shape} into an image of {shape}"
        )
    if pixels.dtype == np.uint16:
        pixels = np.round(pixels / 257).astype(np.uint8)
    return fit(to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)), shape)
