"""Bring a picture of any size to the shape in which a model takes it."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from fcm_jax.errors import InputError

type Shape = tuple[int, int, int]


@dataclass(frozen=True)
class Framing:
    """How torchvision frames a picture for weights that were trained in PyTorch.

    It scales to whole pixels, and rounds the crop's corner where we would round down. A shift of
    one pixel can change a probability by tenths.

    Attributes:
        interpolation: The name of one of Pillow's filters, in lower case.
        crop: The side of the central square that the network gets.
    """

    interpolation: str
    crop: int

    def margin(self, side: int) -> int:
        return round((side - self.crop) / 2)


def fit(image: Image.Image, shape: Shape, framing: Framing | None = None) -> np.ndarray:
    """Scale the image to cover `shape`, keeping its proportions, and keep the centre."""
    height, width, channels = shape
    if channels not in (1, 3):
        raise InputError(f"pictures have 1 or 3 channels, but this model takes {channels}")
    if image.size != (width, height) and framing:
        resampling = Image.Resampling[framing.interpolation.upper()]
        image = image.resize((width, height), resampling, _box(image.size, width, framing))
    elif image.size != (width, height):
        image = ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
    return np.asarray(image.convert("L" if channels == 1 else "RGB")).reshape(shape)


def _box(size: tuple[int, int], side: int, framing: Framing) -> tuple[float, float, float, float]:
    """The part that becomes the square of that side around torchvision's crop."""

    def span(length: int) -> tuple[float, float]:
        scaled = side * length // min(size)
        start = framing.margin(scaled) - framing.margin(side)
        return start * length / scaled, min(start + side, scaled) * length / scaled

    (left, right), (top, bottom) = map(span, size)
    return left, top, right, bottom
