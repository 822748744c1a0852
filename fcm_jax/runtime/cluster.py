"""Several processes that train one model. With one process, all of this does nothing."""

import functools
import os
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from fcm_jax.config import ClusterConfig
from fcm_jax.errors import FcmError, InputError
from fcm_jax.runtime import slurm


def join(config: ClusterConfig) -> None:
    """Must come before JAX first touches a device."""
    if config.coordinator and not jax.distributed.is_initialized():
        # JAX would listen on every interface, which a run within one machine has no need for.
        private = config.coordinator.startswith(("localhost:", "127.", "[::1]:"))
        _initialize(
            coordinator_address=config.coordinator,
            num_processes=config.processes,
            process_id=config.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=config.coordinator if private else None,
        )


def join_slurm_step(config: ClusterConfig) -> None:
    """Join the other tasks of this `srun`, if there are any and `config` has no other plan."""
    unjoined = not (config.coordinator or config.alone or jax.distributed.is_initialized())
    if unjoined and slurm.task_count(os.environ) > 1:
        gpus = None if "JAX_LOCAL_DEVICE_IDS" in os.environ else slurm.own_gpus(os.environ)
        _initialize(cluster_detection_method="slurm", local_device_ids=gpus)


def _initialize(**arguments: Any) -> None:
    # This service would take SIGTERM, and do nothing about it.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(**arguments)


def meet() -> None:
    """Wait for the others. Processes have only seconds to join their first exchange among some
    devices, and far longer for later ones. So they meet before and after anything slow."""
    largest(0)


def require_alike(facts: Mapping[str, object]) -> None:
    """Refuse, in every process, to go on as one run if any of these differ among them."""
    if jax.process_count() == 1:
        return
    # By way of 24 bits of each, which a float32 holds exactly.
    digests = [zlib.crc32(repr(value).encode()) >> 8 for value in facts.values()]
    highest, lowest = largest(*digests), np.negative(largest(*np.negative(digests)))
    if names := [name for name, a, b in zip(facts, highest, lowest, strict=True) if a != b]:
        here = "".join(
            f"  {name}: {facts[name]} in process {jax.process_index()}\n" for name in names
        )
        raise InputError(
            f"the {jax.process_count()} processes would train one model, but they differ in:\n"
            f"{here}Give them the same settings and data. If each task of an srun is meant to be a "
            "run of its own, add --cluster.alone."
        )


def is_leader() -> bool:
    return jax.process_index() == 0


def largest(*values: float) -> list[float]:
    """Each value's maximum over the processes, so that all of them decide alike."""
    if jax.process_count() == 1:
        return list(values)
    return multihost_utils.process_allgather(np.array(values, np.float32)).max(0).tolist()


def from_leader[T](arrays: T) -> T:
    return multihost_utils.broadcast_one_to_all(arrays) if jax.process_count() > 1 else arrays


def leader_only[**P, T](action: Callable[P, T]) -> Callable[P, T | None]:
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
