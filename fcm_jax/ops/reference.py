"""What the operations and their derivatives mean, in terms of `jax.lax`.

This is also what a GPU runs. After a change, see what `python -m benchmarks.gpu_plan` says.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec, auto_axes

LAYOUT = ("NHWC", "HWIO", "NHWC")
POOL_SIZE, POOL_STRIDE = 3, 2


class Window(NamedTuple):
    """How a kernel slides over an image. `padding` is (before, after) for rows, then columns."""

    stride: int
    padding: tuple[tuple[int, int], ...]
    groups: int = 1


class Layer(NamedTuple):
    """What a layer does, apart from its arrays.

    Attributes:
        epsilon: If given, standardise with the batch's statistics, as BatchNorm does in training.
        relu: Whether a ReLU comes before the shortcut is added, or after.
        tap_stride: If given, also average every `tap_stride`-th pixel of the activation.
        axis_name: If given, the batch also spans the devices along this axis.
        differentiated: Whether a backward pass will read `Results.raw`. It changes no result.
    """

    window: Window
    epsilon: float | None = None
    relu: Literal["activation", "output"] | None = None
    tap_stride: int | None = None
    axis_name: str | None = None
    differentiated: bool = False


class Inputs(NamedTuple):
    """NHWC images, an HWIO kernel of their dtype, and a scale and bias for each feature."""

    images: Array
    kernel: Array
    scale: Array | None = None
    bias: Array | None = None
    shortcut: Array | None = None


class Results(NamedTuple):
    """Under `jit`, those that go unused cost nothing.

    Attributes:
        output: The activation, plus the shortcut.
        entry: The images again. A shortcut that starts from here lets the backward pass add
            both of the images' gradients in one sweep.
        activation: The convolution, standardised, scaled and biased. None if it is the output.
        raw: The convolution alone, if the gradient depends on it.
        pooled: The average of the tapped pixels, of shape (batch, features).
        mean: The batch's mean of `raw`, with `Layer.epsilon`.
        variance: Likewise.
    """

    output: Array
    entry: Array
    activation: Array | None = None
    raw: Array | None = None
    pooled: Array | None = None
    mean: Array | None = None
    variance: Array | None = None


class Saved(NamedTuple):
    """What the derivative needs of the forward pass. `gate` is the ReLU's result."""

    images: Array
    kernel: Array
    scale: Array | None
    raw: Array | None
    gate: Any
    mean: Array | None
    variance: Array | None


def convolve(images: Array, kernel: Array, window: Window) -> Array:
    def run(images: Array, kernel: Array) -> Array:
        strides = (window.stride, window.stride)
        return lax.conv_general_dilated(
            images, kernel, strides, window.padding, None, None, LAYOUT, window.groups
        )

    sharding = jax.typeof(images).sharding
    if not sharding.mesh.explicit_axes:
        return run(images, kernel)
    # JAX has no rule for the sharding of the kernel's gradient, so leave this one to XLA.
    by_image = sharding.update(spec=PartitionSpec(sharding.spec[0]))
    return auto_axes(run, out_sharding=by_image)(images, kernel)


def widened(x: Array) -> Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


@jax.custom_jvp
def _over_batch(arrays: tuple[Array, ...]) -> tuple[Array, ...]:
    """Their sums as one reduction, which a GPU does in the kernel of the arithmetic after it."""
    zeros = tuple(np.zeros((), array.dtype) for array in arrays)
    return tuple(
        lax.reduce(arrays, zeros, lambda a, b: tuple(map(lax.add, a, b, strict=True)), (0,))
    )


_over_batch.defjvp(lambda inputs, d: (_over_batch(*inputs), tuple(x.sum(0) for x in d[0])))


def moments(x: Array, axis_name: str | None = None) -> tuple[Array, Array]:
    """Each channel's mean and variance, from one sweep over `x`."""
    wide, pixels = widened(x), tuple(range(1, x.ndim - 1))
    sums = _over_batch((wide.sum(pixels), jnp.square(wide).sum(pixels)))
    mean, square = (total / math.prod(x.shape[:-1]) for total in sums)
    if axis_name:
        mean, square = lax.pmean((mean, square), axis_name)
    return mean, jnp.maximum(square - jnp.square(mean), 0)


def standardizing(
    mean: Array, variance: Array, epsilon: float, scale: Array | None, bias: Array | None
) -> tuple[Array, Array]:
    """BatchNorm as the gain and shift of `affine`."""
    gain = lax.rsqrt(variance + epsilon)
    gain = gain if scale is None else gain * scale
    return gain, -mean * gain if bias is None else bias - mean * gain


def affine(x: Array, gain: Array | None, shift: Array | None) -> Array:
    """In float32 or wider, so that the gradients of `gain` and `shift` are summed in it too.

    Each has a number for every channel, or for every image and channel.
    """

    def spread(values: Array) -> Array:
        return jnp.expand_dims(values, range(values.ndim - 1, x.ndim - 1))

    wide = widened(x)
    if gain is not None:
        wide *= spread(gain)
    if shift is not None:
        wide += spread(shift)
    return wide.astype(x.dtype)


@jax.custom_jvp
def biased(x: Array, bias: Array) -> Array:
    """Added in `x`'s type, as cuDNN can within a convolution. Its gradient is `affine`'s."""
    return x + lax.broadcast_to_rank(bias.astype(x.dtype), x.ndim)


biased.defjvp(lambda inputs, d: (biased(*inputs), affine(d[0], None, d[1])))


def pool(x: Array, stride: int) -> Array:
    """The mean over every axis between the first and the last, taking every `stride`-th entry."""
    kept = lax.slice(x, (0,) * x.ndim, x.shape, (1, *[stride] * (x.ndim - 2), 1))
    return widened(kept).mean(tuple(range(1, x.ndim - 1)))


def max_pool(padding: int, x: Array) -> Array:
    # jax2onnx needs the pools' arguments as keywords, and would ignore their own padding.
    x = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)]) if padding else x
    return nn.max_pool(x, window_shape=(POOL_SIZE,) * 2, strides=(POOL_STRIDE,) * 2)


@jax.custom_jvp
def relu(x: Array) -> Array:
    """A ReLU whose gradient reads its output, which the next layer has to keep anyway."""
    return jnp.maximum(x, 0)


def _where_open(output: Array, tangent: Array) -> Array:
    # XLA would turn `output > 0` into a test of the input, which cuDNN then has to write out.
    return jnp.where(output != 0, tangent, 0)


relu.defjvps(lambda tangent, output, _: _where_open(output, tangent))


def forward(layer: Layer, inputs: Inputs) -> Results:
    raw = convolve(inputs.images, inputs.kernel, layer.window)
    return after_convolution(layer, raw, inputs)


def join(
    activation: Array,
    shortcut: Array | None,
    rectify: Callable[[Array], Array] | None,
    tap_stride: int | None,
) -> tuple[Array | None, Array]:
    """The activation's average for the tap, and its sum with the shortcut."""
    pooled = None if tap_stride is None else pool(activation, tap_stride)
    output = activation if shortcut is None else activation + shortcut
    return pooled, rectify(output) if rectify else output


def saved(layer: Layer, inputs: Inputs, results: Results) -> Saved:
    gate = results.output if layer.relu else None
    if layer.relu == "activation" and results.activation is not None:
        gate = results.activation
    statistics = results.mean, results.variance
    return Saved(inputs.images, inputs.kernel, inputs.scale, results.raw, gate, *statistics)


def tangent(layer: Layer, saved: Saved, d: Inputs) -> Results:
    """The derivative of `forward` along `d`. It convolves only tangents, so transposing it gives
    the usual backward pass. The images and the kernel of `d` may be None, for zero."""
    pairs = (d.images, saved.kernel), (saved.images, d.kernel)
    terms = [convolve(x, k, layer.window) for x, k in pairs if x is not None and k is not None]
    like = jax.eval_shape(lambda: convolve(saved.images, saved.kernel, layer.window))
    d_raw = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(saved.images, shape=like.shape)

    def gated(raw: Array, inputs: Inputs) -> Results:
        return after_convolution(layer, raw, inputs, lambda x: _where_open(saved.gate, x))

    # What was not saved enters linearly, so its value does not matter.
    d = d._replace(images=jnp.zeros_like(saved.images) if d.images is None else d.images)
    d = d._replace(kernel=None)  # type: ignore[arg-type]
    point = jax.tree.map(jnp.zeros_like, d)._replace(scale=saved.scale)
    raw = jnp.zeros_like(d_raw) if saved.raw is None else saved.raw
    return jax.jvp(gated, (raw, point), (d_raw, d))[1]


def after_convolution(
    layer: Layer, raw: Array, inputs: Inputs, rectify: Callable[[Array], Array] = relu
) -> Results:
    gain, shift, mean, variance, pooled = inputs.scale, inputs.bias, None, None, None
    tap_stride = layer.tap_stride
    if layer.epsilon is not None:
        mean, variance = moments(raw, layer.axis_name)
        both = jnp.stack(standardizing(mean, variance, layer.epsilon, gain, shift))
        # With a copy for each image, their gradients from the tap and from the pixels meet
        # before the one sum over the batch.
        gain, shift = jnp.unstack(jnp.broadcast_to(both, (len(raw), *both.shape)), axis=1)
        if tap_stride and layer.relu != "activation":
            pooled, tap_stride = affine(pool(raw, tap_stride), gain, shift), None
    only_bias = gain is None and shift is not None
    activation = biased(raw, shift) if only_bias else affine(raw, gain, shift)
    if layer.relu == "activation":
        activation = rectify(activation)
    on_output = rectify if layer.relu == "output" else None
    tapped, output = join(activation, inputs.shortcut, on_output, tap_stride)
    pooled = tapped if tap_stride else pooled
    apart = None if output is activation else activation
    kept = None if gain is None else raw
    return Results(output, inputs.images, apart, kept, pooled, mean, variance)
