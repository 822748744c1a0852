"""What a run says as it starts and while it trains."""

import sys
from pathlib import Path

import jax
import numpy as np

from fcm_jax._io.console import Progress, clock, say, warn
from fcm_jax._io.tables import Row, cell_text
from fcm_jax.data import Dataset
from fcm_jax.inference import history
from fcm_jax.inference.scoring import Outcomes, is_uneven
from fcm_jax.runtime import cluster, devices
from fcm_jax.training.plan import Plan
from fcm_jax.training.steps import Recipe

CLASSES_SHOWN = 20
LONG_RUN_SECONDS = 600
CALLS_BEFORE_FORECAST = 3


class StepProgress(Progress):
    def __init__(self, steps: int, first_step: int) -> None:
        super().__init__("step", steps, first_step, sys.stdout)
        self._first_timings: list[float] = []

    def show(self, rows: list[Row], seconds_per_step: float) -> None:
        if not cluster.is_leader():
            return
        loss, accuracy = (np.mean([row[name] for row in rows]) for name in ("loss", "accuracy"))
        note = f"loss {loss:.3f}  accuracy {accuracy:.1%}  {seconds_per_step:.3g} s/step"
        self.advance(len(rows), note, show=not self._first_timings)
        if len(self._first_timings) < CALLS_BEFORE_FORECAST:
            self._first_timings.append(seconds_per_step)
            if len(self._first_timings) == CALLS_BEFORE_FORECAST:
                self._forecast()

    def _forecast(self) -> None:
        # The first calls also warm up and open the logs, which can take longer than their steps.
        remaining = min(self._first_timings) * (self.total - self.done)
        if jax.default_backend() == "cpu" and remaining > LONG_RUN_SECONDS:
            say(f"This will take about {clock(remaining)} on CPU. {gpu_advice(sys.platform)}")


def gpu_advice(platform: str) -> str:
    """Only Linux has CUDA wheels. Elsewhere, pip would go back to a JAX that cannot run."""
    if platform == "linux":
        install = f'pip install "jax[cuda12]=={jax.__version__}"'
        return f"For an NVIDIA GPU, run {install}; the same command then resumes there."
    linux = "Linux or WSL 2" if platform == "win32" else "Linux"
    return f"JAX can use an NVIDIA GPU under {linux}, and the run folder resumes there."


def announce(plan: Plan, scored: Plan, recipe: Recipe, workdir: Path) -> None:
    card, splits = plan.card, scored.dataset.splits()
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    size = "x".join(map(str, card.preprocessing.input_shape))
    say(
        f"Model:   {card.label}"
        + ("" if card.own or "head" in card.alterations() else f", head {card.model.head}")
    )
    say(f"Data:    {sizes} images in {len(card.class_names):,} classes, fed as {size}")
    for name, split in plan.dataset.splits().items():
        if count := len(split) - len(splits[name]):
            say(f"         {history.describe_left_out(count, name)}")
    if levels := card.preprocessing.decoding.levels:
        say(f"         Images with more than 8 bits are scaled from {levels[0]} to {levels[1]}.")
    _announce_classes(scored.dataset)
    used = devices.describe_devices(recipe.batch_size)
    say(f"Devices: {used}" + ("" if card.own else f", {recipe.model.dtype}"))
    if used != devices.describe_devices():
        whole = devices.batch_for_all_devices(recipe.batch_size)
        say(
            f"         A batch of {recipe.batch_size} does not divide among all "
            f"{jax.device_count()}. One of {whole} would."
        )
    say(f"Length:  {recipe.steps:,} steps of {recipe.batch_size:,} images")
    say(f"Folder:  {workdir}")


def _announce_classes(dataset: Dataset) -> None:
    names, splits = dataset.class_names, dataset.splits()
    counts = np.stack([np.bincount(s.labels, minlength=len(names)) for s in splits.values()], 1)
    shown = [
        f"{cell_text(name)} ({'/'.join(map(str, row))})"
        for name, row in zip(names[:CLASSES_SHOWN], counts, strict=False)
    ]
    if (rest := counts[CLASSES_SHOWN:, 0]).size:
        shown.append(f"and {len(rest):,} more, with {rest.min()} to {rest.max()} to train on")
    say(f"Classes: {', '.join(shown)} [{'/'.join(splits)}]")
    if empty := [names[number] for number in np.flatnonzero(counts[:, 0] == 0)]:
        warn(f"no training images in {_some_classes(empty)}")


def warn_of_missed_classes(plan: Plan, test: Outcomes) -> None:
    """Among uneven classes, the accuracy can look good without them."""
    missed = [plan.card.class_names[number] for number in test.never_found()]
    if missed and is_uneven(plan.dataset.train.labels):
        remedy = "" if plan.config.balance_classes else ", or add --balance-classes"
        warn(f"no test image was recognised in {_some_classes(missed)}. Add images{remedy}.")


def _some_classes(names: list[str]) -> str:
    return f"{len(names):,} of the classes: {', '.join(map(cell_text, names[:CLASSES_SHOWN]))}"
