"""Tie the CPU kernels into JAX.

A `custom_vjp` would forbid forward mode and fix the algorithm before the platform is known. So an
operation, its tangent and its gradient are primitives. Differentiating and transposing lead from
one to the next; every other transformation uses their `reference` meaning.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
"""The kernels compute all of these in float32."""

_plain = jax.make_user_context(default_value=False)


def plain_convolutions() -> AbstractContextManager[None]:
    """Make models trace to `lax.conv_general_dilated`, for tools that read jaxprs.

    Returns:
        A context manager.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> model, images = create_model("resnet20"), jnp.ones((1, 8, 8, 3))
        >>> with plain_convolutions():
        ...     program = jax.make_jaxpr(lambda key: model.init(key, images, train=False))
        ...     "conv_general_dilated" in str(program(jax.random.key(0)))
        True
    """
    return _plain(True)


def has_kernels(images: Array) -> bool:
    like = jax.typeof(images)
    return (
        not _plain.value
        and jax.default_backend() == "cpu"
        and like.dtype in DTYPES
        and not like.sharding.mesh.explicit_axes
        and all(isinstance(size, int) and size for size in like.shape)
    )


def cpu_lowering(name: str) -> Callable[..., Any]:
    """That function of `cpu.lowering`. It loads LLVM, so it is imported only when called."""

    def lower(*arguments: Any, devices: int) -> Any:
        from fcm_jax.ops.cpu import lowering

        return getattr(lowering, name)(*arguments, devices=devices)

    return lower


class Operation:
    """A primitive that takes and gives trees of arrays, after one hashable argument."""

    def __init__(
        self, name: str, meaning: Callable[..., Any], on_cpu: Callable[..., Any] | None = None
    ) -> None:
        self._meaning, self._on_cpu = meaning, on_cpu
        self._types = functools.lru_cache(1024)(self._trace)
        self.primitive = primitive = Primitive(name)
        primitive.multiple_results = True
        self._compiled = jax.jit(primitive.bind, static_argnames=("static", "tree"))
        primitive.def_impl(self._run)
        primitive.def_abstract_eval(lambda *types, **params: self._types(types, **params)[0])
        mlir.register_lowering(primitive, self._lower)
        mlir.register_lowering(primitive, self._lower_for_cpu, platform="cpu")
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._jvp
        ad.primitive_transposes[primitive] = self.transpose

    def __call__(self, static: Any, *arguments: Any) -> Any:
        operands, tree = jax.tree.flatten(arguments)
        results = self.primitive.bind(*operands, static=static, tree=tree)
        return self.unflatten(results, tuple(map(jax.typeof, operands)), static=static, tree=tree)

    def unflatten(self, results: Sequence[Any], types: tuple[Any, ...], **params: Any) -> Any:
        return self._types(types, **params)[1].unflatten(results)

    def _flat(self, *operands: Array, static: Any, tree: Any) -> list[Array]:
        return jax.tree.leaves(self._meaning(static, *tree.unflatten(operands)))

    def _trace(self, types: tuple[Any, ...], *, static: Any, tree: Any) -> tuple[list[Any], Any]:
        meaning = functools.partial(self._meaning, static)
        jaxpr, shapes = jax.make_jaxpr(meaning, return_shape=True)(*tree.unflatten(types))
        return jaxpr.out_avals, jax.tree.structure(shapes)

    def _run(self, *operands: Array, **params: Any) -> list[Array]:
        with jax.disable_jit(False):
            return self._compiled(*operands, **params)

    def _lower(self, context: Any, *operands: Any, **params: Any) -> Any:
        return mlir.lower_fun(self._flat)(context, *operands, **params)

    def _lower_for_cpu(self, context: Any, *operands: Any, static: Any, tree: Any) -> Any:
        module, on_cpu = context.module_context, self._on_cpu
        if on_cpu is None or module.lowering_parameters.for_export:
            return self._lower(context, *operands, static=static, tree=tree)
        # Inside `shard_map` there is no device count: the operands are one device's already.
        devices = getattr(module.axis_context, "num_devices", 1)

        def fast(*operands: Array) -> list[Array]:
            results = on_cpu(static, *tree.unflatten(operands), devices=devices)
            typed = zip(jax.tree.leaves(results), context.avals_out, strict=True)
            return [result.astype(like.dtype) for result, like in typed]

        # Which mesh axes an operand varies over no longer matters.
        local = [jax.core.ShapedArray(like.shape, like.dtype) for like in context.avals_in]
        return mlir.lower_fun(fast)(context.replace(avals_in=local), *operands)

    def _batch(self, operands: Any, axes: Any, **params: Any) -> tuple[list[Array], list[int]]:
        results = jax.vmap(functools.partial(self._flat, **params), tuple(axes))(*operands)
        return results, [0] * len(results)

    def _jvp(self, operands: Any, tangents: Any, **params: Any) -> tuple[Any, Any]:
        tangents = tuple(map(ad.instantiate_zeros, tangents))
        return jax.jvp(functools.partial(self._flat, **params), tuple(operands), tangents)

    def transpose(self, cotangents: Any, *operands: Any, **params: Any) -> list[Array | None]:
        def linear(*unknowns: Array) -> list[Array]:
            supply = iter(unknowns)
            filled = [next(supply) if ad.is_undefined_primal(x) else x for x in operands]
            return self._flat(*filled, **params)

        types = [x.aval for x in operands if ad.is_undefined_primal(x)]
        cotangents = [*map(ad.instantiate_zeros, cotangents)]
        results = iter(jax.linear_transpose(linear, *types)(cotangents))
        return [next(results) if ad.is_undefined_primal(x) else None for x in operands]
