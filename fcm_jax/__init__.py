"""FCM-ResNet and its baselines in JAX: train, measure gradient flow, predict and export."""

from typing import TYPE_CHECKING, Any

from fcm_jax.lazy import submodule

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fcm_jax import analysis, config, data, models, training  # noqa: F401
    from fcm_jax.classifier import Classifier, load
    from fcm_jax.config import Config
    from fcm_jax.config_files import load_config
    from fcm_jax.data import Dataset, load_dataset
    from fcm_jax.training import train

__all__ = ["Classifier", "Config", "Dataset", "load", "load_config", "load_dataset", "train"]

# Imported on first use, so that `--help` and `import fcm_jax.models` stay quick.
_HOMES = {
    "Classifier": "classifier",
    "load": "classifier",
    "Config": "config",
    "load_config": "config_files",
    "Dataset": "data",
    "load_dataset": "data",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return submodule(__name__, name)
    return getattr(submodule(__name__, _HOMES[name]), name)
