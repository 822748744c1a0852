"""Residual units and their shortcuts."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fcm_jax.models.layers import BatchNorm, Conv, ConvLayer, relu

UnitStyle = Literal["fcm", "he", "preact"]
ShortcutStyle = Literal["pad", "projection", "none"]


def pad_shortcut(x: Array, width: int, stride: int) -> Array:
    """Subsample, and add zero channels equally on both sides or drop the last ones."""
    x = x[:, ::stride, ::stride, :width]
    extra = width - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)]) if extra else x


class Unit(nn.Module):
    """`x + F(x)`, returned with the activation of each conv layer of `F`.

    With `C` for a conv, `N` for BatchNorm and `R` for ReLU, the styles are:

        fcm      x + (C R  C N)         the FCM paper
        he       (x + (C N R  C N)) R   He et al. 2016
        preact   x + (N R C  N R C)     He et al.'s identity mappings, Wide ResNet

    With `bottleneck` set, `F` is a 1x1, a 3x3 and a 1x1 conv with that many channels between them.
    """

    width: int
    stride: int
    style: UnitStyle
    shortcut: ShortcutStyle
    bottleneck: int | None = None
    groups: int = 1

    @nn.compact
    def __call__(self, x: Array, train: bool) -> tuple[Array, list[Array]]:
        entry = x
        if self.style == "preact":
            entry = relu(BatchNorm(name="norm")(x, train=train))
        branch, activations = entry, []
        for layer in self._layers():
            branch = layer(branch, train=train)
            activations.append(branch)

        if self.shortcut == "none":
            x = branch
        elif self.shortcut == "pad" or (x.shape[-1], self.stride) == (self.width, 1):
            x = branch + pad_shortcut(x, self.width, self.stride)
        else:
            x = branch + self._project(entry, train)
        return relu(x) if self.style == "he" else x, activations

    @nn.nowrap
    def _layers(self) -> list[ConvLayer]:
        if self.bottleneck is None:
            plan = [(self.width, 3, self.stride, self.groups), (self.width, 3, 1, 1)]
        else:
            inner = self.bottleneck
            plan = [(inner, 1, 1, 1), (inner, 3, self.stride, self.groups), (self.width, 1, 1, 1)]
        layers = []
        for number, (features, size, stride, groups) in enumerate(plan, 1):
            last = number == len(plan)
            layer = ConvLayer(
                features,
                (size, size),
                stride,
                groups=groups,
                norm={"fcm": last, "he": True, "preact": not last}[self.style],
                relu=not last,
                # In a pre-activation network, BatchNorm follows the sum and would cancel a bias.
                use_bias=False if self.style == "preact" else None,
                name=f"layer{number}",
            )
            layers.append(layer)
        return layers

    @nn.nowrap
    def _project(self, x: Array, train: bool) -> Array:
        x = Conv(self.width, (1, 1), self.stride, name="shortcut_conv")(x)
        if self.style == "preact":
            return x
        return BatchNorm(name="shortcut_norm")(x, train=train)
