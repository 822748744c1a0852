"""What all the networks share: a backbone, then the head."""

import dataclasses
from collections import OrderedDict
from typing import Any, ClassVar, Literal, NamedTuple, get_args, get_origin, get_type_hints

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from fcm_jax.config.choices import Head
from fcm_jax.models.head import FCMHead, Tap
from fcm_jax.models.layers import batch_axis
from fcm_jax.models.types import Images, Logits, Variables
from fcm_jax.models.watching import Watch, mode_arguments
from fcm_jax.ops.reference import pool


class Activations(NamedTuple):
    """What a backbone computes, in depth order. Under `jit` the unused parts cost nothing.

    `pooled` has, by name, the taps that their layers have already averaged for the head.
    """

    stages: OrderedDict[str, Array]
    taps: list[Tap]
    pooled: dict[str, Array | None] | None = None

    @property
    def output(self) -> Array:
        return next(reversed(self.stages.values()))


class Network(nn.Module, kw_only=True):
    """An image classifier. A subclass supplies `backbone`.

    Attributes:
        head: "fcm" pools every conv layer as the paper does, "lean" does so with shared
            projections, and "last" pools only the backbone's output.
        head_norm: Apply BatchNorm to the pooled vector. By default a head with ungated taps
            does, as their bare sum diverges at ordinary learning rates.
        head_gates: Start every tap at zero weight; see `FCMHead`.
        dtype: What the backbone computes in. Parameters, statistics and the head stay float32.
        axis_name: The batch's axis under `pmap` or `shard_map`, so that BatchNorm uses the whole
            batch. Under `jit` it does so anyway.
    """

    num_classes: int
    head: Head = "last"
    head_norm: bool | None = None
    head_gates: bool = False
    dtype: DTypeLike = jnp.float32
    axis_name: str | None = None

    min_size: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal and getattr(self, name) not in get_args(hint):
                choices = ", ".join(map(repr, get_args(hint)))
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")
        if self.num_classes < 1:
            raise ValueError(f"num_classes must be at least 1, not {self.num_classes}")
        if self.head_norm is None:
            self.head_norm = self.head != "last" and not self.head_gates
        super().__post_init__()

    def setup(self) -> None:
        self.readout = FCMHead(
            self.num_classes, bool(self.head_norm), self.head == "lean", self.head_gates
        )

    def __call__(self, images: Images, *, train: bool, freeze_backbone: bool = False) -> Logits:
        """Logits for NHWC images. A frozen backbone gets no gradient and keeps its statistics."""
        taps = self.head_inputs(images, train=train and not freeze_backbone)
        with batch_axis(self.axis_name):
            return self.readout(lax.stop_gradient(taps) if freeze_backbone else taps, train=train)

    def taps(self, images: Images, *, train: bool) -> list[Tap]:
        """One tap for each conv layer, in depth order, whatever the head."""
        return self.activations(images, train=train).taps

    def features(self, images: Images, *, train: bool) -> OrderedDict[str, Array]:
        """The output of each stage by name, in depth order."""
        return self.activations(images, train=train).stages

    def head_inputs(self, images: Images, *, train: bool) -> list[Tap]:
        """`summed_taps`, of which those that their layers have averaged come that way."""
        activations = self.activations(images, train=train)
        pooled = activations.pooled or {}
        return [
            tap if (mean := pooled.get(tap.name)) is None else Tap(tap.name, mean, tap.stride)
            for tap in self.summed_taps(activations)
        ]

    @nn.nowrap
    def summed_taps(self, activations: Activations) -> list[Tap]:
        """What the head adds up: the taps that it uses, and the backbone's output once."""
        taps = [] if self.head == "last" else activations.taps
        if taps and self.last_tap_is_output():
            return taps
        return [*taps, Tap("output", activations.output)]

    def activations(self, images: Images, *, train: bool) -> Activations:
        if images.ndim != 4 or not jnp.issubdtype(images.dtype, jnp.floating):
            raise ValueError(
                "images must be floats of shape (batch, height, width, channels), "
                f"not {images.dtype} of shape {images.shape}"
            )
        height, width = images.shape[1:3]
        if min(height, width) < self.min_size:
            raise ValueError(
                f"{type(self).__name__} needs images of at least {self.min_size}x{self.min_size} "
                f"pixels, not {height}x{width}"
            )
        with batch_axis(self.axis_name):
            return self.backbone(jnp.asarray(images, self.dtype), train=train)

    @nn.nowrap
    def architecture(self) -> dict[str, Any]:
        """Every field that shapes the function, apart from the number of classes."""
        return {name: getattr(self, name) for name in self.architecture_fields()}

    @classmethod
    def architecture_fields(cls) -> list[str]:
        others = ("name", "parent", "num_classes", "dtype", "remat", "axis_name")
        return [field.name for field in dataclasses.fields(cls) if field.name not in others]

    def backbone(self, x: Array, *, train: bool) -> Activations:
        raise NotImplementedError

    def last_tap_is_output(self) -> bool:
        return False

    @nn.nowrap
    def pooling(self, stride: int) -> int | None:
        """The stride at which the head averages a tap of that stride, if it uses taps at all."""
        return {"fcm": stride, "lean": 1, "last": None}[self.head]


class WatchedNetwork(Network, kw_only=True):
    """A network whose `backbone` lists no taps. They are read off its conv layers as it runs.

    Its branches and unpadded convs leave no common grid, so every pixel of a tap is averaged.
    """

    def activations(self, images: Images, *, train: bool) -> Activations:
        watch = Watch(root=self.path)
        with watch.running():
            stages = super().activations(images, train=train).stages
        taps = [Tap(name, value) for name, value in watch.outputs().items()]
        pooled = {} if self.head == "last" else {tap.name: pool(tap.value, 1) for tap in taps}
        return Activations(stages, taps, dict(pooled))


def variable_shapes(model: nn.Module, image_shape: tuple[int, int, int]) -> Variables:
    """The tree that `init` would give for such HWC images, without computing any of it."""
    images = jax.ShapeDtypeStruct((1, *image_shape), jnp.float32)
    return jax.eval_shape(
        lambda x: model.init(jax.random.key(0), x, **mode_arguments(model, False)), images
    )


def count_parameters(variables: Variables) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables.get("params")))
