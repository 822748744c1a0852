"""The layers that every network here is built from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from fcm_jax.models.initializers import he_normal
from fcm_jax.ops import reference
from fcm_jax.ops.conv import conv_layer
from fcm_jax.ops.reference import Inputs, Layer, Results, Window

_axis_name: ContextVar[str | None] = ContextVar("axis_name", default=None)


@contextmanager
def batch_axis(name: str | None) -> Iterator[None]:
    """Within it, BatchNorm also takes its statistics over the devices along that axis."""
    token = _axis_name.set(name or _axis_name.get())
    try:
        yield
    finally:
        _axis_name.reset(token)


class NormState(NamedTuple):
    scale: Array | None
    bias: Array
    mean: nn.Variable
    var: nn.Variable


class BatchNorm(nn.Module):
    """`nn.BatchNorm`'s function and variables, computed as `x * gain + shift`.

    In that form the backward pass keeps only `x` and reads it twice. Statistics are float32
    whatever the input. The momentum is PyTorch's: Flax's 0.99 stays stale for hundreds of steps.
    """

    epsilon: float = 1e-5
    momentum: float = 0.9
    use_scale: bool = True

    def __call__(self, x: Array, *, train: bool) -> Array:
        state = self.state(x.shape[-1])
        mean, var = state.mean.value, state.var.value
        if train:
            mean, var = reference.moments(x, self.axis())
            self.record(state, mean, var, x.shape)
        gain, shift = reference.standardizing(mean, var, self.epsilon, state.scale, state.bias)
        return reference.affine(x, gain, shift)

    @nn.nowrap
    def after(self, layer: Layer, inputs: Inputs, *, train: bool) -> Results:
        """Run a conv layer with this BatchNorm inside it."""
        scale, bias, mean, var = state = self.state(inputs.kernel.shape[-1])
        if train:
            layer = layer._replace(epsilon=self.epsilon, axis_name=self.axis())
        else:
            scale, bias = reference.standardizing(mean.value, var.value, self.epsilon, scale, bias)
        results = conv_layer(layer, inputs._replace(scale=scale, bias=bias))
        if train:
            self.record(state, results.mean, results.variance, results.output.shape)
        return results

    @nn.nowrap
    def axis(self) -> str | None:
        """A model is usually initialised outside `pmap`, where there is no such axis."""
        return None if self.is_initializing() else _axis_name.get()

    @nn.compact
    def state(self, features: int) -> NormState:
        like = (features,), jnp.float32
        return NormState(
            self.param("scale", nn.initializers.ones, *like) if self.use_scale else None,
            self.param("bias", nn.initializers.zeros, *like),
            self.variable("batch_stats", "mean", jnp.zeros, *like),
            self.variable("batch_stats", "var", jnp.ones, *like),
        )

    @nn.nowrap
    def record(self, state: NormState, mean: Any, var: Any, shape: tuple[int, ...]) -> None:
        if self.is_initializing():
            return
        devices = lax.axis_size(axis) if (axis := self.axis()) else 1
        if devices * math.prod(shape[:-1]) == 1:
            raise ValueError(
                f"BatchNorm {'.'.join(self.path)} gets one value for each channel, which it would "
                "turn into a constant. Train on a batch of two images or more, or pass train=False."
            )
        state.mean.value += (1 - self.momentum) * (mean - state.mean.value)
        state.var.value += (1 - self.momentum) * (var - state.var.value)


class Join(NamedTuple):
    """Where a layer's activation goes. Done by the layer itself, this spares sweeps over memory.

    Attributes:
        shortcut: Added to the activation.
        relu: Apply a ReLU to that sum. The layer must then have none of its own.
        tap_stride: If given, also average every `tap_stride`-th pixel of the activation.
    """

    shortcut: Array | None = None
    relu: bool = False
    tap_stride: int | None = None


UNJOINED = Join()


class Conv(nn.Module):
    """A convolution with the parameters of `nn.Conv`, computed in its input's dtype.

    "same" pads both sides equally, as PyTorch does, also at stride 2.
    """

    features: int
    size: tuple[int, int] = (3, 3)
    stride: int = 1
    padding: Literal["same", "valid"] = "same"
    groups: int = 1
    use_bias: bool = False
    relu: bool = False

    @nn.compact
    def __call__(
        self, x: Array, norm: BatchNorm | None = None, join: Join = UNJOINED, *, train: bool = False
    ) -> Results:
        """`norm` comes before the ReLU, and takes the place of a bias."""
        shape = (*self.size, x.shape[-1] // self.groups, self.features)
        kernel = self.param("kernel", he_normal, shape)
        inputs = Inputs(x, kernel.astype(x.dtype), shortcut=join.shortcut)
        margins = tuple((n // 2, n // 2) if self.padding == "same" else (0, 0) for n in self.size)
        layer = Layer(
            Window(self.stride, margins, self.groups),
            relu="activation" if self.relu else "output" if join.relu else None,
            tap_stride=join.tap_stride,
        )
        if norm is not None:
            return norm.after(layer, inputs, train=train)
        if self.use_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
            inputs = inputs._replace(bias=bias)
        return conv_layer(layer, inputs)


class Joined(NamedTuple):
    """`entry` is the layer's input again; a shortcut that starts there is quicker backwards."""

    entry: Array
    activation: Array
    pooled: Array | None
    output: Array


class ConvLayer(nn.Module):
    """A conv, then optionally BatchNorm and ReLU. Its output is the layer's *activation*.

    Whatever counts as a layer of a backbone is one of these, which is how `fcm_jax.analysis`
    finds and probes it. `use_bias` applies only without BatchNorm.
    """

    features: int
    size: tuple[int, int] = (3, 3)
    stride: int = 1
    padding: Literal["same", "valid"] = "same"
    groups: int = 1
    norm: bool = True
    relu: bool = True
    use_bias: bool = True
    use_scale: bool = True
    epsilon: float = 1e-5

    def __call__(self, x: Array, *, train: bool) -> Array:
        return self.joined(x, UNJOINED, train=train).activation

    @nn.compact
    def joined(self, x: Array, join: Join, *, train: bool) -> Joined:
        geometry = self.features, self.size, self.stride, self.padding, self.groups
        conv = Conv(*geometry, self.use_bias, self.relu, name="conv")
        norm = BatchNorm(self.epsilon, use_scale=self.use_scale, name="norm") if self.norm else None
        output, entry, activation, _, pooled, *_ = conv(x, norm, join, train=train)
        return Joined(entry, output if activation is None else activation, pooled, output)
