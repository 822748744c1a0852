"""The parts of the `photos` recipe, on the digits."""

import numpy as np
import pytest
from helpers import assert_close, assert_identical, flags, save_image, tiny_config
from sklearn.linear_model import Ridge

import fcm_jax
from fcm_jax import Dataset
from fcm_jax.cli import main
from fcm_jax.runs.folder import RunFolder
from fcm_jax.training import frozen, linear_fit
from fcm_jax.training.plan import make_plan


def clouds(counts, seed):
    labels = np.repeat(np.arange(len(counts)), counts)
    noise = np.random.default_rng(seed).standard_normal((len(labels), 200))
    return noise + 3.5 * np.eye(200)[labels], labels


def test_the_fit_is_scikit_learns_ridge_up_to_its_calibration(monkeypatch):
    monkeypatch.setattr(linear_fit, "STRENGTHS", (2,))
    (features, labels), weights = clouds([30, 10, 20], 0), np.array([1, 3, 2.0])
    shares = weights[labels] / weights[labels].sum()
    variance = np.cov(features.T, aweights=shares, bias=True).diagonal().mean()
    expected = Ridge(2 * variance).fit(features, np.eye(3)[labels], shares).coef_.T
    kernel = linear_fit.fit_classifier(features, labels, weights)["kernel"]
    assert_close(kernel / kernel.std(), expected / expected.std())


def test_a_class_that_is_twenty_times_rarer_is_still_found():
    (features, labels), (new, truth) = clouds([120, 6], 0), clouds([500, 500], 1)
    dense = linear_fit.fit_classifier(features, labels, 1 / np.bincount(labels))
    right = (new @ dense["kernel"] + dense["bias"]).argmax(1) == truth
    assert min(right[truth == 0].mean(), right[truth == 1].mean()) > 0.8


@pytest.mark.parametrize("counts", [[1, 1], [5, 0, 1]])
def test_the_fit_copes_with_single_images_and_empty_classes(counts):
    features, labels = clouds(counts, 0)
    dense = linear_fit.fit_classifier(features, labels, 1 / np.maximum(counts, 1))
    assert np.isfinite(features @ dense["kernel"] + dense["bias"]).all()
    assert (features @ dense["kernel"]).argmax(1).tolist() == labels.tolist()


@pytest.mark.parametrize(
    ("examples", "changes", "expected"),
    [
        (6, {}, (20, 6)),
        (16, {}, (20, 8)),
        (245, {}, (60, 16)),
        (245, {"epochs": 2}, (30, 16)),
        (50_000, {}, (1560, 128)),
    ],
)
def test_length_and_batch_size_follow_the_data(examples, changes, expected):
    pair = np.ones((examples, 2, 2), np.uint8), np.arange(examples) % 2
    config = tiny_config(None, steps="auto", batch_size="auto", **changes)
    recipe = make_plan(config, Dataset.from_arrays(pair, pair)).recipe()
    assert (recipe.steps, recipe.batch_size) == expected


def test_the_recipe_finds_a_rare_class_and_keeps_the_statistics(tmp_path, capsys):
    rows = []
    for name, split in fcm_jax.load_dataset("digits").splits().items():
        for label, count in ((3, 120), (8, 6 if name == "train" else 30)):
            for row in np.flatnonzero(split.labels == label)[:count]:
                save_image(tmp_path / "data" / name / f"{name}{row}.png", split.images[row, ..., 0])
                rows.append(f"{name}{row};digit {label}\n")
    (tmp_path / "data" / "my.csv").write_text("Foto;Ziffer\n" + "".join(rows))
    digits = fcm_jax.load_dataset("digits")
    pairs = [(s.images.repeat(3, axis=3), s.labels) for s in (digits.train, digits.test)]
    source = fcm_jax.train(tiny_config(tmp_path / "source"), Dataset.from_arrays(*pairs)).workdir
    data = {"data.dir": tmp_path / "data", "data.labels": tmp_path / "data" / "my.csv"}
    settings = {**data, "model.weights": source, "workdir": tmp_path / "run", "data.flip": "none"}
    assert main(["train", "--config", "photos", *flags(settings)]) == 0
    assert "Balanced accuracy" in capsys.readouterr().out
    assert RunFolder(tmp_path / "run").summary()["test_balanced_top1"] > 0.85
    before, after = (fcm_jax.load(path).variables for path in (source, tmp_path / "run"))
    assert_identical(after["batch_stats"], before["batch_stats"])
    assert np.any(
        after["params"]["stem"]["conv"]["kernel"] != before["params"]["stem"]["conv"]["kernel"]
    )

    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert main(["evaluate", str(tmp_path / "run"), "--data.dir", str(moved)]) == 0
    elsewhere = flags({"images": moved, "data.labels": moved / "my.csv"})
    assert main(["evaluate", str(tmp_path / "run"), *elsewhere]) == 0
    first, second = (path.read_text() for path in (tmp_path / "run").glob("evaluation*/images.csv"))
    assert first == second


def test_a_class_that_is_never_found_is_named(tmp_path, capsys):
    images = np.random.default_rng(0).integers(0, 256, (400, 8, 8, 1), np.uint8)
    labels = np.arange(400) % 100 == 0
    dataset = Dataset.from_arrays(
        (images[:300], labels[:300]), (images[300:], labels[300:]), class_names=["ant", "bee"]
    )
    summary = fcm_jax.train(tiny_config(tmp_path, steps=20), dataset).summary
    assert (summary["test_top1"], summary["test_balanced_top1"]) == (0.99, 0.5)
    assert (
        "recognised in 1 of the classes: bee. Add images, or add --balance"
        in capsys.readouterr().err
    )


@pytest.mark.parametrize("flip", ["none", "random", "alternate"])
def test_stored_features_train_the_head_that_the_images_would(run, tmp_path, flip, monkeypatch):
    passes = []
    run_backbone = frozen._run
    monkeypatch.setattr(frozen, "_run", lambda *given: passes.append(1) or run_backbone(*given))
    changes = {"model.weights": run, "model.freeze_backbone": True, "data.flip": flip}
    changes |= {"data.train_examples": 64, "steps": 8}
    for stream in ("auto", "always"):
        fcm_jax.train(tiny_config(tmp_path / stream, **changes, **{"data.stream": stream}))
        assert len(passes) == (1 if flip == "none" else 2)
    stored, direct = (fcm_jax.load(tmp_path / name).variables for name in ("auto", "always"))
    assert_close(stored, direct, 1e-3)
