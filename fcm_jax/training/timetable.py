"""When the loop has to stop for something, and how many steps it hands over in between."""

import math
import statistics
from dataclasses import dataclass, field

from fcm_jax.training.callbacks import period_of
from fcm_jax.training.plan import Plan
from fcm_jax.training.steps import MAX_STEPS_PER_CALL, Recipe

SECONDS_PER_CALL = 3
SECONDS_BETWEEN_CHECKPOINTS = 120
VALIDATIONS_PER_RUN = 10


@dataclass(frozen=True)
class Timetable:
    """Periods in steps. Whatever has a period is also due at the last step."""

    steps: int
    epoch: int
    checkpoint: int | None
    evaluation: int | None
    gradients: int | None
    keep: int | None
    callbacks: tuple[int, ...]

    def steps_until_due(self, step: int) -> int:
        periods = (
            self.steps,
            self.epoch,
            self.checkpoint,
            self.evaluation,
            self.gradients,
            self.keep,
        )
        return min(period - step % period for period in (*periods, *self.callbacks) if period)

    def is_due(self, period: int | None, step: int) -> bool:
        return period is not None and (step % period == 0 or step == self.steps)

    def checkpoint_is_due(self, step: int, unsaved_seconds: float) -> bool:
        overdue = self.checkpoint is None and unsaved_seconds >= SECONDS_BETWEEN_CHECKPOINTS
        return (
            overdue
            or self.is_due(self.keep, step)
            or self.is_due(self.checkpoint or self.steps, step)
        )


def make_timetable(plan: Plan, recipe: Recipe) -> Timetable:
    config, evaluation = plan.config, plan.config.eval_every
    if evaluation is None and plan.dataset.validation is not None:
        evaluation = math.ceil(recipe.steps / VALIDATIONS_PER_RUN)
    periods = config.checkpoint_every, evaluation, config.log_gradients_every, config.keep_every
    callbacks = tuple(map(period_of, plan.experiment.callbacks))
    return Timetable(recipe.steps, recipe.steps_per_epoch, *periods, callbacks)


@dataclass
class Pace:
    """The seconds that a step took, in each call."""

    timings: list[float] = field(default_factory=list)

    @property
    def typical(self) -> float:
        """The median, leaving out the first call, which also warms caches."""
        return statistics.median(self.timings[1:] or self.timings)


def steps_per_call(seconds_per_step: float) -> int:
    return max(1, min(int(SECONDS_PER_CALL / seconds_per_step), MAX_STEPS_PER_CALL))
