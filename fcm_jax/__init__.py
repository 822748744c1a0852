"""FCM-ResNet and its baselines in JAX: train, measure gradient flow, predict and export."""

import importlib
from typing import TYPE_CHECKING, Any

from fcm_jax._io.lazy import submodule

__version__ = "0.2.0"

if TYPE_CHECKING:
    from fcm_jax import analysis, config, data, models, training  # noqa: F401
    from fcm_jax.config import Config, Experiment, load_config
    from fcm_jax.data import Dataset, load_dataset
    from fcm_jax.inference.classifier import Classifier, load
    from fcm_jax.inference.evaluation import evaluate
    from fcm_jax.inference.explanation import explain
    from fcm_jax.inference.export import export
    from fcm_jax.runs.folder import RunFolder
    from fcm_jax.training import train

__all__ = [
    "Classifier",
    "Config",
    "Dataset",
    "Experiment",
    "RunFolder",
    "evaluate",
    "explain",
    "export",
    "load",
    "load_config",
    "load_dataset",
    "train",
]

# Imported on first use, so that `--help` and `import fcm_jax.models` stay quick.
_HOMES = {
    "Classifier": "inference.classifier",
    "Config": "config",
    "Dataset": "data",
    "Experiment": "config",
    "RunFolder": "runs.folder",
    "evaluate": "inference.evaluation",
    "explain": "inference.explanation",
    "export": "inference.export",
    "load": "inference.classifier",
    "load_config": "config",
    "load_dataset": "data",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        return submodule(__name__, name)
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
