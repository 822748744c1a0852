"""Training: pure steps, and the host loop around them."""

from fcm_jax.training.run import Result, train

__all__ = ["Result", "train"]
