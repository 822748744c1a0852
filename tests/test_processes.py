"""Faults and clusters, with real processes."""

import os
import random
import resource
import shutil
import signal
import socket
import time

import numpy as np
import pytest
from helpers import ROOT, assert_identical, contents, finish, start_training

import fcm_jax
from fcm_jax.training import RunFolder, checkpoints

# The child only sets a limit or a signal handler before it runs another program.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")

KILLS = int(os.environ.get("FCM_JAX_TEST_KILLS", "3"))


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def saved(folder):
    return checkpoints.saved_steps(folder / "checkpoints")


def assert_same_run(folder, unbroken):
    assert_identical(fcm_jax.load(folder).variables, fcm_jax.load(unbroken).variables)
    assert RunFolder(folder).metrics() == RunFolder(unbroken).metrics()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    output = finish(start_training(folder))
    for part in ("2 x cpu", "Compiled in", "step 120/120  ETA", "Test accuracy"):
        assert part in output
    assert "\x1b" not in output
    return folder


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, KILLS))]
)
def test_a_killed_run_ends_like_an_unbroken_one(unbroken, tmp_path, seed):
    chance = random.Random(seed)
    process = start_training(tmp_path, checkpoint_every=5)
    if seed % 2:  # Any time from the start of the process to its last checkpoints.
        deadline = time.monotonic() + chance.uniform(0, 8)
        wait_for(lambda: time.monotonic() > deadline or saved(tmp_path)[-1:] >= [110], process)
    else:  # During a save.
        step = chance.randrange(0, 100, 5)
        wait_for(
            lambda: any(tmp_path.glob("checkpoints/*tmp")) and saved(tmp_path)[-1:] >= [step],
            process,
        )
        time.sleep(chance.uniform(0, 0.05))
    process.kill()
    finish(process, -signal.SIGKILL)
    finish(start_training(tmp_path, checkpoint_every=5))
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.slow)]
)
def test_a_signal_saves_and_exits_and_a_second_process_is_refused(tmp_path, number):
    endless = {"steps": 10**6, "checkpoint_every": 10**6}
    process = start_training(
        tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **endless
    )
    try:
        wait_for((tmp_path / "metrics.jsonl").exists, process)
        assert "another process" in finish(start_training(tmp_path, **endless), 2)
    finally:
        process.send_signal(number)
    output = finish(process, 128 + number)
    [step] = saved(tmp_path)
    assert f"saved at step {step:,}" in output
    assert "Traceback" not in output
    assert len(RunFolder(tmp_path).metrics()) == step


def rewound(source, folder):
    """A copy of a finished run as it was at its last checkpoint but one."""
    shutil.copytree(source, folder)
    shutil.rmtree(folder / "checkpoints" / str(saved(folder)[-1]))
    for name in ("summary.json", "weights.safetensors"):
        (folder / name).unlink()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("limit", [5_000, 16_000], ids=["in the log", "in the checkpoint"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(unbroken, tmp_path, limit):
    folder = rewound(unbroken, tmp_path / "run")
    before = contents(folder / "checkpoints" / "100")
    process = start_training(
        folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    )
    output = finish(process, 1)
    assert "could not write" in output
    assert ("saving step 120 failed" in output) == (limit > 5_000)
    assert "Traceback" not in output
    assert saved(folder) == [100]
    assert contents(folder / "checkpoints" / "100") == before
    finish(start_training(folder))
    assert_same_run(folder, unbroken)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["100", "120"]


SHORT = {"steps": 8, "checkpoint_every": 4, "eval_every": 4}


def train_on(layout, folder, status=0, **changes):
    processes, devices = layout
    if processes == 1:
        return [finish(start_training(folder, devices=devices, **SHORT, **changes), status)]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cluster = {"cluster.coordinator": address, "cluster.processes": processes, **SHORT, **changes}
    script = ROOT / "tests" / "loopback_main.py"
    started = [
        start_training(
            folder, devices=devices, script=script, **cluster, **{"cluster.process_id": n}
        )
        for n in range(processes)
    ]
    try:
        return [
            finish(process, status if n == 0 else min(status, 1))
            for n, process in enumerate(started)
        ]
    finally:
        for process in started:
            process.kill()


@pytest.mark.slow
def test_any_layout_gives_the_same_run_and_resumes_anothers(tmp_path):
    layouts = [(1, 1), (1, 2), (1, 4), (2, 2)]
    folders = [tmp_path / f"{processes}x{devices}" for processes, devices in layouts]
    for layout, folder in zip(layouts, folders, strict=True):
        outputs = train_on(layout, folder)
        assert sum("Test accuracy" in output for output in outputs) == 1
    for index, layout in enumerate(layouts):
        folders.append(rewound(folders[index - 1 if index else 3], tmp_path / f"resumed{index}"))
        assert (
            "Resuming from step 4"
            in train_on(layout, folders[-1], **{"data.stream": "always" if index == 3 else "auto"})[
                0
            ]
        )

    def outcome(folder):
        statistics = fcm_jax.load(folder).variables["batch_stats"]["stage1_unit1"]["layer2"]["norm"]
        losses = [row["loss"] for row in RunFolder(folder).metrics()]
        return [*losses, *statistics["var"], RunFolder(folder).summary()["test_loss"]]

    for folder in folders[1:]:
        np.testing.assert_allclose(outcome(folder), outcome(folders[0]), rtol=1e-4)
    leader, follower = train_on((2, 2), folders[0], status=2, seed=1)
    assert "holds a different run" in leader
    assert "process 0 stopped" in follower
