"""How uint8 images become a network's input. Stored with the weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fcm_jax.data.dataset import Split
from fcm_jax.data.images import DEFAULT_DECODING, Decoding


@dataclass(frozen=True)
class Preprocessing:
    """Crop the centre, resize and standardise.

    Attributes:
        image_shape: Height, width and channels of the uint8 images that go in.
        input_size: Height and width of what the network gets.
        mean: For each of the network's channels, on a scale from 0 to 1.
        std: Likewise.
        crop_fraction: The share of each side that the centre crop keeps.
        decoding: How a file becomes such a uint8 image.
    """

    image_shape: tuple[int, int, int]
    input_size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float = 1.0
    decoding: Decoding = DEFAULT_DECODING

    @property
    def input_shape(self) -> tuple[int, int, int]:
        return (*self.input_size, len(self.mean))

    def __call__(self, images: Array | np.ndarray) -> Array:
        return self.standardize(self.resize(self.center_crop(jnp.asarray(images))))

    def center_crop(self, images: Array) -> Array:
        height, width = (round(side * self.crop_fraction) for side in images.shape[1:3])
        top, left = (images.shape[1] - height) // 2, (images.shape[2] - width) // 2
        if framing := self.decoding.framing:
            top, left = map(framing.margin, images.shape[1:3])
        return images[:, top : top + height, left : left + width]

    def resize(self, images: Array) -> Array:
        images = images.astype(jnp.float32)
        if images.shape[1:3] == self.input_size:
            return images
        return jax.image.resize(
            images, (images.shape[0], *self.input_size, images.shape[3]), "bilinear"
        )

    def standardize(self, images: Array) -> Array:
        """Grey images spread over the channels of a network that was trained in colour."""
        mean, std = (
            255 * np.array(x, np.float32).reshape(1, 1, 1, -1) for x in (self.mean, self.std)
        )
        return (images - mean) / std


def channel_statistics(split: Split) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's exact mean and standard deviation, on a scale from 0 to 1."""
    count, height, width, channels = split.images.shape
    sums = np.zeros((2, channels), np.uint64)
    for block in split.blocks():
        for power, values in enumerate((block, np.square(block, dtype=np.uint16))):
            # Adding whole rows first is several times faster than one strided sum.
            rows = values.reshape(-1, width * channels).sum(0, dtype=np.uint64)
            sums[power] += rows.reshape(width, channels).sum(0)
    mean, mean_square = sums / (count * height * width)
    std = np.sqrt(np.maximum(mean_square - mean**2, 0))
    # A constant channel carries nothing, and must not be divided by zero.
    return tuple((mean / 255).tolist()), tuple(np.where(std > 0, std / 255, 1).tolist())
