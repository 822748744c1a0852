"""Batch transforms that blend each image, and its target, with another of the batch."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array


@dataclass(frozen=True)
class Mixing:
    """Mixup (Zhang et al. 2018) or CutMix (Yun et al. 2019), each with the α of its Beta(α, α).

    With both above 0, a coin picks one for each batch.
    """

    mixup: float = 0.0
    cutmix: float = 0.0

    def __call__(self, key: Array, images: Array, targets: Array) -> tuple[Array, Array]:
        coin, blend, box = jax.random.split(key, 3)
        masks = []
        if self.mixup:
            masks.append(
                jnp.full(images.shape[1:3], jax.random.beta(blend, self.mixup, self.mixup))
            )
        if self.cutmix:
            masks.append(_box(box, self.cutmix, images.shape[1:3]))
        # The batch is shuffled already, so an image's neighbour is a random partner.
        theirs = jnp.where(jax.random.bernoulli(coin), masks[0], masks[-1])
        images += theirs[None, :, :, None] * (jnp.roll(images, 1, 0) - images)
        return images, targets + theirs.mean() * (jnp.roll(targets, 1, 0) - targets)


def _box(key: Array, alpha: float, size: tuple[int, ...]) -> Array:
    """Ones in a box of random area and centre, which the edges may cut."""
    area, centre = jax.random.split(key)
    half = jnp.sqrt(jax.random.beta(area, alpha, alpha)) / 2
    rows, columns = (
        jnp.abs((jnp.arange(length) + 0.5) / length - middle) < half
        for length, middle in zip(size, jax.random.uniform(centre, (2,)), strict=True)
    )
    return (rows[:, None] & columns[None]).astype(jnp.float32)
