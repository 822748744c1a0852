"""The host loop: hand the device some steps, log the last ones, and stop for what is due."""

import math
import statistics
import sys
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from fcm_jax.console import Progress, clock, say
from fcm_jax.data import Split
from fcm_jax.errors import DivergedError
from fcm_jax.training import checkpoints, cluster, devices, evaluation, feeds, steps
from fcm_jax.training.gradient_log import gradient_row
from fcm_jax.training.interrupts import deferred_closed_pipe, deferred_signals, stop_as
from fcm_jax.training.logs import Row
from fcm_jax.training.plan import Plan
from fcm_jax.training.recorder import Recorder
from fcm_jax.training.steps import Recipe, TrainState
from fcm_jax.weights import Variables

SECONDS_PER_CALL = 3
SECONDS_BETWEEN_CHECKPOINTS = 120
LONG_RUN_SECONDS = 600
VALIDATIONS_PER_RUN = 10


class Best(NamedTuple):
    """The model with the best validation score so far."""

    step: Any
    top1: Any
    variables: Variables


class Snapshot(NamedTuple):
    """What a checkpoint holds. With the best model inside, each one is enough to finish from."""

    state: TrainState
    best: Best | None


class Loop:
    """Owns the training state from the last checkpoint to the last step."""

    def __init__(self, plan: Plan, recipe: Recipe, recorder: Recorder) -> None:
        self.plan, self.config, self.recipe, self.recorder = plan, plan.config, recipe, recorder
        self.sharding = devices.batch_sharding()
        self.batches = feeds.HostBatches(
            recipe, plan.dataset.train, self.config.seed, self.sharding
        )
        self.eval_every = self.config.eval_every
        if self.eval_every is None and plan.dataset.validation is not None:
            self.eval_every = math.ceil(recipe.steps / VALIDATIONS_PER_RUN)
        self.timings: list[float] = []
        self.unlogged: list[Row] = []

        state, self.best = self._restore_or_initialize()
        self.state = devices.place(state, devices.replicated(self.sharding))
        self.step = self.saved_step = int(state.step)
        self.saved_at = time.monotonic()

    @property
    def seconds_per_step(self) -> float:
        """The median over calls, leaving out the first, which also warms caches."""
        return statistics.median(self.timings[1:] or self.timings)

    def compile(self) -> feeds.Feed:
        split, stream = self.plan.dataset.train, self.config.data.stream
        options = devices.step_options(self.config)
        if stream == "always" or (stream == "auto" and cluster.largest(not _fits(split))[0]):
            return feeds.StreamingFeed(
                self.recipe, self.state, self.batches, self.sharding, options
            )
        return feeds.ResidentFeed(self.recipe, self.state, split, self.sharding, options)

    def run(self, feed: feeds.Feed) -> None:
        first_step, count = self.step, 1
        if self.step == 0:
            self._log_gradients()
        progress = Progress("step", self.recipe.steps, self.step, sys.stdout)
        with deferred_signals() as signals, progress:
            while self.step < self.recipe.steps:
                taken = min(count, self._steps_until_due())
                self._advance(feed, taken)
                with deferred_closed_pipe(signals):
                    self._show(progress, taken, first_step)
                self._validate()
                self._log_gradients()
                seconds, signal, unsaved_seconds = cluster.largest(
                    self.timings[-1], next(iter(signals), 0), time.monotonic() - self.saved_at
                )
                count = max(1, min(int(SECONDS_PER_CALL / seconds), steps.MAX_STEPS_PER_CALL))
                if signal or self._checkpoint_is_due(unsaved_seconds):
                    self._save()
                if signal:
                    with deferred_closed_pipe(signals):
                        say(f"Stopped and saved at step {self.step:,}. The same command resumes.")
                    stop_as(int(signal))
        if signal := cluster.largest(next(iter(signals), 0))[0]:
            stop_as(int(signal))

    def score(self, variables: Variables, split: Split) -> evaluation.Score:
        size = self.recipe.batch_size
        batches = evaluation.in_batches(split.images, size)
        variables = devices.place(variables, devices.replicated(self.sharding))
        logits = evaluation.infer(self.plan.card, variables, batches, size, self.sharding)
        result = evaluation.judge(logits, split.labels).score()
        if not math.isfinite(result.loss):
            raise self._diverged("the evaluation loss", self.step)
        return result

    def _restore_or_initialize(self) -> Snapshot:
        def start(variables: Variables) -> Snapshot:
            state = steps.initial_state(self.recipe, variables, self.config.seed)
            best = Best(np.int32(0), np.float32(-1), variables)
            return Snapshot(state, None if self.plan.dataset.validation is None else best)

        checkpoint = self.recorder.resume()
        if not cluster.largest(checkpoint is not None)[0]:
            return jax.device_get(start(self.plan.initial_variables()))
        template = jax.eval_shape(start, self.plan.card.shapes())
        if checkpoint is None:
            self.timings.append(0)
            blank = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), template)
            return cluster.from_leader(blank)
        say(f"Resuming from step {checkpoint.step:,}.")
        self.timings.append(checkpoint.notes["seconds_per_step"])
        return cluster.from_leader(checkpoints.fill(template, checkpoint.arrays))

    def _steps_until_due(self) -> int:
        config = self.config
        periods = [config.checkpoint_every, config.log_gradients_every, self.eval_every]
        periods += [self.recipe.steps, self.recipe.steps_per_epoch]
        return min(period - self.step % period for period in periods if period)

    def _is_due(self, period: int | None) -> bool:
        return period is not None and (self.step % period == 0 or self.step == self.recipe.steps)

    def _checkpoint_is_due(self, unsaved_seconds: float) -> bool:
        if self.config.checkpoint_every is None and unsaved_seconds >= SECONDS_BETWEEN_CHECKPOINTS:
            return True
        return self._is_due(self.config.checkpoint_every or self.recipe.steps)

    def _advance(self, feed: feeds.Feed, count: int) -> None:
        start = time.perf_counter()
        self.state, pieces = feed.run(self.state, self.step, count)
        self._flush()  # While the device works.
        pieces = jax.device_get(pieces)
        self.timings.append((time.perf_counter() - start) / count)
        metrics = {name: np.hstack([piece[name] for piece in pieces]) for name in pieces[0]}
        for index in range(count):
            self.step += 1
            if not np.isfinite(metrics["loss"][index]):
                raise self._diverged("the loss", self.step)
            # Through text, so that a float32 is logged with its own few digits.
            row = {name: float(str(values[index])) for name, values in metrics.items()}
            self.unlogged.append({"step": self.step, **row})

    def _show(self, progress: Progress, count: int, first_step: int) -> None:
        if not cluster.is_leader():
            return
        loss, accuracy = (
            np.mean([row[name] for row in self.unlogged]) for name in ("loss", "accuracy")
        )
        note = f"loss {loss:.3f}  accuracy {accuracy:.1%}  {self.timings[-1]:.3g} s/step"
        progress.advance(count, note, show=self.step == first_step + 1)
        remaining = self.timings[-1] * (self.recipe.steps - self.step)
        second_call = self.step - count == first_step + 1
        if second_call and jax.default_backend() == "cpu" and remaining > LONG_RUN_SECONDS:
            say(f"This will take about {clock(remaining)} on CPU. {gpu_advice(sys.platform)}")

    def _validate(self) -> None:
        if not self._is_due(self.eval_every):
            return
        splits = self.plan.dataset.splits()
        name = "validation" if "validation" in splits else "test"
        variables = jax.device_get(self.state.reported)
        result = self.score(variables, splits[name])
        self.unlogged[-1] |= {f"{name}_top1": result.top1, f"{name}_loss": result.loss}
        if self.best is not None and np.float32(result.top1) >= self.best.top1:
            self.best = Best(np.int32(self.step), np.float32(result.top1), variables)

    def _log_gradients(self) -> None:
        if self._is_due(self.config.log_gradients_every):
            batch = self.batches.place(self.batches.read(self.step))
            self.recorder.log_gradients(gradient_row(self.recipe, self.state, batch))

    def _flush(self) -> None:
        if self.unlogged:
            rows, self.unlogged = self.unlogged, []
            self.recorder.log_metrics(rows)

    def _save(self) -> None:
        arrays = checkpoints.by_name(Snapshot(self.state, self.best))
        # A step's loss is taken before its update, so it cannot vouch for these weights.
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged("a weight", self.step)
        self._flush()
        notes = {"seconds_per_step": self.seconds_per_step}
        self.recorder.save(checkpoints.Checkpoint(self.step, arrays, notes))
        self.saved_step, self.saved_at = self.step, time.monotonic()

    def _diverged(self, what: str, step: int) -> DivergedError:
        self._flush()
        kept = (
            f"The checkpoint of step {self.saved_step:,} is kept."
            if self.saved_step
            else "No checkpoint was saved."
        )
        remedy = "Lower --optimizer.learning-rate"
        if self.recipe.model.head != "last" and not self.recipe.model.head_norm:
            remedy += ", or set --model.head-norm True"
        return DivergedError(
            f"training diverged: {what} is not finite at step {step:,}. {kept} {remedy}.", step
        )


def gpu_advice(platform: str) -> str:
    """Only Linux has CUDA wheels. Elsewhere, pip would go back to a JAX that cannot run."""
    if platform == "linux":
        install = f'pip install "jax[cuda12]=={jax.__version__}"'
        return f"For an NVIDIA GPU, run {install}; the same command then resumes there."
    linux = "Linux or WSL 2" if platform == "win32" else "Linux"
    return f"JAX can use an NVIDIA GPU under {linux}, and the run folder resumes there."


def _fits(split: Split) -> bool:
    """Whether the images leave most of each device's memory to the step."""
    return math.prod(split.images.shape) <= min(devices.free_bytes_per_device() // 8, 2**31 - 1)
