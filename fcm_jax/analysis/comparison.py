"""Networks that differ in one thing, for a fair comparison."""

import functools
from typing import Any

import jax
from jax import Array

from fcm_jax.errors import InputError
from fcm_jax.models import Network, ResNet
from fcm_jax.models.layers import BatchNorm
from fcm_jax.models.types import Variables


def matched_networks(model: Network) -> dict[str, ResNet]:
    """The "plain", "residual" and "fcm" networks of `model`'s depth, widths and strides.

    Initialised from one key, they start with the same conv kernels. The plain one has He's units,
    because the FCM paper's have only one ReLU in two layers and were never meant to stand alone.
    """
    if not isinstance(model, ResNet):
        raise InputError(f"{type(model).__name__} is not built on the ResNet backbone")
    residual = model.clone(
        head="last", shortcut="pad" if model.shortcut == "none" else model.shortcut
    )
    return {
        "plain": residual.clone(unit="he", shortcut="none"),
        "residual": residual,
        "fcm": residual.clone(head="fcm" if model.head == "last" else model.head),
    }


@functools.partial(jax.jit, static_argnums=0)
def calibrate(model: Network, variables: Variables, images: Array) -> Variables:
    """`variables` with the BatchNorm statistics of `images`, so that an untrained network
    computes in inference mode what it does in training."""
    _, updated = model.apply(variables, images, train=True, mutable="batch_stats")

    def batch_value(old: Array, new: Array) -> Array:
        return old + (new - old) / (1 - BatchNorm.momentum)

    statistics = jax.tree.map(batch_value, variables["batch_stats"], updated["batch_stats"])
    return {**variables, "batch_stats": statistics}


def without_remat(model: Network) -> Any:
    """A recomputed unit is traced apart, so its activations could not be collected."""
    return model.clone(remat=False) if isinstance(model, ResNet) else model
