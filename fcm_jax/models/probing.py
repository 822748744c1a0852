"""Reach inside a network from outside, so that the networks need no hooks of their own."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fcm_jax.ops import reference


def intercept[M: nn.Module](
    kind: type[M],
    wrapper: Callable[[M, Callable[[Any], Any], Any], Any],
    method_name: str = "__call__",
) -> Any:
    """A context in which calling a `kind` module on `x` runs `wrapper(module, call, x)` instead."""

    def interceptor(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, kind) and context.method_name == method_name and args:
            return wrapper(context.module, lambda x: method(x, *args[1:], **kwargs), args[0])
        return method(*args, **kwargs)

    return nn.intercept_methods(interceptor)


def layer_name(module: nn.Module) -> str:
    """Such as "stage1_unit2.layer1". A layer's tap has the same name."""
    return ".".join(module.path)


def rms(x: Array) -> Array:
    return jnp.sqrt(jnp.square(reference.widened(x)).mean())
