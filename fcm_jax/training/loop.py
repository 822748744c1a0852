"""The host loop: hand the device some steps, log the last ones, and stop for what is due."""

import time
from typing import NamedTuple

import jax
import numpy as np

from fcm_jax._io.console import say
from fcm_jax._io.tables import Row
from fcm_jax.data import Split
from fcm_jax.inference import scoring
from fcm_jax.models import Network
from fcm_jax.models.types import Variables
from fcm_jax.runs.state import Best, Snapshot
from fcm_jax.runtime import cluster
from fcm_jax.runtime.interrupts import deferred_closed_pipe, deferred_signals, stop_as
from fcm_jax.training.callbacks import EarlyStopping, asks_to_stop, copied, period_of
from fcm_jax.training.journal import Journal, starting_point
from fcm_jax.training.messages import StepProgress
from fcm_jax.training.plan import Plan
from fcm_jax.training.recorder import Recorder
from fcm_jax.training.stepper import Stepper
from fcm_jax.training.steps import Recipe
from fcm_jax.training.timetable import make_timetable, steps_per_call


class Outcome(NamedTuple):
    snapshot: Snapshot
    test: scoring.Outcomes
    compile_seconds: float
    seconds_per_step: float


def run_loop(plan: Plan, recipe: Recipe, recorder: Recorder, catch_signals: bool) -> Outcome:
    """Train from the last checkpoint to the last step, and score the reported model."""
    (state, best), pace = starting_point(plan, recipe, recorder)
    stepper, timetable = Stepper(plan, recipe, state), make_timetable(plan, recipe)
    journal = Journal(recorder, stepper.step, _remedy(plan))
    say(f"Compiled in {stepper.compile_seconds:.1f} s.")

    def judge(variables: Variables, split: Split) -> scoring.Outcomes:
        result = plan.runner().outcomes(variables, split)
        journal.require_finite("the evaluation loss", stepper.step, result.losses)
        return result

    def validate(row: Row, best: Best | None) -> Best | None:
        name = "test" if best is None else "validation"
        variables = jax.device_get(stepper.state.candidate)
        score = judge(variables, plan.dataset.splits()[name]).score()
        top1 = score.balanced_top1 if plan.config.balance_classes else score.top1
        row |= {f"{name}_top1": top1, f"{name}_loss": score.loss}
        improved = best is not None and np.float32(top1) >= best.top1
        return Best(np.int32(stepper.step), np.float32(top1), variables) if improved else best

    callbacks = list(plan.experiment.callbacks)
    if plan.config.patience and timetable.evaluation:
        logged = recorder.logged_metrics() or []
        callbacks.append(EarlyStopping(plan.config.patience, timetable.evaluation, logged))

    def should_stop(row: Row) -> bool:
        due = [each for each in callbacks if timetable.is_due(period_of(each), stepper.step)]
        if not due:
            return False
        variables = copied(stepper.state.variables)
        return bool(
            cluster.largest(bool(cluster.leader_only(asks_to_stop)(due, row, variables)))[0]
        )

    if stepper.step == 0 and timetable.gradients:
        recorder.log_gradients(stepper.gradient_row())
    count = 1
    with (
        deferred_signals(catch_signals) as signals,
        StepProgress(recipe.steps, stepper.step) as bar,
    ):
        while stepper.step < recipe.steps:
            start = time.perf_counter()
            rows = stepper.advance(
                min(count, timetable.steps_until_due(stepper.step)), journal.flush
            )
            pace.timings.append(seconds := (time.perf_counter() - start) / len(rows))
            journal.add(rows)
            with deferred_closed_pipe(signals):
                bar.show(rows, seconds)
            if timetable.is_due(timetable.evaluation, stepper.step):
                best = validate(rows[-1], best)
            if timetable.is_due(timetable.gradients, stepper.step):
                recorder.log_gradients(stepper.gradient_row())
            if should_stop(rows[-1]) and stepper.step < recipe.steps:
                # With no checkpoint here, a run that is killed now gets to this point again.
                journal.flush()
                say(f"Stopped early, at step {stepper.step:,}.")
                break

            seconds, signal, unsaved_seconds = cluster.largest(
                seconds, next(iter(signals), 0), journal.unsaved_seconds
            )
            count = steps_per_call(seconds)
            if signal or timetable.checkpoint_is_due(stepper.step, unsaved_seconds):
                journal.save(
                    Snapshot(stepper.state, best),
                    pace,
                    timetable.is_due(timetable.keep, stepper.step),
                )
            if signal:
                with deferred_closed_pipe(signals):
                    say(f"Stopped and saved at step {stepper.step:,}. The same command resumes.")
                stop_as(int(signal))
    if signal := cluster.largest(next(iter(signals), 0))[0]:
        stop_as(int(signal))

    snapshot = jax.device_get(Snapshot(stepper.state, best))
    test = judge(snapshot.reported()[1], plan.dataset.test)
    return Outcome(snapshot, test, stepper.compile_seconds, pace.typical)


def _remedy(plan: Plan) -> str:
    model = plan.card.model
    if plan.experiment.optimizer:
        return "Lower your optimizer's learning rate"
    bare_sum = isinstance(model, Network) and model.head != "last" and not model.head_norm
    return "Lower --optimizer.learning-rate" + ", or set --model.head-norm True" * bare_sum
