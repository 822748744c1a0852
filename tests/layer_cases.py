"""Conv layers to try, and what they should give, written without `fcm_jax.ops.reference`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from helpers import assert_close, normal
from jax import lax

from fcm_jax.ops.conv import conv_layer
from fcm_jax.ops.reference import Inputs, Layer, Window

EPSILON = 1e-3
SAME = Window(1, ((1, 1), (1, 1)))


class Case(NamedTuple):
    shape: tuple
    features: int
    size: tuple = (3, 3)
    window: Window = SAME
    norm: str | None = None
    relu: str | None = None
    shortcut: bool = False
    tap_stride: int | None = None

    def inputs(self):
        images = normal(*self.shape)
        kernel = normal(*self.size, self.shape[3] // self.window.groups, self.features, seed=1)
        kernel /= np.sqrt(kernel.size / self.features)
        scale, bias = 1 + normal(2, self.features, seed=2) / 4
        like = jax.eval_shape(functools.partial(convolve, self), images, kernel)
        shortcut = normal(*like.shape, seed=3) if self.shortcut else None
        return Inputs(images, kernel, scale if self.norm else None, bias - 1, shortcut)


def convolve(case, images, kernel):
    stride, padding, groups = case.window
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        images, kernel, (stride, stride), padding, None, None, layout, groups
    )


def ours(case, inputs):
    epsilon = EPSILON if case.norm == "batch" else None
    results = conv_layer(Layer(case.window, epsilon, case.relu, case.tap_stride), inputs)
    return results.output, results.pooled, results.entry


def expected(case, inputs, positive=None):
    """`positive` settles which values pass the ReLU, as rounding decides that near zero."""

    def relu(x):
        return jnp.where(x > 0 if positive is None else positive, x, 0)

    x = convolve(case, inputs.images, inputs.kernel)
    if case.norm == "batch":
        x = jax.nn.standardize(x, (0, 1, 2), epsilon=EPSILON)
    if case.norm:
        x *= inputs.scale[None, None, None]
    x += inputs.bias[None, None, None]
    x = relu(x) if case.relu == "activation" else x
    pooled = case.tap_stride and x[:, :: case.tap_stride, :: case.tap_stride].mean((1, 2))
    x += inputs.shortcut if case.shortcut else 0
    return relu(x) if case.relu == "output" else x, pooled, inputs.images


def compare(case, jit=jax.jit):
    """Every result and every gradient, each against its own scale."""

    def with_gradients(f, inputs):
        results, pull_back = jax.vjp(f, inputs)
        return results, pull_back(jax.tree.map(lambda x: normal(*x.shape, seed=4), results))

    @jit
    def both(inputs):
        unjoined = inputs._replace(shortcut=None) if case.relu == "activation" else inputs
        slow = functools.partial(expected, case, positive=ours(case, unjoined)[0] > 0)
        return with_gradients(functools.partial(ours, case), inputs), with_gradients(slow, inputs)

    for actual, wanted in zip(*map(jax.tree.leaves, both(case.inputs())), strict=True):
        assert_close(actual, wanted) if wanted.any() else np.testing.assert_array_equal(actual, 0)
