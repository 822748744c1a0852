import json
import shutil
from pathlib import Path

import filelock
import numpy as np
import pytest
from helpers import ROOT, assert_identical, contents, tiny_config

import fcm_jax
from fcm_jax import Dataset, train
from fcm_jax.errors import FcmError, InputError
from fcm_jax.runs import checkpoints
from fcm_jax.runs.folder import RunFolder


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "my run é猫")


@pytest.fixture
def unfinished(copy):
    for name in ("summary.json", "weights.safetensors"):
        (copy / name).unlink()
    return copy


def test_a_finished_run_reports_its_result_and_changes_nothing(copy, monkeypatch):
    before = contents(copy)
    monkeypatch.chdir(copy.parent)
    assert train(tiny_config(copy.name)).summary == RunFolder(copy).summary()
    assert contents(copy) == before


def test_other_settings_or_data_are_refused_with_the_differences(copy):
    before = contents(copy)
    with pytest.raises(
        InputError, match=r"(?s)steps: 120 there, 200 now.*seed: 0.*--model.weights"
    ):
        train(tiny_config(copy, steps=200, seed=1))
    digits = fcm_jax.load_dataset("digits")
    digits.train.images[7, 3, 3] ^= 1
    with pytest.raises(InputError, match="train data"):
        train(tiny_config(copy), Dataset(digits.train, digits.test, digits.class_names))
    assert contents(copy) == before


def test_a_folder_in_use_is_refused(unfinished):
    with (
        filelock.FileLock(unfinished / ".fcm-jax.lock"),
        pytest.raises(InputError, match="another process"),
    ):
        train(tiny_config(unfinished))


@pytest.mark.parametrize("name", ["config.json", "metrics.jsonl", "checkpoints/5/weights"])
def test_other_peoples_files_are_never_overwritten(name, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError):
        train(tiny_config(tmp_path))
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0xFF
    path.write_bytes(content)


@pytest.mark.parametrize("damage", [flip_a_byte, Path.unlink, lambda path: path.write_bytes(b"")])
def test_a_damaged_checkpoint_is_named_kept_and_passed_over(run, unfinished, damage, capsys):
    for path in (unfinished / "checkpoints" / "120").glob("ocdbt.process_0/d/*"):
        damage(path)
    (unfinished / "notes.txt").write_text("mine")
    train(tiny_config(unfinished))
    assert f"{unfinished / 'checkpoints' / '120'} is damaged" in capsys.readouterr().err
    assert len(list(unfinished.glob("checkpoints/120.damaged-*"))) == 1
    assert (unfinished / "notes.txt").read_text() == "mine"
    assert_identical(fcm_jax.load(unfinished).variables, fcm_jax.load(run).variables)


def test_what_a_failed_save_leaves_is_ignored_and_then_removed(run, unfinished):
    folder = unfinished / "checkpoints"
    leftover = (folder / "120").rename(folder / "120.orbax-checkpoint-tmp")
    shutil.rmtree(leftover / "ocdbt.process_0" / "d")
    shutil.copytree(leftover, folder / "110.orbax-checkpoint-tmp")
    train(tiny_config(unfinished))
    assert sorted(path.name for path in folder.iterdir()) == ["100", "120"]
    assert_identical(fcm_jax.load(unfinished).variables, fcm_jax.load(run).variables)
    assert_identical(
        *(
            checkpoints.restore_latest(path / "checkpoints", set_damaged_aside=False).arrays
            for path in (unfinished, run)
        )
    )


def test_with_every_checkpoint_damaged_nothing_is_touched(unfinished):
    for path in unfinished.glob("checkpoints/*/_METADATA"):
        path.write_text("{")
    before = contents(unfinished)
    with pytest.raises(FcmError, match="every checkpoint"):
        train(tiny_config(unfinished))
    assert contents(unfinished) == before


def test_the_default_folder_ignores_how_a_run_is_carried_out(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "source")
    first = train(tiny_config(None, **{"model.weights": "source"}))
    assert first.workdir.name.startswith("digits-fcm_resnet6_altered-")
    for change in (
        {"model.weights": "./source/", "checkpoint_every": 3},
        {"model.weights": tmp_path / "source", "model.remat": True, "data.stream": "always"},
    ):
        assert train(tiny_config(None, **change)) == first

    expected = fcm_jax.load(first.workdir).variables
    Path("source").rename("archive")
    for weights in ("source", "archive"):
        (first.workdir / "summary.json").unlink()
        shutil.rmtree(first.workdir / "checkpoints" / "120")
        assert train(tiny_config(None, **{"model.weights": weights})).workdir == first.workdir
        assert_identical(fcm_jax.load(first.workdir).variables, expected)
    with pytest.raises(InputError, match=r"model\.weights: source there"):
        train(tiny_config(first.workdir, **{"model.weights": first.workdir}))


def test_a_newer_format_is_refused_by_name(copy):
    record = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(record | {"format_version": 9}))
    weights = copy / "weights.safetensors"
    weights.write_bytes(
        weights.read_bytes().replace(b'format_version\\": 2', b'format_version\\": 9')
    )
    for action in (
        lambda: train(tiny_config(copy)),
        lambda: fcm_jax.load(copy),
        lambda: fcm_jax.load(weights),
    ):
        with pytest.raises(InputError, match="format version 9"):
            action()


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/format*")), ids=lambda p: p.name)
def test_stored_runs_of_every_format_load_and_resume(stored, tmp_path):
    """These folders are never regenerated: they stand for the runs that users have."""
    expected = json.loads((stored / "expected.json").read_text())
    run = shutil.copytree(stored / "run", tmp_path / "run")
    images = fcm_jax.load_dataset("digits").test.images[:2]
    for source in (run, stored / "exported.safetensors"):
        np.testing.assert_allclose(
            fcm_jax.load(source).predict(images), expected["probabilities"], atol=1e-5
        )
    logged = RunFolder(run).metrics()
    train(RunFolder(run).config().override({"workdir": run}))
    rows = RunFolder(run).metrics()
    assert rows[: len(logged)] == logged
    np.testing.assert_allclose([row["loss"] for row in rows], expected["losses"], rtol=1e-3)
