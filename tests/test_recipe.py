"""What each setting of the recipe does."""

import jax
import numpy as np
import pytest
from helpers import tiny_config
from scipy.special import log_softmax

from fcm_jax import RunFolder, train
from fcm_jax.config import DataConfig
from fcm_jax.runs import checkpoints
from fcm_jax.runtime import devices
from fcm_jax.training import feeds, stepper, steps, timetable
from fcm_jax.training.plan import make_plan


def first_batch(plan):
    split = plan.dataset.train
    return steps.Batch(split.images[:32], split.labels[:32], np.arange(32))


def test_label_smoothing_mixes_in_the_loss_of_a_uniform_target():
    plan = make_plan(tiny_config(None, label_smoothing=0.3, **{"data.crop": "none"}))
    recipe, batch, variables = plan.recipe(), first_batch(plan), plan.initial_variables()
    state = steps.initial_state(recipe, variables, 0)
    _, metrics = jax.jit(steps.train_step, static_argnums=0)(recipe, state, batch, 0.1)
    images = plan.card.preprocessing(batch.images)
    surprise = -log_softmax(recipe.model.apply(variables, images, train=True, mutable=True)[0], 1)
    expected = 0.7 * surprise[np.arange(32), batch.labels].mean() + 0.3 * surprise.mean()
    assert metrics["loss"] == pytest.approx(expected, rel=1e-5)


def test_the_alternating_flip_mirrors_each_image_in_every_other_epoch():
    plan = make_plan(tiny_config(None, **{"data.crop": "none", "data.flip": "alternate"}))
    recipe, batch = plan.recipe(), first_batch(plan)
    first, second, third = (
        steps.augmented(recipe, 0, epoch * recipe.steps_per_epoch + 5, batch) for epoch in range(3)
    )
    np.testing.assert_array_equal(second, first[:, :, ::-1])
    np.testing.assert_array_equal(third, first)
    assert (first == plan.card.preprocessing(batch.images)).all((1, 2, 3)).sum() == 16


@pytest.mark.parametrize(("seconds", "saved"), [(0, [88, 120]), (10**6, [120])])
def test_without_a_period_checkpoints_follow_the_clock(seconds, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(timetable, "SECONDS_BETWEEN_CHECKPOINTS", seconds)
    monkeypatch.setattr(timetable, "SECONDS_PER_CALL", 10**6)  # So each call ends an epoch of 44.
    train(tiny_config(tmp_path, checkpoint_every=None))
    assert checkpoints.saved_steps(tmp_path / "checkpoints") == saved


@pytest.mark.parametrize(("spare", "kind"), [(0, feeds.ResidentFeed), (-8, feeds.StreamingFeed)])
def test_data_streams_once_it_would_take_over_an_eighth_of_the_memory(spare, kind, monkeypatch):
    plan = make_plan(tiny_config(None))
    assert plan.config.data == DataConfig(stream="auto")
    state = steps.initial_state(plan.recipe(), plan.initial_variables(), 0)
    room = 8 * plan.dataset.train.images.nbytes + spare
    monkeypatch.setattr(devices, "free_bytes_per_device", lambda: room)
    monkeypatch.setattr(devices, "check_memory", lambda _: None)
    assert type(stepper.Stepper(plan, plan.recipe(), state)._feed) is kind


@pytest.mark.parametrize(
    ("changes", "rate"),
    [({}, 0.01), ({"model.freeze_backbone": True}, 0.1), ({"optimizer.learning_rate": 0.3}, 0.3)],
)
def test_fine_tuning_runs_at_a_tenth_of_the_default_rate(changes, rate, run, tmp_path):
    train(tiny_config(tmp_path, steps=2, **{"model.weights": run}, **changes))
    assert RunFolder(tmp_path).metrics()[0]["learning_rate"] == pytest.approx(rate)
