import json
import math
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_close, assert_identical, tiny_config
from sklearn.metrics import log_loss, top_k_accuracy_score
from tensorboardX.proto.event_pb2 import Event

import fcm_jax
from fcm_jax import Config, Dataset, train
from fcm_jax.config import OptimizerConfig
from fcm_jax.data import Split
from fcm_jax.errors import DivergedError, FcmError
from fcm_jax.runs import checkpoints
from fcm_jax.runs.folder import RunFolder
from fcm_jax.runtime import devices
from fcm_jax.training import feeds, steps
from fcm_jax.training.optimizer import make_schedule, named_rule
from fcm_jax.training.plan import make_plan


def logged_events(run):
    [path] = (run / "tensorboard").iterdir()
    content = path.read_bytes()
    while content:
        length = int.from_bytes(content[:8], "little")
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def test_a_run_learns_and_scores_every_test_image_once(run):
    summary, digits = RunFolder(run).summary(), fcm_jax.load_dataset("digits")
    classifier, labels = fcm_jax.load(run), digits.test.labels
    probabilities = classifier.predict(digits.test.images)
    assert summary["test_top1"] > 0.85
    assert summary["test_examples"] == len(labels) == 359
    for k in (1, 5):
        assert summary[f"test_top{k}"] == top_k_accuracy_score(labels, probabilities, k=k)
    assert summary["test_loss"] == pytest.approx(log_loss(labels, probabilities), rel=1e-4)
    assert classifier.preprocessing.mean == pytest.approx([digits.train.images.mean() / 255])
    assert classifier.preprocessing.std == pytest.approx([digits.train.images.std() / 255])
    assert RunFolder(run).record()["environment"]["versions"]["jax"] == jax.__version__


def test_resuming_gives_the_same_weights_and_logs(run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "moved 走")
    shutil.rmtree(copy / "checkpoints" / "120")
    for name in ("summary.json", "weights.safetensors"):
        (copy / name).unlink()
    with (copy / "metrics.jsonl").open("a") as log:
        log.write('{"step": 121, "lo')
    train(tiny_config(copy, checkpoint_every=7))
    assert "Resuming from step 100" in capsys.readouterr().out
    assert_identical(fcm_jax.load(copy).variables, fcm_jax.load(run).variables)
    rows = RunFolder(copy).metrics()
    assert rows == RunFolder(run).metrics()
    events = list(logged_events(copy))
    assert [row["step"] for row in rows] == [event.step for event in events] == list(range(1, 121))
    assert {v.tag: v.simple_value for v in events[5].summary.value}["loss"] == pytest.approx(
        rows[5]["loss"]
    )


def test_logging_gradients_leaves_the_weights_unchanged(run, tmp_path):
    train(tiny_config(tmp_path, log_gradients_every=50))
    assert_identical(fcm_jax.load(tmp_path).variables, fcm_jax.load(run).variables)
    log = RunFolder(tmp_path).gradients()
    assert [row["step"] for row in log] == [0, 50, 100, 120]
    assert list(log[0]["weight_grad_rms"])[:2] == ["stem", "stage1_unit1.layer1"]
    kernel = fcm_jax.load(run).variables["params"]["stem"]["conv"]["kernel"]
    assert log[-1]["weight_rms"]["stem"] == pytest.approx(np.sqrt(np.mean(kernel**2)))


def test_streaming_feeds_the_same_batches_and_resumes_exactly(run, tmp_path):
    config = tiny_config(tmp_path, **{"data.stream": "always"})
    train(config)
    streamed, resident = ([row["loss"] for row in RunFolder(p).metrics()] for p in (tmp_path, run))
    np.testing.assert_allclose(streamed[:50], resident[:50], rtol=1e-2)
    unbroken = fcm_jax.load(tmp_path).variables
    shutil.rmtree(tmp_path / "checkpoints" / "120")
    (tmp_path / "summary.json").unlink()
    train(config)
    assert_identical(fcm_jax.load(tmp_path).variables, unbroken)


def test_each_epoch_is_a_new_shuffle_without_repeats():
    plan = make_plan(tiny_config(None))
    batches = feeds.HostBatches(plan.recipe(), plan.dataset.train, 0, devices.batch_sharding())
    first, second = (np.hstack([batches.read(44 * e + i).rows for i in range(44)]) for e in (0, 1))
    assert len(set(first)) == len(set(second)) == 44 * 32
    assert (first == second).mean() < 0.01


def test_the_best_model_is_picked_on_validation_never_on_test(tmp_path):
    digits = fcm_jax.load_dataset("digits")
    # Wrong labels make the validation score fall as the test score rises.
    wrong = Split(digits.test.images, (digits.test.labels + 1) % 10)
    dataset = Dataset(digits.train, digits.test, digits.class_names, wrong)
    summary = train(tiny_config(tmp_path), dataset).summary
    scores = {
        row["step"]: row["validation_top1"]
        for row in RunFolder(tmp_path).metrics()
        if "validation_top1" in row
    }
    assert len(scores) == 10
    assert summary["reported_step"] < 120
    assert scores[summary["reported_step"]] == max(scores.values())
    guesses = fcm_jax.load(tmp_path).predict(wrong.images).argmax(1)
    assert (guesses == wrong.labels).mean() == max(scores.values())
    finished = fcm_jax.load(tmp_path).variables
    (tmp_path / "weights.safetensors").unlink()
    assert_identical(fcm_jax.load(tmp_path).variables, finished)


def test_divergence_stops_the_run_and_keeps_a_finite_checkpoint(tmp_path):
    changes = {"model.head_norm": False, "optimizer.learning_rate": 100.0, "checkpoint_every": 1}
    with pytest.raises(DivergedError, match=r"not finite at step.*is kept.*learning-rate") as error:
        train(tiny_config(tmp_path, **changes))
    latest = checkpoints.restore_latest(tmp_path / "checkpoints", set_damaged_aside=False)
    assert latest.step == error.value.step - 1
    assert all(np.isfinite(array).all() for array in latest.arrays.values())
    assert all(math.isfinite(row["loss"]) for row in RunFolder(tmp_path).metrics())
    assert not (tmp_path / "summary.json").exists()


def test_a_step_that_cannot_fit_is_refused_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "free_bytes_per_device", lambda: 1000)
    monkeypatch.setattr("fcm_jax.training.plan.BYTES_PER_PARAMETER", 0)
    with pytest.raises(FcmError, match=r"out of memory: a step.*--model\.remat"):
        train(tiny_config(tmp_path, **{"data.stream": "never"}))
    with (
        pytest.raises(FcmError, match=r"out of memory.*--batch-size"),
        devices.explaining_out_of_memory(),
    ):
        jnp.zeros((2**24, 2**24)).block_until_ready()


def test_a_model_that_cannot_fit_is_refused_from_its_shapes():
    with pytest.raises(FcmError, match=r"out of memory.* parameters.*--model\.widths"):
        make_plan(tiny_config(None, **{"model.widths": (500_000, 500_000)}))


@pytest.mark.parametrize(
    ("name", "changes", "label"),
    [
        ("fcm_resnet56", {"units": (9, 9, 9)}, "fcm_resnet56"),
        ("fcm_resnet56", {"units": (1, 1, 1)}, "fcm_resnet8 (altered: units 1 1 1)"),
        ("resnet50", {"units": (2, 2, 2, 2)}, "resnet26 (altered: units 2 2 2 2)"),
        ("resnet20", {"shortcut": "none"}, "resnet20 (altered: shortcut none)"),
    ],
)
def test_an_altered_model_is_named_for_what_it_is(name, changes, label):
    assert make_plan(Config().override({"model": {"name": name, **changes}})).card.label == label


def test_the_average_starts_as_the_mean_of_the_steps():
    plan = make_plan(
        tiny_config(None, **{"optimizer.average_fraction": 0.5, "optimizer.name": "muon"})
    )
    recipe, split = plan.recipe(), plan.dataset.train
    state, history = steps.initial_state(recipe, plan.initial_variables(), 0), []
    step = jax.jit(steps.train_step, static_argnums=0)
    for _ in range(3):
        state, _ = step(
            recipe, state, steps.Batch(split.images[:32], split.labels[:32], np.arange(32)), 0.02
        )
        history.append(state.variables)
    assert_close(state.candidate, jax.tree.map(lambda *x: np.mean(x, 0), *history), 1e-6)


def test_schedules_follow_the_number_of_steps():
    he = make_schedule(OptimizerConfig(schedule="step", warmup_fraction=0), 64_000, 0.1)
    rates = [he(step) for step in (0, 31_999, 32_000, 47_999, 48_000)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
    for total in (100, 10_000):
        adam = make_schedule(OptimizerConfig("adam", warmup_fraction=0.02), total, 1e-3)
        rates = [adam(round(share * total)) for share in (0.02, 0.51, 1)]
        assert rates == pytest.approx([1e-3, 5e-4, 0], abs=1e-9)
        assert 0 < adam(0) < adam(1) < 1e-3


@pytest.mark.parametrize("name", ["momentum", "adam", "adamw", "muon"])
def test_weight_decay_spares_biases_and_batchnorm(name):
    params = {"kernel": jnp.ones((3, 3, 2, 2)), "bias": jnp.ones(2)}
    rule = named_rule(OptimizerConfig(name, weight_decay=0.1), lambda _: 0.1)
    updates, _ = jax.jit(rule.update)(optax.tree.zeros_like(params), rule.init(params), params)
    assert (updates["kernel"] < 0).all()
    assert (updates["bias"] == 0).all()


@pytest.mark.parametrize(
    ("platform", "capability", "dtype"),
    [
        ("cpu", "", "float32"),
        ("gpu", "6.1", "float32"),
        ("gpu", "9.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
    ],
)
def test_bfloat16_only_where_the_hardware_has_it(platform, capability, dtype):
    device = type("Device", (), {"platform": platform, "compute_capability": capability})
    assert devices.compute_dtype("auto", device) == dtype


@pytest.mark.slow
def test_fcm_resnet20_learns_real_cifar10(real_data, tmp_path):
    changes = {"model.name": "fcm_resnet20", "steps": 100, "workdir": tmp_path}
    changes |= {"data.dir": real_data, "data.image_size": 8}
    train(fcm_jax.load_config("cifar10_fcm56").override(changes))
    assert json.loads((tmp_path / "summary.json").read_text())["test_top1"] > 0.3
