"""Max pooling as a primitive, with its tangent and its gradient."""

from typing import Any

import jax
from jax import Array
from jax.interpreters import ad

from fcm_jax.ops import reference
from fcm_jax.ops.operation import Operation, cpu_lowering, has_kernels


def max_pool(x: Array, padding: int = 0) -> Array:
    """The 3x3, stride-2 pool of the ImageNet networks. It follows a ReLU, so zeros can pad it."""
    return _forward(padding, x) if has_kernels(x) else reference.max_pool(padding, x)


def _tangent_meaning(padding: int, x: Array, d: Array) -> Array:
    return jax.jvp(lambda x: reference.max_pool(padding, x), (x,), (d,))[1]


def _gradient_meaning(padding: int, x: Array, d: Array) -> Array:
    return jax.vjp(lambda x: reference.max_pool(padding, x), x)[1](d)[0]


def _forward_jvp(operands: Any, tangents: Any, *, static: int, tree: Any) -> tuple[Any, Any]:
    return [_forward(static, *operands)], [_tangent(static, *operands, *tangents)]


def _tangent_transpose(cotangents: Any, x: Array, _: Any, *, static: int, tree: Any) -> list[Any]:
    return [None, _gradient(static, x, ad.instantiate_zeros(*cotangents))]


_forward = Operation("max_pool", reference.max_pool, cpu_lowering("max_pool"))
_tangent = Operation("max_pool_tangent", _tangent_meaning)
_gradient = Operation("max_pool_gradient", _gradient_meaning, cpu_lowering("max_pool"))
ad.primitive_jvps[_forward.primitive] = _forward_jvp
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
