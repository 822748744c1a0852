"""Runs with a model, optimizer, loss, transform or callbacks of the user's own."""

import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from foreign import Classifier, Convs
from helpers import ROOT, assert_close, assert_identical, tiny_config

import fcm_jax
from fcm_jax import Config, Experiment, RunFolder, analysis, train
from fcm_jax.cli import main
from fcm_jax.data.mixing import Mixing
from fcm_jax.errors import InputError
from fcm_jax.models import with_fcm_head
from fcm_jax.runs import checkpoints
from fcm_jax.training import feeds, steps
from fcm_jax.training.plan import make_plan


def noisy(key, images, targets):
    return images + 0.1 * jax.random.normal(key, images.shape), targets


def parts(**changes):
    loss = lambda logits, targets: optax.squared_error(logits, targets).sum(1)  # noqa: E731
    usual = {
        "model": Classifier(),
        "optimizer": optax.adamw(1e-2),
        "loss": loss,
        "transform": noisy,
    }
    return usual | changes


def config(workdir):
    return Config(workdir, steps=120, batch_size=32, checkpoint_every=20)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    return train(config(tmp_path_factory.mktemp("own") / "run"), **parts()).workdir


def test_a_run_with_own_code_resumes_exactly(own, tmp_path):
    copy = shutil.copytree(own, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "120")
    for name in ("summary.json", "weights.safetensors"):
        (copy / name).unlink()
    assert train(config(copy), **parts()).summary["test_top1"] > 0.7
    assert_identical(*(fcm_jax.load(path, model=Classifier()).variables for path in (copy, own)))
    assert RunFolder(copy).metrics() == RunFolder(own).metrics()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": Classifier(17)}, "your model's variables"),
        ({"model": Classifier(dropout=0.5)}, "your model:"),
        ({"model": None}, "a module of your own"),
        ({"optimizer": optax.adamw(2e-2)}, "your optimizer"),
        ({"loss": None}, "your loss"),
        ({"transform": lambda _, images, targets: (images, targets)}, "your transform"),
    ],
)
def test_other_code_is_another_run(own, change, message):
    with pytest.raises(InputError, match=message):
        train(config(own), **parts(**change))


def test_default_folders_tell_code_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rules = optax.sgd(0.1), optax.sgd(0.2), optax.sgd(0.1), None
    folders = [train(tiny_config(None, steps=1), optimizer=rule).workdir for rule in rules]
    assert folders[0] == folders[2]
    assert len(set(folders)) == 3


def test_it_loads_evaluates_and_exports_only_with_its_module(own, tmp_path):
    with pytest.raises(InputError, match=r"Classifier.*model=\.\.\."):
        fcm_jax.load(own)
    with pytest.raises(InputError, match=r"Conv_0/bias is \(16,\) there, and \(3,\)"):
        fcm_jax.load(own, model=Classifier(3))
    classifier, test = fcm_jax.load(own, model=Classifier()), fcm_jax.load_dataset("digits").test
    assert fcm_jax.evaluate(classifier, test).score.top1 == RunFolder(own).summary()["test_top1"]
    for kind in ("safetensors", "stablehlo"):
        fcm_jax.export(classifier, kind, tmp_path / kind)
    program = jax.export.deserialize(bytearray((tmp_path / "stablehlo").read_bytes()))
    again = fcm_jax.load(tmp_path / "safetensors", model=Classifier())
    assert_close(program.call(test.images), again.predict(test.images))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"model": Classifier(classes=7)},
            r"logits, of shape \(32, 10\), but it gave shape \(32, 7\)",
        ),
        ({"model": Classifier}, "model must be a linen module"),
        ({"optimizer": optax.adam}, "optimizer must be an optax"),
        ({"loss": lambda logits, _: logits.mean()}, "one value for each image"),
        ({"transform": lambda _, images, targets: images}, "images and targets"),
        ({"callbacks": print}, "list of functions"),
    ],
)
def test_code_that_cannot_work_is_named_before_anything_is_written(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(config(tmp_path / "run"), **parts(**change))
    assert not (tmp_path / "run").exists()


def test_callbacks_see_each_step_and_can_stop(run, tmp_path):
    events, rare = [], []

    def sometimes(event):
        rare.append(event.step)

    sometimes.every = 25
    callbacks = [lambda event: event.step == 101, events.append, sometimes]
    summary = train(tiny_config(tmp_path), callbacks=callbacks).summary
    assert (summary["steps"], rare) == (101, [25, 50, 75, 100])
    assert [{"step": e.step, **e.metrics} for e in events] == RunFolder(run).metrics()[:101]
    assert RunFolder(tmp_path).metrics() == RunFolder(run).metrics()[:101]
    assert_identical(events[99].variables, fcm_jax.load(run, step=100).variables)
    assert_identical(events[100].variables, fcm_jax.load(tmp_path).variables)


def test_kept_checkpoints_outlast_the_rotation(run, tmp_path):
    train(tiny_config(tmp_path, keep_every=25))
    assert checkpoints.saved_steps(tmp_path / "checkpoints") == [25, 50, 75, 100, 120]
    assert_identical(*(fcm_jax.load(path, step=100).variables for path in (tmp_path, run)))
    with pytest.raises(InputError, match="no step 30, only 25, 50"):
        fcm_jax.load(tmp_path, step=30)


def test_early_stopping_counts_across_a_resume(tmp_path):
    changes = {"steps": 5000, "eval_every": 20, "patience": 3, "data.validation_fraction": 0.1}
    summary = train(tiny_config(tmp_path, **changes)).summary
    scores = [r["validation_top1"] for r in RunFolder(tmp_path).metrics() if "validation_top1" in r]
    assert np.argmax(scores) == len(scores) - 4
    assert summary["steps"] == 20 * len(scores) < 5000
    (tmp_path / "summary.json").unlink()
    assert train(tiny_config(tmp_path, **changes)).summary["steps"] == summary["steps"]


def test_epochs_set_the_steps_unless_steps_come_later(tmp_path):
    in_epochs = tiny_config(tmp_path).override({"epochs": 1.5})
    assert make_plan(in_epochs).recipe().steps == 66
    assert make_plan(in_epochs.override({"steps": 7})).recipe().steps == 7


def test_accumulating_and_clipping_match_plain_arithmetic():
    settings = {"schedule": "constant", "warmup_fraction": 0, "momentum": 0, "weight_decay": 0}
    changes = {"optimizer": settings | {"accumulate": 2, "clip_norm": 0.5}}
    plan = make_plan(tiny_config(None, **changes))
    recipe, split = plan.recipe(), plan.dataset.train
    state, gradients = steps.initial_state(recipe, plan.initial_variables(), 0), []
    start = state.variables["params"]
    for rows in np.arange(64).reshape(2, 32):
        assert_identical(state.variables["params"], start)
        batch = steps.Batch(split.images[rows], split.labels[rows], rows)
        gradients.append(jax.jit(steps.loss_gradient, static_argnums=0)(recipe, state, batch)[0])
        state, _ = jax.jit(steps.train_step, static_argnums=0)(recipe, state, batch, 3.0)
    total = optax.tree.add(*gradients)
    assert optax.tree.norm(total) / 2 > 0.5
    expected = optax.tree.scale(-3 * 0.5 / optax.tree.norm(total), total)
    assert_close(optax.tree.sub(state.variables["params"], start), expected, 1e-3, noise=1e-5)


@pytest.mark.parametrize(
    ("mixing", "values"), [(Mixing(mixup=1), 1), (Mixing(cutmix=1), 2), (Mixing(1, 1), 2)]
)
def test_mixed_targets_are_the_shares_of_the_pixels(mixing, values):
    targets = jnp.eye(4)
    images = jnp.broadcast_to(targets[:, None, None], (4, 9, 7, 4))
    mixed, shares = jax.vmap(mixing, (0, None, None))(
        jax.random.split(jax.random.key(0), 50), images, targets
    )
    np.testing.assert_allclose(mixed.mean((2, 3)), shares, atol=1e-6)
    assert max(len(np.unique(batch[0, ..., 0])) for batch in mixed) == values
    assert 0.3 < shares[:, 0, 0].mean() < 0.8


def test_a_sweep_over_rates_compiles_once(tmp_path, monkeypatch):
    traces, step = [], steps.updated
    monkeypatch.setattr(steps, "updated", lambda *args: traces.append(1) or step(*args))
    jax.clear_caches()
    for rate in (0.01, 0.03):
        train(
            tiny_config(
                tmp_path / str(rate),
                steps=2,
                **{"optimizer.learning_rate": rate, "data.mixup": 0.2},
            )
        )
        assert RunFolder(tmp_path / str(rate)).metrics()[0]["learning_rate"] == rate
    assert len(traces) == 1


def test_the_gradient_log_is_the_labs_table(tmp_path):
    experiment = Experiment(
        tiny_config(tmp_path, steps=1, log_gradients_every=1, **{"data.crop": "none"})
    )
    train(experiment)
    plan, logged = make_plan(experiment), RunFolder(tmp_path).gradients()[0]
    batch = feeds.HostBatches(plan.recipe(), plan.dataset.train, 0, None).read(0)
    images = plan.card.preprocessing(batch.images)
    table = analysis.layer_gradients(
        plan.card.model, plan.initial_variables(), images, batch.labels
    )
    for column in ("direct_grad_rms", "indirect_grad_rms", "direct_weight_grad_rms"):
        assert logged[column] == pytest.approx(
            {row["layer"]: row[column] for row in table}, rel=1e-3
        )


FILE = f"""
import sys
sys.path.insert(0, {str(ROOT / "tests")!r})
from foreign import Convs
from fcm_jax.config import Config, Experiment, Study
from fcm_jax.models import with_fcm_head

settings = Config(steps=20, batch_size=32, log_gradients_every=10)
models = {{head: with_fcm_head(Convs([4]), 10, head=head) for head in ("last", "fcm")}}
arms = {{head: Experiment(settings, model) for head, model in models.items()}}
"""


def test_config_files_and_studies_take_own_code(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.py").write_text(FILE + "config = arms['fcm']")
    (tmp_path / "both.py").write_text(FILE + "config = Study(arms, {'fcm': 'last'}, (0, 1))")
    assert main(["study", "--config", "both.py", "--workdir", "study"]) == 0
    assert main(["train", "--config", "one.py", "--workdir", "one", "--seed", "1"]) == 0
    model = with_fcm_head(Convs([4]), 10)
    assert_identical(
        *(fcm_jax.load(run, model=model).variables for run in ("one", "study/fcm/seed1"))
    )
    assert main(["evaluate", "one"]) == 2
    assert "--config" in capsys.readouterr().err
    assert main(["evaluate", "one", "--config", "one.py"]) == 0
    assert main(["gradflow", "study", "--config", "one.py", "--seeds", "1", "--out", "flow"]) == 0
    assert "indirect_weight_grad_rms" in (tmp_path / "flow" / "history.csv").read_text()


def test_another_process_recognises_the_same_code(tmp_path):
    (tmp_path / "one.py").write_text(
        FILE + "import optax\nmodel = with_fcm_head(Convs([4], remat=True), 10)\n"
        "config = Experiment(Config(steps=2), model, optax.lion(0.01), lambda x, y: (x * y).sum(1))"
    )
    command = [sys.executable, ROOT / "main.py", "--config", "one.py"]
    outputs = [subprocess.check_output(command, cwd=tmp_path, text=True) for _ in range(2)]
    assert ["already finished" in output for output in outputs] == [False, True]
