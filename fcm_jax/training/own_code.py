"""Tell whether a user's model, optimizer, loss and transform are those that a run began with.

Code cannot be compared, and names say little: every optax optimizer has the same one. But each
part can be traced, and its program holds its numbers too.
"""

import hashlib
import re
from collections.abc import Callable
from importlib import metadata
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fcm_jax import __version__
from fcm_jax.errors import InputError
from fcm_jax.models import plain_convolutions
from fcm_jax.runs.folder import TRACED_WITH
from fcm_jax.training import steps
from fcm_jax.training.plan import Plan


def describe(plan: Plan) -> dict[str, str]:
    """A digest of each part that was given, and the versions for which those hold."""
    given, card, size = plan.experiment, plan.card, plan.batch_size
    if not given.own_code():
        return {}
    images = jax.ShapeDtypeStruct((size, *card.preprocessing.input_shape), jnp.float32)
    targets = jax.ShapeDtypeStruct((size, len(card.class_names)), jnp.float32)
    variables, key, digests = card.shapes(), jax.random.key(0), {}
    if model := given.model:
        digests["model"], (logits, _) = _trace(
            lambda *arrays: steps.forward(model, *arrays), variables, images, key
        )
        _require("the model", "logits", logits, targets)
        digests["model's variables"] = card.layout()
    if rule := given.optimizer:
        digests["optimizer"], _ = _trace(
            lambda p: rule.update(p, rule.init(p), p), variables["params"]
        )
    if given.loss:
        digests["loss"], losses = _trace(given.loss, targets, targets)
        _require("the loss", "one value for each image", losses, np.empty(size))
    if given.transform:
        digests["transform"], batch = _trace(given.transform, key, images, targets)
        pair = isinstance(batch, tuple | list) and len(batch) == 2
        _require("the transform", "images and targets", batch[1] if pair else None, targets)
    versions = [f"{name} {metadata.version(name)}" for name in ("jax", "flax", "optax")]
    return digests | {TRACED_WITH: ", ".join([f"fcm-jax {__version__}", *versions])}


def _trace(function: Callable[..., Any], *arguments: object) -> tuple[str, Any]:
    with plain_convolutions():
        program, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
    # Addresses and the places of source files differ from one process to the next.
    digest = hashlib.sha256(re.sub(r" at \S+", "", str(program)).encode())
    for constant in program.consts:
        is_key = jnp.issubdtype(jnp.result_type(constant), jax.dtypes.prng_key)
        digest.update(np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes())
    return digest.hexdigest()[:12], results


def _require(part: str, what: str, result: object, like: Any) -> None:
    if (shape := getattr(result, "shape", None)) != like.shape:
        found = "something else" if shape is None else f"shape {shape}"
        raise InputError(f"{part} must return {what}, of shape {like.shape}, but it gave {found}")
