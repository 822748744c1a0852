"""Several processes that train one model. With one process, all of this does nothing."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from fcm_jax.config import ClusterConfig
from fcm_jax.errors import FcmError

P = ParamSpec("P")
T = TypeVar("T")


def join(config: ClusterConfig) -> None:
    """Must come before JAX first touches a device."""
    if jax.distributed.is_initialized():
        return
    if config.coordinator:
        # JAX would listen on every interface, which a run within one machine has no need for.
        private = config.coordinator.startswith(("localhost:", "127.", "[::1]:"))
        jax.distributed.initialize(
            config.coordinator,
            config.processes,
            config.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=config.coordinator if private else None,
        )


def join_slurm_step(config: ClusterConfig) -> None:
    """Join the other tasks of this `srun`, if there are any and `config` names no cluster."""
    unjoined = not (config.coordinator or jax.distributed.is_initialized())
    if unjoined and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        jax.distributed.initialize(cluster_detection_method="slurm")


def is_leader() -> bool:
    return jax.process_index() == 0


def largest(*values: float) -> list[float]:
    """Each value's maximum over the processes, so that all of them decide alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def from_leader(arrays: T) -> T:
    return multihost_utils.broadcast_one_to_all(arrays) if jax.process_count() > 1 else arrays


def leader_only(action: Callable[P, T]) -> Callable[P, T | None]:
    """Run `action` in process 0. If it fails, the others fail too instead of waiting forever."""

    @functools.wraps(action)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T | None:
        try:
            result = action(*args, **kwargs) if is_leader() else None
        except Exception:
            largest(True)
            raise
        if largest(False)[0]:
            raise FcmError("process 0 stopped; its output says why")
        return result

    return wrapped
