"""The colours that models of format 1 were trained on, and so must go on being given."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

from fcm_jax.data.colour import to_srgb


def to_rgb(image: Image.Image) -> Image.Image:
    """Deep images are all taken for 16-bit, and only some colour profiles are applied."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        levels = np.asarray(image)
        if image.mode == "F" or levels.min() < 0 or levels.max() > 65535:
            raise ValueError("this model has no scale for such pixels; save it with 8 or 16 bits")
        image = Image.fromarray(np.round(levels / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = to_srgb(image)
    if profile and image.mode in ("RGB", "CMYK") and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return to_srgb(image)


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" in ImageCms.getProfileDescription(source):
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
