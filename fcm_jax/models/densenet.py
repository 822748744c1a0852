"""DenseNet (Huang et al. 2017), as Keras defines it."""

from collections import OrderedDict
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fcm_jax.models.layers import BatchNorm, ConvLayer
from fcm_jax.models.network import Activations, WatchedNetwork
from fcm_jax.ops.pool import max_pool
from fcm_jax.ops.reference import relu

EPSILON = 1.001e-5

Norm = partial(BatchNorm, epsilon=EPSILON)
NormedConv = partial(ConvLayer, epsilon=EPSILON)
BareConv = partial(ConvLayer, norm=False, relu=False, use_bias=False)


class DenseUnit(nn.Module):
    """Appends `growth` new channels to its input."""

    growth: int

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        y = relu(Norm(name="norm")(x, train=train))
        y = NormedConv(4 * self.growth, (1, 1), name="layer1")(y, train=train)
        return jnp.concatenate([x, BareConv(self.growth, name="layer2")(y, train=train)], -1)


class Transition(nn.Module):
    """Halves the channels and the image."""

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        x = relu(Norm(name="norm")(x, train=train))
        x = BareConv(x.shape[-1] // 2, (1, 1), name="layer1")(x, train=train)
        return nn.avg_pool(x, window_shape=(2, 2), strides=(2, 2))


class DenseNet(WatchedNetwork, kw_only=True):
    units: tuple[int, ...]
    growth: int = 32
    min_size: ClassVar[int] = 29

    @nn.compact
    def backbone(self, x: Array, *, train: bool) -> Activations:
        x = NormedConv(2 * self.growth, (7, 7), stride=2, name="stem")(x, train=train)
        stages = OrderedDict(stem=(x := max_pool(x, padding=1)))
        for stage, count in enumerate(self.units, 1):
            if stage > 1:
                x = Transition(name=f"stage{stage}_transition")(x, train=train)
            for unit in range(1, count + 1):
                x = DenseUnit(self.growth, name=f"stage{stage}_unit{unit}")(x, train=train)
            stages[f"stage{stage}"] = x
        stages["final"] = relu(Norm(name="final_norm")(x, train=train))
        return Activations(stages, taps=[])
