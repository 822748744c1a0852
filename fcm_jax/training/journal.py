"""A run's way to and from the disk: its starting point, its log rows and its checkpoints."""

import time

import jax
import numpy as np

from fcm_jax._io.console import say
from fcm_jax._io.tables import Row
from fcm_jax.errors import DivergedError
from fcm_jax.models.types import Variables
from fcm_jax.runs import checkpoints
from fcm_jax.runs.state import Best, Snapshot
from fcm_jax.runtime import cluster
from fcm_jax.training import steps
from fcm_jax.training.plan import Plan
from fcm_jax.training.recorder import Recorder
from fcm_jax.training.timetable import Pace


def starting_point(plan: Plan, recipe: steps.Recipe, recorder: Recorder) -> tuple[Snapshot, Pace]:
    """The latest checkpoint, or else the initial weights, on the host of every process."""

    def start(variables: Variables) -> Snapshot:
        state = steps.initial_state(recipe, variables, plan.config.seed)
        best = Best(np.int32(0), np.float32(-1), variables)
        return Snapshot(state, None if plan.dataset.validation is None else best)

    checkpoint = recorder.resume()
    if not cluster.largest(checkpoint is not None)[0]:
        return jax.device_get(start(plan.initial_variables())), Pace()
    template = jax.eval_shape(start, plan.card.shapes())
    if checkpoint is None:
        blank = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), template)
        return cluster.from_leader(blank), Pace([0])
    say(f"Resuming from step {checkpoint.step:,}.")
    snapshot = cluster.from_leader(checkpoints.fill(template, checkpoint.arrays))
    return snapshot, Pace([checkpoint.notes["seconds_per_step"]])


class Journal:
    """Holds log rows until the device is busy again, and lets only finite numbers through."""

    def __init__(self, recorder: Recorder, step: int, remedy: str) -> None:
        self._recorder, self._remedy = recorder, remedy
        self._saved_step, self._saved_at = step, time.monotonic()
        self._unlogged: list[Row] = []

    @property
    def unsaved_seconds(self) -> float:
        return time.monotonic() - self._saved_at

    def add(self, rows: list[Row]) -> None:
        """A row can still be added to until the next `flush`."""
        for row in rows:
            self.require_finite("the loss", row["step"], row["loss"])
            self._unlogged.append(row)

    def flush(self) -> None:
        if self._unlogged:
            rows, self._unlogged = self._unlogged, []
            self._recorder.log_metrics(rows)

    def save(self, snapshot: Snapshot, pace: Pace, keep: bool) -> None:
        step, arrays = int(snapshot.state.step), checkpoints.by_name(snapshot)
        # A step's loss is taken before its update, so it cannot vouch for these weights.
        self.require_finite("a weight", step, *arrays.values())
        self.flush()
        notes = {"seconds_per_step": pace.typical}
        self._recorder.save(checkpoints.Checkpoint(step, arrays, notes), keep)
        self._saved_step, self._saved_at = step, time.monotonic()

    def require_finite(self, what: str, step: int, *values: float | np.ndarray) -> None:
        if all(np.isfinite(value).all() for value in values):
            return
        self.flush()
        kept = f"The checkpoint of step {self._saved_step:,} is kept."
        raise DivergedError(
            f"training diverged: {what} is not finite at step {step:,}. "
            f"{kept if self._saved_step else 'No checkpoint was saved.'} {self._remedy}.",
            step,
        )
