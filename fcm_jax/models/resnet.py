"""The one backbone behind every residual and plain network."""

import math
from collections import OrderedDict
from typing import Any, Literal

import flax.linen as nn
from jax import Array

from fcm_jax.config.choices import Downsample, Shortcut, TapPlace, UnitStyle
from fcm_jax.models.head import Tap
from fcm_jax.models.layers import BatchNorm, ConvLayer, Join
from fcm_jax.models.network import Activations, Network
from fcm_jax.models.units import FCMUnit, StyledUnit, Unit
from fcm_jax.ops.pool import max_pool
from fcm_jax.ops.reference import relu

BOTTLENECK_EXPANSION = 4


class ResNet(Network, kw_only=True):
    """A stem and stages of residual units. Every stage but the first halves the image.

    Attributes:
        units: How many units each stage has.
        widths: Each stage's output channels. The width changes at a stage's first unit.
        unit: The order of conv, BatchNorm and ReLU; see `FCMUnit` and `StyledUnit`.
        bottleneck: Use three-layer units, a quarter as wide inside.
        groups: Groups of a unit's first 3x3 conv, for ResNeXt.
        inner_scale: Widens the inside of bottleneck units.
        shortcut: How a shortcut crosses a change of shape. "none" gives a plain network.
        downsample: Whether a stage's first unit has the stride (He et al.) or its last (FCM).
        stem: A 3x3 conv for small images, or a strided 7x7 conv and a max pool.
        stem_width: The stem's channels, by default the first stage's.
        tap: Whether a unit's last tap is taken before the addition or after it.
        remat: Recompute each unit in the backward pass instead of storing its activations.
    """

    units: tuple[int, ...]
    widths: tuple[int, ...] = (16, 32, 64)
    unit: UnitStyle = "he"
    bottleneck: bool = False
    groups: int = 1
    inner_scale: int = 1
    shortcut: Shortcut = "pad"
    downsample: Downsample = "first"
    stem: Literal["small", "imagenet"] = "small"
    stem_width: int | None = None
    tap: TapPlace = "branch"
    remat: bool = False

    def __post_init__(self) -> None:
        if len(self.units) != len(self.widths) or min((*self.units, *self.widths), default=0) < 1:
            raise ValueError(
                "units and widths need one positive number for each stage, "
                f"not {self.units} and {self.widths}"
            )
        super().__post_init__()

    @nn.compact
    def backbone(self, x: Array, *, train: bool) -> Activations:
        stem_stride = 2 ** (len(self.units) - (self.stem == "small"))
        stem = self._stem().joined(x, Join(tap_stride=self.pooling(stem_stride)), train=train)
        taps, pooled = [Tap("stem", stem.activation, stem_stride)], {"stem": stem.pooled}
        x = max_pool(stem.output, padding=1) if self.stem == "imagenet" else stem.output
        stages = OrderedDict(stem=x)

        for stage, count in enumerate(self.units):
            for index in range(count):
                x, layers = self._unit(stage, index)(x, train)
                strides = self._tap_strides(stage, index)
                for number, (layer, stride) in enumerate(zip(layers, strides, strict=True), 1):
                    name = f"{_unit_name(stage, index)}.layer{number}"
                    if self.tap == "unit" and number == len(layers):
                        taps.append(Tap(name, x, stride))
                    else:
                        taps.append(Tap(name, layer.activation, stride))
                        pooled[name] = layer.pooled
            stages[f"stage{stage + 1}"] = x

        if self.unit == "preact":
            stages["final"] = relu(BatchNorm(name="final_norm")(x, train=train))
        return Activations(stages, taps, pooled)

    @nn.nowrap
    def unit_names(self) -> list[str]:
        """In depth order."""
        stages = enumerate(self.units)
        return [_unit_name(stage, index) for stage, count in stages for index in range(count)]

    @nn.nowrap
    def last_tap_is_output(self) -> bool:
        return self.tap == "unit" and self.unit != "preact"

    @nn.nowrap
    def _stem(self) -> ConvLayer:
        size, stride = (7, 2) if self.stem == "imagenet" else (3, 1)
        bare = self.unit != "he" and self.stem == "small"
        return ConvLayer(
            self.stem_width or self.widths[0],
            (size, size),
            stride,
            norm=not bare,
            relu=not bare,
            use_bias=bare and self.unit == "fcm",
            name="stem",
        )

    @nn.nowrap
    def _unit(self, stage: int, index: int) -> Unit:
        width = self.widths[stage]
        inner = math.ceil(width / BOTTLENECK_EXPANSION) * self.inner_scale
        kind: type[Unit] = StyledUnit
        style: dict[str, Any] = {
            "style": self.unit,
            "bottleneck": inner if self.bottleneck else None,
        }
        if self.unit == "fcm" and not self.bottleneck:
            kind, style = FCMUnit, {}
        return (nn.remat(kind, static_argnums=(2,)) if self.remat else kind)(
            width,
            stride=2 if index == self._strided_unit(stage) else 1,
            shortcut=self.shortcut,
            tap_strides=tuple(map(self.pooling, self._tap_strides(stage, index))),
            groups=self.groups,
            name=_unit_name(stage, index),
            **style,
        )

    @nn.nowrap
    def _strided_unit(self, stage: int) -> int:
        """Its index in the stage. The first stage has none."""
        return -1 if stage == 0 else 0 if self.downsample == "first" else self.units[stage] - 1

    @nn.nowrap
    def _tap_strides(self, stage: int, index: int) -> tuple[int, ...]:
        """For each layer of a unit, the product of the strides that come after it."""
        later_stages, strided = 2 ** (len(self.units) - 1 - stage), self._strided_unit(stage)
        before, after = (later_stages * (2 if strided >= i else 1) for i in (index, index + 1))
        return (before, after, after) if self.bottleneck else (after, after)


def _unit_name(stage: int, index: int) -> str:
    return f"stage{stage + 1}_unit{index + 1}"
