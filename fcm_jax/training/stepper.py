"""The owner of the compiled step and of the state on the devices."""

import math
import time
from collections.abc import Callable

import jax
import numpy as np

from fcm_jax._io.tables import Row
from fcm_jax.config import DataConfig
from fcm_jax.data import Split
from fcm_jax.runs.state import TrainState
from fcm_jax.runtime import cluster, devices
from fcm_jax.training import feeds
from fcm_jax.training.gradient_log import gradient_row
from fcm_jax.training.plan import Plan
from fcm_jax.training.steps import Recipe


class Stepper:
    """Making one compiles the step, and refuses it if it cannot fit in memory."""

    def __init__(self, plan: Plan, recipe: Recipe, state: TrainState) -> None:
        start, split, sharding = time.perf_counter(), plan.dataset.train, devices.batch_sharding()
        self.step, self.state = int(state.step), devices.place(state, devices.replicated(sharding))
        self._recipe = recipe
        self._batches = feeds.HostBatches(recipe, split, plan.config.seed, sharding)
        options = devices.step_options(plan.config)
        self._feed: feeds.Feed = (
            feeds.StreamingFeed(recipe, self.state, self._batches, sharding, plan.rate, options)
            if should_stream(plan.config.data, split)
            else feeds.ResidentFeed(recipe, self.state, split, sharding, plan.rate, options)
        )
        devices.check_memory(self._feed.program)
        self.compile_seconds = time.perf_counter() - start

    def advance(self, count: int, meanwhile: Callable[[], None]) -> list[Row]:
        """Take `count` steps of one epoch, and give a row of metrics for each."""
        self.state, pieces = self._feed.run(self.state, self.step, count)
        meanwhile()
        pieces, first = jax.device_get(pieces), self.step + 1
        self.step += count
        metrics = {name: np.hstack([piece[name] for piece in pieces]) for name in pieces[0]}
        # Through text, so that a float32 is logged with its own few digits.
        return [
            {"step": first + i, **{name: float(str(values[i])) for name, values in metrics.items()}}
            for i in range(count)
        ]

    def gradient_row(self) -> Row:
        batch = self._batches.place(self._batches.read(self.step))
        return gradient_row(self._recipe, self.state, batch)


def should_stream(config: DataConfig, split: Split) -> bool:
    """With "auto", images stay on the devices if they leave most of the memory to the step."""
    if config.stream != "auto":
        return config.stream == "always"
    room = min(devices.free_bytes_per_device() // 8, 2**31 - 1)
    return bool(cluster.largest(math.prod(split.images.shape) > room)[0])
