"""An 8-bit image in any mode and colour profile, as sRGB on white."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

# The colour space that a profile must have to describe an image, by Pillow's mode.
_SPACES = {"1": "GRAY", "L": "GRAY", "LA": "GRAY", "CMYK": "CMYK"}
_MODES = {"GRAY": "L", "CMYK": "CMYK", "RGB": "RGB"}


def to_srgb(image: Image.Image, profile: bytes | None = None) -> Image.Image:
    space, alpha = _SPACES.get(image.mode, "RGB"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if isinstance(profile, bytes) and (transform := _transform(profile, space)):
        image = transform.apply(image.convert(_MODES[space]))
    if alpha is None:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    image.putalpha(alpha)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes, space: str) -> ImageCms.ImageCmsTransform | None:
    """None where a viewer would ignore the profile too, and where it changes nothing."""
    mode = _MODES[space]
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except OSError, ImageCms.PyCMSError:
        return None
    # A name says little: "linear sRGB" is not sRGB, and many profiles that are have other names.
    colours = np.random.RandomState(0).randint(0, 256, (64, 64, 3), dtype=np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
