"""No score counts an image that was trained on."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, save_image, tiny_config
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

import fcm_jax
from fcm_jax import Dataset, load_dataset, train
from fcm_jax.cli import main
from fcm_jax.config import DataConfig
from fcm_jax.data import Split
from fcm_jax.data.sources import resplit
from fcm_jax.errors import InputError
from fcm_jax.inference.evaluation import evaluate
from fcm_jax.inference.stored_data import evaluate_run
from fcm_jax.runs.folder import RunFolder

OLD = ROOT / "tests" / "stored" / "folder_format1"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def noise(count, seed=0, high=256, dtype=np.uint8):
    return np.random.RandomState(seed).randint(0, high, (count, 8, 8)).astype(dtype)


def fill(images, prefix="", root="photos", classes="ab"):
    for number, image in enumerate(images):
        save_image(Path(root, classes[number % 2], f"{prefix}{number:02}.png"), image)


def on_photos(workdir, **changes):
    return tiny_config(
        workdir, **{"data.name": "folder", "data.dir": "photos", "steps": 2} | changes
    )


def sides(dataset):
    found = {}
    for name, split in dataset.splits().items():
        for image in split.images[:]:
            assert found.setdefault(image[..., 0].tobytes(), name) == name
    return found


def split_arrays(images, labels):
    dataset = Dataset.from_arrays((images, labels))
    return resplit(dataset, DataConfig(validation_fraction=0.25))


@given(st.integers(0, 1000))
def test_an_images_side_depends_on_nothing_but_itself(seed):
    images, random = noise(600), np.random.default_rng(seed)
    whole = sides(split_arrays(images, np.arange(600) % 2))
    shares = [list(whole.values()).count(name) / 600 for name in ("test", "validation")]
    assert shares == pytest.approx([0.2, 0.2], abs=0.05)
    # Shuffled, thinned and repeated, with copies in both classes.
    rows = random.integers(0, 600, 500)
    assert sides(split_arrays(images[rows], random.integers(0, 2, 500))).items() <= whole.items()


def test_small_classes_give_one_test_image_and_keep_one_to_train_on():
    labels = np.r_[np.arange(400) // 2, np.arange(200, 300)]
    dataset = Dataset.from_arrays((noise(500), labels))
    assert dataset.test.labels.tolist() == list(range(200))
    assert dataset.train.labels.tolist() == list(range(300))


def test_a_file_keeps_its_side_in_any_format_and_at_any_size():
    images = noise(60)
    fill(images)
    before = sides(load_dataset(DataConfig("folder", "photos")))
    assert before == sides(Dataset.from_arrays((images, np.arange(60) % 2)))
    exif = Image.Exif()
    exif[0x0112] = 6
    for number, image in enumerate(images):
        save_image(Path(f"photos/b/colour{number}.bmp"), np.dstack([image] * 3))
        save_image(Path(f"photos/a/turned{number}.png"), np.rot90(image), exif=exif)
        save_image(Path(f"photos/a/deep{number}.tif"), image.astype(np.uint16) * 257)
    large, small = (load_dataset(DataConfig("folder", "photos", size)) for size in (8, 4))
    assert sides(large) == before
    np.testing.assert_array_equal(small.test.fingerprints, large.test.fingerprints)


def test_a_model_remembers_its_images_and_those_of_its_source(capsys):
    fill(noise(100))
    first = train(on_photos("first")).summary
    assert "Classes: a (" in capsys.readouterr().out
    assert (first["test_left_out"], first["test_trusted"]) == (0, True)
    assert main(["evaluate", "first", "--images", "photos"]) == 0
    tested = first["test_examples"]
    assert f"on {tested} images\nLeft out {100 - tested} images that" in capsys.readouterr().out

    # Another seed and size, from an exported file: only images that both runs held out count.
    assert main(["export", "first", "--out", "model"]) == 0
    changes = {"model.weights": "model", "data.split_seed": 1, "data.image_size": 4}
    second = train(on_photos("second", **changes)).summary
    old, new = (sides(load_dataset(DataConfig("folder", "photos", split_seed=s))) for s in (0, 1))
    held = [old[image] for image, side in new.items() if side == "test"]
    assert second["test_examples"] == held.count("test") > 0
    assert second["test_left_out"] == held.count("train") > 0
    Path("second/weights.safetensors").unlink()
    for images in (None, DataConfig("folder", "photos")):
        assert evaluate_run(Path("second"), images).score.examples == held.count("test")


def test_copies_in_a_users_own_test_split_are_left_out():
    images, labels = noise(50), np.arange(50) % 2

    def with_test(rows):
        return Dataset.from_arrays((images[:40], labels[:40]), (images[rows], labels[rows]))

    summary = train(tiny_config("run", steps=2), with_test(slice(37, 50))).summary
    assert (summary["test_examples"], summary["test_left_out"]) == (10, 3)
    assert evaluate(fcm_jax.load("run"), Split(images[..., None], labels)).left_out == 40
    with pytest.raises(InputError, match="all 9 test images were trained on"):
        train(tiny_config("other", steps=2), with_test(slice(9)))


def test_a_benchmarks_own_repeats_stay_in_its_test_set(monkeypatch):
    images, labels = noise(50), np.arange(50) % 2
    official = Dataset.from_arrays((images[:40], labels[:40]), (images[37:], labels[37:]))
    monkeypatch.setattr("fcm_jax.data.built_in.load_mnist", lambda *_: official)
    assert (
        train(tiny_config("run", steps=2, **{"data.name": "mnist"})).summary["test_examples"] == 13
    )
    assert evaluate_run(Path("run")).left_out == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such names")
def test_a_name_that_is_not_utf8_works_until_it_is_changed(capsys):
    name = os.fsdecode(b"caf\xe9")
    fill(noise(100), classes=(name, "tea"))
    train(on_photos("run"))
    assert main(["evaluate", "run"]) == main(["predict", "run", "photos"]) == 0
    assert fcm_jax.load("run").class_names == [name, "tea"]
    Path("photos", name).rename("photos/coffee")
    with pytest.raises(InputError, match=r"class 0: .* there, 'coffee' now"):
        train(on_photos("run"))
    with pytest.raises(InputError, match=r"classes .* differ, in .*coffee"):
        evaluate_run(Path("run"))


@pytest.fixture
def old_run():
    """A run that 0.1.0 made in its default folder, on 12-bit images, with its config."""
    fill(noise(100, high=4096, dtype=np.uint16))
    shutil.copytree(OLD, "runs", copy_function=shutil.copy)
    [run] = Path("runs").iterdir()
    return run, RunFolder(run).config()


def test_an_old_run_keeps_its_folder_split_and_scale(old_run):
    run, config = old_run
    expected = json.loads((run / "summary.json").read_text())["test_loss"]
    assert evaluate_run(run).score.loss == pytest.approx(expected, rel=1e-4)
    for name in ("summary.json", "weights.safetensors"):
        (run / name).unlink()
    result = train(config.override({"data.dir": "./photos/", "checkpoint_every": 7}))
    assert result.workdir == run
    assert result.summary["test_loss"] == pytest.approx(expected, rel=1e-4)
    evaluation = evaluate_run(run, DataConfig("folder", "photos"))
    assert (evaluation.left_out, evaluation.trusted) == (80, True)
    assert evaluation.score.loss == pytest.approx(expected, rel=1e-4)


def test_fine_tuning_works_out_what_an_old_run_learned_or_says_that_it_cannot(old_run, capsys):
    run, config = old_run
    time.sleep(0.05)  # Past the resolution of file times.
    fill(noise(10, 1, 4096, np.uint16), prefix="-new")
    tuning = config.override({"model.weights": run})
    summary = train(tuning.override({"workdir": "tuned"})).summary
    assert summary["test_trusted"]
    assert summary["test_left_out"] > summary["test_examples"]
    assert evaluate_run(run, DataConfig("folder", "photos")).left_out == 80

    Path("photos/a/00.png").unlink()
    assert not train(tuning.override({"workdir": "unsure"})).summary["test_trusted"]
    assert "cannot be trusted" in capsys.readouterr().err
    assert not evaluate_run(Path("unsure")).trusted


def test_an_old_run_on_arrays_keeps_its_split():
    run = shutil.copytree(ROOT / "tests/stored/format1/run", "run")
    images = np.round(load_digits().images * (255 / 16)).astype(np.uint8)
    dataset = Dataset.from_arrays((images, load_digits().target))
    config = RunFolder(Path(run)).config()
    assert train(config, dataset).summary["test_examples"] == 359 != len(dataset.test)
