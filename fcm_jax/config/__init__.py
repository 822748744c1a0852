"""Every setting of a run, once, and the files that hold settings. Imports nothing heavy."""

from fcm_jax.config.experiment import Event, Experiment, Study
from fcm_jax.config.files import load_config, load_definition
from fcm_jax.config.settings import (
    ClusterConfig,
    Config,
    DataConfig,
    ModelConfig,
    OptimizerConfig,
)

__all__ = [
    "ClusterConfig",
    "Config",
    "DataConfig",
    "Event",
    "Experiment",
    "ModelConfig",
    "OptimizerConfig",
    "Study",
    "load_config",
    "load_definition",
]
