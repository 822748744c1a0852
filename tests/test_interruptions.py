"""Odd paths, torn logs, hang-ups and closed pipes, within this process."""

import json
import os
import shutil
import signal
import sys

import numpy as np
import pytest
from helpers import assert_identical, tiny_config

import fcm_jax
from fcm_jax import train
from fcm_jax._io import console
from fcm_jax.runs import checkpoints, logs
from fcm_jax.runs.folder import RunFolder
from fcm_jax.training.messages import StepProgress, gpu_advice
from fcm_jax.training.stepper import Stepper

ARRAYS = {"a/b": np.arange(2000.0), "c": np.array(3)}


@pytest.mark.parametrize(
    "name",
    ["set [2024]", "a\\b", "link/../up", "a*?{b}", "50%20#1", "logs:/x", "a\nb", "caf\udce9", "猫"],
    ids=ascii,
)
def test_checkpoints_under_any_path(name, tmp_path):
    (tmp_path / "real" / "deep").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real/deep")
    folder = tmp_path / name / "checkpoints"
    for step in (1, 2, 3):
        checkpoints.save(folder, checkpoints.Checkpoint(step, ARRAYS, {"note": step}))
    restored = checkpoints.restore_latest(folder, set_damaged_aside=False)
    assert (restored.step, restored.notes["note"]) == (3, 3)
    assert_identical(restored.arrays, ARRAYS)
    assert sorted(path.name for path in folder.iterdir()) == ["2", "3"]
    assert all(folder.resolve() in path.parents for path in tmp_path.rglob("*.ocdbt"))


def test_a_checkpoint_that_the_first_release_left_unmerged_restores(tmp_path):
    checkpoints.save(tmp_path, checkpoints.Checkpoint(1, ARRAYS, {}))
    (tmp_path / "1" / "manifest.ocdbt").unlink()
    shutil.rmtree(tmp_path / "1" / "d")
    assert_identical(checkpoints.restore_latest(tmp_path, set_damaged_aside=False).arrays, ARRAYS)


@pytest.mark.parametrize("torn", [b'{"step": 2, "lo\n', b'{"step": 2, "lo', b"\0\0\xff\n", b"25\n"])
@pytest.mark.parametrize("name", [logs.METRICS, logs.GRADIENTS])
def test_a_torn_line_costs_only_itself(name, torn, tmp_path):
    rows = [{"step": step, "loss": 0.1} for step in (1, 3, 4)]
    first, *rest = (json.dumps(row).encode() + b"\n" for row in rows)
    (tmp_path / name).write_bytes(b"".join([first, torn, *rest, b'{"st']))
    assert logs.read_rows(tmp_path / name) == rows
    logs.Logs(tmp_path, resumed_step=3)
    assert (tmp_path / name).read_bytes() == first + rest[0]


def after_step_20(monkeypatch, action):
    advance = Stepper.advance

    def advance_and_act(stepper, *arguments):
        rows = advance(stepper, *arguments)
        if stepper.step == 20:
            action()
        return rows

    monkeypatch.setattr(Stepper, "advance", advance_and_act)


@pytest.fixture
def on_hangup():
    previous = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, previous)


def test_a_hangup_saves_and_stops_except_under_nohup(run, tmp_path, monkeypatch, on_hangup):
    on_hangup(lambda *_: pytest.fail("the signal was not deferred"))
    after_step_20(monkeypatch, lambda: signal.raise_signal(signal.SIGHUP))
    # An evaluation at step 20 makes the loop pause there, without a checkpoint being due.
    settings = {"checkpoint_every": 1000, "eval_every": 20}
    with pytest.raises(SystemExit, match="129"):
        train(tiny_config(tmp_path / "a", **settings), catch_signals=True)
    assert checkpoints.saved_steps(tmp_path / "a" / "checkpoints") == [20]

    on_hangup(signal.SIG_IGN)
    train(tiny_config(tmp_path / "b", **settings), catch_signals=True)
    assert_identical(fcm_jax.load(tmp_path / "b").variables, fcm_jax.load(run).variables)


def test_a_closed_pipe_saves_and_stops(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(console, "SECONDS_BETWEEN_LINES", 0)
        after_step_20(patch, lambda: os.close(reader))
        with pytest.raises(BrokenPipeError):
            train(tiny_config(tmp_path, checkpoint_every=1000, eval_every=20))
    assert checkpoints.saved_steps(tmp_path / "checkpoints") == [20]
    assert len(RunFolder(tmp_path).metrics()) == 20


def test_cuda_wheels_are_advised_only_where_they_exist():
    advised = [name for name in ("linux", "darwin", "win32") if "pip" in gpu_advice(name)]
    assert advised == ["linux"]


@pytest.mark.parametrize("slow_call", range(3))
def test_one_slow_call_does_not_stretch_the_forecast(slow_call, capsys):
    with StepProgress(3603, 0) as bar:
        for call in range(5):
            bar.show([{"loss": 1.0, "accuracy": 0.5}], 8.0 if call == slow_call else 1.0)
    printed = capsys.readouterr().out
    assert printed.count("This will take") == 1
    assert "about 1:00:00 on CPU" in printed
