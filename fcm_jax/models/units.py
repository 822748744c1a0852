"""Residual units and their shortcuts."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fcm_jax.config.choices import Shortcut, UnitStyle
from fcm_jax.models.layers import BatchNorm, Conv, ConvLayer, Join, Joined
from fcm_jax.ops.reference import relu


def pad_shortcut(x: Array, width: int, stride: int) -> Array:
    """Subsample, and add zero channels equally on both sides or drop the last ones."""
    x = x[:, ::stride, ::stride, :width]
    extra = width - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)]) if extra else x


class Unit(nn.Module):
    """`x + F(x)`. A subclass returns it together with what each conv layer of `F` gave.

    `tap_strides` has each layer's `Join.tap_stride`. `groups` divides the first 3x3 conv.
    """

    width: int
    stride: int
    shortcut: Shortcut
    tap_strides: tuple[int | None, ...]
    groups: int = 1

    @nn.nowrap
    def carry(self, x: Array, train: bool, normalised: bool = True) -> Array | None:
        """The shortcut: `x`, brought to the shape of the unit's output."""
        if self.shortcut == "none":
            return None
        if self.shortcut == "pad" or (x.shape[-1], self.stride) == (self.width, 1):
            return pad_shortcut(x, self.width, self.stride)
        conv = Conv(self.width, (1, 1), self.stride, name="shortcut_conv")
        return conv(x, BatchNorm(name="shortcut_norm") if normalised else None, train=train).output


class FCMUnit(Unit):
    """The unit of the FCM paper: conv, ReLU, conv, BatchNorm, add."""

    @nn.compact
    def __call__(self, x: Array, train: bool) -> tuple[Array, list[Joined]]:
        first_tap, second_tap = self.tap_strides

        conv_relu = ConvLayer(
            self.width, stride=self.stride, groups=self.groups, norm=False, name="layer1"
        )
        first = conv_relu.joined(x, Join(tap_stride=first_tap), train=train)

        conv_batchnorm = ConvLayer(self.width, relu=False, name="layer2")
        add = Join(shortcut=self.carry(first.entry, train), tap_stride=second_tap)
        second = conv_batchnorm.joined(first.output, add, train=train)

        return second.output, [first, second]


class StyledUnit(Unit):
    """Every other unit. With `C` for a conv, `N` for BatchNorm and `R` for ReLU, the styles are:

        he       (x + (C N R  C N)) R   He et al. 2016
        preact   x + (N R C  N R C)     He et al.'s identity mappings, Wide ResNet
        fcm      x + (C R  C R  C N)    `FCMUnit`'s order, with a bottleneck

    With `bottleneck` set, `F` is a 1x1, a 3x3 and a 1x1 conv with that many channels between them.
    """

    style: UnitStyle = "he"
    bottleneck: int | None = None

    @nn.compact
    def __call__(self, x: Array, train: bool) -> tuple[Array, list[Joined]]:
        preact = self.style == "preact"
        branch = relu(BatchNorm(name="norm")(x, train=train)) if preact else x
        *inner, last = self._layers()
        results = []
        for layer, tap_stride in zip(inner, self.tap_strides, strict=False):
            results.append(layer.joined(branch, Join(tap_stride=tap_stride), train=train))
            branch = results[-1].output

        # In a pre-activation unit, only a projection starts after the first BatchNorm and ReLU.
        projects = self.shortcut == "projection" and (x.shape[-1], self.stride) != (self.width, 1)
        shortcut = self.carry(x if preact and not projects else results[0].entry, train, not preact)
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
