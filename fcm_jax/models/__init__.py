"""The networks, as Flax linen modules. Nothing here reads a file or changes a JAX setting."""

from fcm_jax.models.any_backbone import with_fcm_head
from fcm_jax.models.catalog import create_model, list_models
from fcm_jax.models.head import FCMHead, Tap, aggregate
from fcm_jax.models.network import Network
from fcm_jax.models.resnet import ResNet
from fcm_jax.models.torch_weights import from_torch
from fcm_jax.ops.operation import plain_convolutions

__all__ = [
    "FCMHead",
    "Network",
    "ResNet",
    "Tap",
    "aggregate",
    "create_model",
    "from_torch",
    "list_models",
    "plain_convolutions",
    "with_fcm_head",
]
