"""Random changes to a batch, as pure functions on the device."""

import math
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from fcm_jax.data.preprocessing import Preprocessing

MIN_CROP_AREA = 0.25
MAX_CROP_ASPECT = 4 / 3


@dataclass(frozen=True)
class Augmentation:
    """The training counterpart of `Preprocessing`; see `DataConfig` for the fields."""

    preprocessing: Preprocessing
    crop: Literal["none", "shift", "resized"]
    flip: Literal["none", "random", "alternate"]
    cutout: int = 0

    def __call__(self, key: Array, images: Array, alternating: Array) -> Array:
        """The network's input. `alternating` is a bit per image that changes every epoch."""
        crop_key, _, cutout_key = jax.random.split(key, 3)
        if self.flip != "none":
            images = mirror(images, self.mirrored(key, alternating))
        if self.crop == "resized":
            images = resized_crop(crop_key, images, self.preprocessing.input_size)
        else:
            images = self.preprocessing.center_crop(images)
            images = shift(crop_key, images) if self.crop == "shift" else images
        images = self.preprocessing.standardize(self.preprocessing.resize(images))
        return cut_out(cutout_key, images, self.cutout) if self.cutout else images

    def mirrored(self, key: Array, alternating: Array) -> Array:
        """Which images a call with those arguments mirrors."""
        if self.flip == "random":
            return jax.random.bernoulli(jax.random.split(key, 3)[1], shape=alternating.shape)
        return alternating & (self.flip == "alternate")


def mirror(images: Array, chosen: Array) -> Array:
    return jnp.where(chosen[:, None, None, None], images[:, :, ::-1], images)


def shift(key: Array, images: Array) -> Array:
    """Pad with black by an eighth of the image (4 pixels on CIFAR), and crop at random."""
    margin = min(images.shape[1:3]) // 8
    padded = jnp.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * margin + 1)

    def crop(image: Array, corner: Array) -> Array:
        return lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

    return jax.vmap(crop)(padded, corners)


def resized_crop(key: Array, images: Array, size: tuple[int, int]) -> Array:
    """Scale a box of random area, proportions and position to `size`."""
    area, aspect, *position = jax.random.uniform(key, (4, len(images)))
    side = jnp.sqrt(MIN_CROP_AREA + (1 - MIN_CROP_AREA) * area)
    stretch = jnp.exp((aspect - 0.5) * math.log(MAX_CROP_ASPECT))
    whole = jnp.array([images.shape[1:3]], jnp.float32)
    box = whole * jnp.minimum(jnp.stack([side * stretch, side / stretch], 1), 1)
    corner = (whole - box) * jnp.stack(position, 1)
    scale = jnp.array([size], jnp.float32) / box

    def crop(image: Array, scale: Array, corner: Array) -> Array:
        shape = (*size, image.shape[-1])
        return jax.image.scale_and_translate(image, shape, (0, 1), scale, -corner * scale, "linear")

    return jax.vmap(crop)(images.astype(jnp.float32), scale, corner)


def cut_out(key: Array, images: Array, side: int) -> Array:
    """Set a square of standardised images to the mean colour (DeVries and Taylor 2017)."""

    def covered(key: Array, length: int) -> Array:
        start = jax.random.randint(key, (len(images), 1), 0, length) - side // 2
        offset = jnp.arange(length)[None] - start
        return (offset >= 0) & (offset < side)

    rows, columns = map(covered, jax.random.split(key), images.shape[1:3], strict=True)
    return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], 0, images)
