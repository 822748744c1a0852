"""A 2-D convolution that compiles to a faster algorithm on CPU and to XLA's own elsewhere."""

from fcm_jax.models.conv.primitives import conv2d, conv2d_relu, plain_convolutions
from fcm_jax.models.conv.reference import Window

__all__ = ["Window", "conv2d", "conv2d_relu", "plain_convolutions"]
