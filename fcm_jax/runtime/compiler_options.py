"""What XLA has to be told for a run's settings to hold, and for its step to be fast."""

from collections.abc import Sequence
from typing import Any

import jax

from fcm_jax.config import Config
from fcm_jax.runtime.backend import compute_capability

type CompilerOptions = dict[str, Any]

HOPPER = (9, 0)

# Not `xla_gpu_autotune_level=0` as well: it picks convolutions that are 80 times as slow.
DETERMINISTIC: CompilerOptions = {"xla_gpu_deterministic_ops": True}

# XLA leaves convolutions and loops out of its CUDA graphs, so the host has to start each one.
GRAPHS: CompilerOptions = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,"
    "DYNAMIC_SLICE_FUSION,CONVOLUTION,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}
# A small layer cannot fill a card, so independent kernels run side by side. That takes more memory.
SCHEDULING = "xla_gpu_command_buffer_scheduling_mode"
CONCURRENT_GRAPHS = GRAPHS | {SCHEDULING: "CONCURRENT"}


def options_for(config: Config, devices: Sequence[jax.Device]) -> CompilerOptions:
    """For every program of the run: its step, its scores and its gradient log."""
    options = dict(DETERMINISTIC) if config.deterministic else {}
    if config.model.remat and devices[0].platform == "cpu":
        # This pass drops the barriers of `remat`, after which the recomputation is merged away.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if len({device.process_index for device in devices}) > 1:
        # Only process 0 has the compilation cache. The others would wait for its share of the
        # tuning, which it skips when it finds the program there.
        options["xla_gpu_shard_autotuning"] = False
    return options


def step_options_for(config: Config, devices: Sequence[jax.Device]) -> CompilerOptions:
    """For the training step alone: concurrent kernels would take ten times the memory to score."""
    # Other cards, and exchanges between cards, have not been run with these graphs.
    suited = list(map(compute_capability, devices)) == [HOPPER] and not config.model.remat
    return options_for(config, devices) | (CONCURRENT_GRAPHS if suited else {})
