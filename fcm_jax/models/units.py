"""Residual units and their shortcuts."""

from typing import Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fcm_jax.models.layers import BatchNorm, Conv, ConvLayer, Join, Joined
from fcm_jax.ops.reference import relu

UnitStyle = Literal["fcm", "he", "preact"]
ShortcutStyle = Literal["pad", "projection", "none"]


def pad_shortcut(x: Array, width: int, stride: int) -> Array:
    """Subsample, and add zero channels equally on both sides or drop the last ones."""
    x = x[:, ::stride, ::stride, :width]
    extra = width - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)]) if extra else x


class Unit(nn.Module):
    """`x + F(x)`, returned with what each conv layer of `F` gave.

    With `C` for a conv, `N` for BatchNorm and `R` for ReLU, the styles are:

        fcm      x + (C R  C N)         the FCM paper
        he       (x + (C N R  C N)) R   He et al. 2016
        preact   x + (N R C  N R C)     He et al.'s identity mappings, Wide ResNet

    With `bottleneck` set, `F` is a 1x1, a 3x3 and a 1x1 conv with that many channels between them.
    `tap_strides` has each layer's `Join.tap_stride`.
    """

    width: int
    stride: int
    style: UnitStyle
    shortcut: ShortcutStyle
    tap_strides: tuple[int | None, ...]
    bottleneck: int | None = None
    groups: int = 1

    @nn.compact
    def __call__(self, x: Array, train: bool) -> tuple[Array, list[Joined]]:
        preact = self.style == "preact"
        branch = relu(BatchNorm(name="norm")(x, train=train)) if preact else x
        *inner, last = self._layers()
        results = []
        for layer, tap_stride in zip(inner, self.tap_strides, strict=False):
            results.append(layer.joined(branch, Join(tap_stride=tap_stride), train=train))
            branch = results[-1].output

        entry = results[0].entry
        if self.shortcut == "none":
            shortcut = None
        elif self.shortcut == "pad" or (x.shape[-1], self.stride) == (self.width, 1):
            shortcut = pad_shortcut(x if preact else entry, self.width, self.stride)
        else:
            shortcut = self._project(entry, train)
        join = Join(shortcut, self.style == "he", self.tap_strides[-1])
        results.append(last.joined(branch, join, train=train))
        return results[-1].output, results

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
                use_bias=self.style != "preact",
                name=f"layer{number}",
            )
            layers.append(layer)
        return layers

    @nn.nowrap
    def _project(self, x: Array, train: bool) -> Array:
        conv = Conv(self.width, (1, 1), self.stride, name="shortcut_conv")
        norm = None if self.style == "preact" else BatchNorm(name="shortcut_norm")
        return conv(x, norm, train=train).output
