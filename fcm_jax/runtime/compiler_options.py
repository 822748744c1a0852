"""What XLA has to be told for a run's settings to hold."""

from typing import Any

from fcm_jax.config import Config

type CompilerOptions = dict[str, Any]

DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0}


def options_for(config: Config, platform: str, processes: int) -> CompilerOptions:
    """For every program of the run: its step, its scores and its gradient log."""
    options: CompilerOptions = dict(DETERMINISTIC) if config.deterministic else {}
    if config.model.remat and platform == "cpu":
        # This pass drops the barriers of `remat`, after which the recomputation is merged away.
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    if processes > 1:
        # Only process 0 has the compilation cache. The others would wait for its share of the
        # tuning, which it skips when it finds the program there.
        options["xla_gpu_shard_autotuning"] = False
    return options
