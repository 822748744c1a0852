"""Tie the fast CPU algorithms into JAX.

A `custom_vjp` would forbid forward mode and fix the algorithm before the platform is known. So
the convolution, its tangent and its pair of gradients are primitives. Differentiating and
transposing lead from one to the next; every other transformation uses their `reference` meaning.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from fcm_jax.models.conv import direct, reference, winograd
from fcm_jax.models.conv.reference import Window

Operation = Callable[..., list[Array]]

_plain = jax.make_user_context(default_value=False)


def plain_convolutions() -> Any:
    """A context in which models trace to `lax.conv_general_dilated`, for tools that read jaxprs."""
    return _plain(True)


def conv2d(images: Array, kernel: Array, window: Window) -> Array:
    """`lax.conv_general_dilated` for NHWC images and an HWIO kernel of the same dtype."""
    return _apply(_output, reference.output, (images, kernel), window)


def conv2d_relu(images: Array, kernel: Array, bias: Array, window: Window) -> Array:
    """`relu(conv2d(...) + bias)`. Done apart, XLA would keep both sides of the ReLU for the
    backward pass, which is a quarter of a step's memory."""
    return _apply(_rectified, reference.rectified, (images, kernel, bias), window)


def _apply(
    primitive: Primitive, meaning: Operation, operands: Sequence[Array], window: Window
) -> Array:
    types = [jax.typeof(x) for x in operands]
    if _plain.value or types[0].sharding.mesh.explicit_axes or 0 in types[0].shape:
        return meaning(*operands, window=window)[0]
    # Under `shard_map`, the operands must vary over the same mesh axes.
    varying = [type_.manual_axis_type.varying for type_ in types]
    lacking = [tuple(frozenset().union(*varying) - axes) for axes in varying]
    operands = [
        lax.pcast(x, axes, to="varying") if axes else x
        for x, axes in zip(operands, lacking, strict=True)
    ]
    return primitive.bind(*operands, window=window)[0]


def _cpu_output(
    images: Array, kernel: Array, *bias: Array, window: Window, lanes: int
) -> list[Array]:
    # On a lone device XLA's own forward pass, which threads well, wins at few channels.
    if winograd.pays_off(images, kernel, window) and (lanes > 1 or max(kernel.shape[2:]) >= 32):
        return winograd.output(images, kernel, *bias, window=window, lanes=lanes)
    result = direct.convolve(images, kernel, window)
    return [jnp.maximum(result + bias[0], 0) if bias else result]


def _cpu_gradients(
    images: Array, kernel: Array, d_output: Array, *, window: Window, lanes: int
) -> list[Array]:
    algorithm = winograd if winograd.pays_off(images, kernel, window) else direct
    return algorithm.gradients(images, kernel, d_output, window=window, lanes=lanes)


def _define(name: str, meaning: Operation, on_cpu: Operation | None = None) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    lower_meaning = mlir.lower_fun(meaning)
    compiled = jax.jit(primitive.bind, static_argnames="window")

    def run(*operands: Array, window: Window) -> list[Array]:
        with jax.disable_jit(False):
            return compiled(*operands, window=window)

    def result_types(*types: Any, window: Window) -> list[Any]:
        return jax.make_jaxpr(functools.partial(meaning, window=window))(*types).out_avals

    def lower_for_cpu(context: Any, *operands: Any, window: Window) -> Any:
        shape = context.avals_in[0].shape
        if on_cpu is None or any(map(jax.export.is_symbolic_dim, shape)):
            return lower_meaning(context, *operands, window=window)
        # Inside `shard_map` there is no device count: the operands are one device's already.
        devices = getattr(context.module_context.axis_context, "num_devices", 1)
        lanes = math.gcd(shape[0], devices)
        return mlir.lower_fun(on_cpu)(context, *operands, window=window, lanes=lanes)

    def batch(operands: Any, axes: Any, *, window: Window) -> tuple[list[Array], list[int]]:
        results = jax.vmap(functools.partial(meaning, window=window), tuple(axes))(*operands)
        return results, [0] * len(results)

    def jvp(operands: Any, tangents: Any, *, window: Window) -> tuple[list[Array], list[Array]]:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(meaning, window=window), tuple(operands), tangents)

    def transpose(cotangents: Any, *operands: Any, window: Window) -> list[Array | None]:
        def linear(*unknowns: Array) -> list[Array]:
            supply = iter(unknowns)
            filled = [next(supply) if ad.is_undefined_primal(x) else x for x in operands]
            return meaning(*filled, window=window)

        types = [x.aval for x in operands if ad.is_undefined_primal(x)]
        results = iter(
            jax.linear_transpose(linear, *types)([*map(ad.instantiate_zeros, cotangents)])
        )
        return [next(results) if ad.is_undefined_primal(x) else None for x in operands]

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_types)
    mlir.register_lowering(primitive, lower_meaning)
    mlir.register_lowering(primitive, lower_for_cpu, platform="cpu")
    batching.primitive_batchers[primitive] = batch
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    return primitive


def _output_jvp(operands: Any, tangents: Any, *, window: Window) -> tuple[Any, Any]:
    tangents = map(ad.instantiate_zeros, tangents)
    return _output.bind(*operands, window=window), _tangent.bind(
        *operands, *tangents, window=window
    )


def _rectified_jvp(operands: Any, tangents: Any, *, window: Window) -> tuple[Any, Any]:
    [output] = _rectified.bind(*operands, window=window)
    *tangents, d_bias = map(ad.instantiate_zeros, tangents)
    [d_output] = _tangent.bind(*operands[:2], *tangents, window=window)
    return [output], [jnp.where(output > 0, d_output + d_bias, 0)]


def _tangent_transpose(
    cotangents: Any, images: Array, kernel: Array, *tangents: Any, window: Window
) -> Sequence[Array | None]:
    pair = _gradients.bind(images, kernel, ad.instantiate_zeros(cotangents[0]), window=window)
    # XLA drops what it can of the work for a gradient that nobody asked for.
    wanted = [g if ad.is_undefined_primal(t) else None for g, t in zip(pair, tangents, strict=True)]
    return [None, None, *wanted]


_output = _define("conv2d", reference.output, _cpu_output)
_rectified = _define("conv2d_relu", reference.rectified, _cpu_output)
_tangent = _define("conv2d_tangent", reference.tangent)
_gradients = _define("conv2d_gradients", reference.gradients, _cpu_gradients)
ad.primitive_jvps[_output] = _output_jvp
ad.primitive_jvps[_rectified] = _rectified_jvp
ad.primitive_transposes[_tangent] = _tangent_transpose
