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
from fcm_jax.training import feeds, frozen
from fcm_jax.training.gradient_log import gradient_row
from fcm_jax.training.plan import Plan
from fcm_jax.training.steps import Recipe


class Stepper:
    """Making one compiles the step, and refuses it if it cannot fit in memory."""

    def __init__(self, plan: Plan, recipe: Recipe, state: TrainState) -> None:
        config, split = plan.config, plan.dataset.train
        sharding = devices.batch_sharding(recipe.batch_size)
        self.step, self.state = int(state.step), devices.place(state, devices.replicated(sharding))
        self._recipe, self._options = recipe, plan.options
        self._batches = feeds.HostBatches(recipe, split, config.seed, sharding)
        room = 0 if config.data.stream == "always" else _room_for_data()
        stored = frozen.on_stored_features(plan.runner(), recipe, state.variables, split, room)
        recipe, split = stored or (recipe, split)
        start, options = time.perf_counter(), plan.step_options
        self._feed: feeds.Feed = (
            feeds.StreamingFeed(recipe, self.state, self._batches, sharding, plan.rate, options)
            if not stored and should_stream(config.data, split)
            else feeds.ResidentFeed(recipe, self.state, split, sharding, plan.rate, options)
        )
        devices.check_memory(self._feed.program)
        self.compile_seconds = time.perf_counter() - start
        cluster.meet()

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
        return gradient_row(self._recipe, self.state, batch, self._options)


def should_stream(config: DataConfig, split: Split) -> bool:
    """With "auto", images stay on the devices if they leave most of the memory to the step."""
    if config.stream != "auto":
        return config.stream == "always"
    return bool(cluster.largest(math.prod(split.images.shape) > _room_for_data())[0])


def _room_for_data() -> int:
    return min(devices.free_bytes_per_device() // 8, 2**31 - 1)
