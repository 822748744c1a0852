"""Two ways to get the same batches to the same step: from the device, or streamed from the host."""

import functools
from collections.abc import Iterator
from typing import Protocol

import jax
import numpy as np
from jax.sharding import NamedSharding

from fcm_jax.data import Split
from fcm_jax.runs.state import TrainState
from fcm_jax.runtime import devices
from fcm_jax.runtime.compiler_options import SCHEDULING, CompilerOptions
from fcm_jax.runtime.parallel import read_ahead
from fcm_jax.runtime.process import return_freed_memory
from fcm_jax.training import steps
from fcm_jax.training.steps import Batch, Recipe

PREFETCHED_BATCHES = 4


class Feed(Protocol):
    program: jax.stages.Compiled

    def run(
        self, state: TrainState, step: int, count: int
    ) -> tuple[TrainState, list[steps.Metrics]]:
        """Start `count` steps within one epoch, consuming `state`. The metrics come in pieces."""


class HostBatches:
    """The batch of any step, made on the host. Each process reads only its own share."""

    def __init__(self, recipe: Recipe, split: Split, seed: int, sharding: NamedSharding) -> None:
        self._recipe, self._split, self._sharding = recipe, split, sharding
        self._order = functools.lru_cache(2)(
            lambda epoch: np.asarray(steps.epoch_order(seed, epoch, len(split)))
        )

    def read(self, step: int) -> Batch:
        epoch, index = divmod(step, self._recipe.steps_per_epoch)
        size = self._recipe.batch_size
        rows = self._order(epoch)[index * size : (index + 1) * size]
        rows = np.split(rows, jax.process_count())[jax.process_index()]
        return Batch(self._split.images[rows], self._split.labels[rows].astype(np.int32), rows)

    def place(self, batch: Batch) -> Batch:
        return jax.make_array_from_process_local_data(self._sharding, batch)


class ResidentFeed:
    """The whole split stays on every device, and one call takes many steps."""

    def __init__(
        self,
        recipe: Recipe,
        state: TrainState,
        split: Split,
        sharding: NamedSharding,
        rate: float,
        options: CompilerOptions,
    ) -> None:
        everywhere = devices.replicated(sharding)
        self._data = devices.place(
            (split.images[:], split.labels.astype(np.int32), np.float32(rate)), everywhere
        )
        step = resident_step(sharding)
        self.program = _compile(step, options, recipe, sharding, state, *self._data, np.int32(0))

    def run(
        self, state: TrainState, step: int, count: int
    ) -> tuple[TrainState, list[steps.Metrics]]:
        state, metrics = self.program(state, *self._data, np.int32(count))
        return state, [metrics]


class StreamingFeed:
    """Threads read a few batches ahead. A batch depends only on its step, so resuming is exact."""

    def __init__(
        self,
        recipe: Recipe,
        state: TrainState,
        batches: HostBatches,
        sharding: NamedSharding,
        rate: float,
        options: CompilerOptions,
    ) -> None:
        self._batches, self._end, self._rate = batches, recipe.steps, np.float32(rate)
        self._stream: Iterator[Batch] | None = None
        everywhere = devices.replicated(sharding)
        step = jax.jit(
            steps.train_step, static_argnums=0, donate_argnums=1, out_shardings=everywhere
        )
        self.program = _compile(
            step, options, recipe, state, batches.place(batches.read(0)), self._rate
        )

    def run(
        self, state: TrainState, step: int, count: int
    ) -> tuple[TrainState, list[steps.Metrics]]:
        if self._stream is None:
            self._stream = stream(self._batches, step, self._end)
        history: list[steps.Metrics] = []
        for _ in range(count):
            state, metrics = self.program(
                state, self._batches.place(next(self._stream)), self._rate
            )
            # Staying one step ahead keeps the device busy without queueing batches on it.
            jax.block_until_ready(history[-1:])
            history.append(metrics)
        return state, history


def resident_step(sharding: NamedSharding) -> jax.stages.Wrapped:
    everywhere = devices.replicated(sharding)
    return jax.jit(
        steps.train_steps, static_argnums=(0, 1), donate_argnums=2, out_shardings=everywhere
    )


def _compile(
    step: jax.stages.Wrapped, options: CompilerOptions, *arguments: object
) -> jax.stages.Compiled:
    lowered = step.lower(*arguments)
    program = lowered.compile(options)
    if SCHEDULING in options and devices.working_bytes(program) > devices.free_bytes_per_device():
        program = lowered.compile({k: v for k, v in options.items() if k != SCHEDULING})
    del lowered
    return_freed_memory()
    return program


def stream(batches: HostBatches, start: int, end: int) -> Iterator[Batch]:
    return read_ahead(batches.read, range(start, end), PREFETCHED_BATCHES)
