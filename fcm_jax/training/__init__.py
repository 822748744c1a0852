"""Training: pure steps, the host loop around them, and the run folder that it writes."""

from fcm_jax.training.run import Result, train
from fcm_jax.training.run_folder import RunFolder

__all__ = ["Result", "RunFolder", "train"]
