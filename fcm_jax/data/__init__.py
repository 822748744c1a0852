"""Sources of uint8 images with class names, and what is done to a batch on the device."""

from fcm_jax.data.dataset import Dataset, Split
from fcm_jax.data.preprocessing import Preprocessing
from fcm_jax.data.sources import load_dataset

__all__ = ["Dataset", "Preprocessing", "Split", "load_dataset"]
