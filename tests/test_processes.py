"""Faults and clusters, with real processes."""

import contextlib
import fcntl
import inspect
import os
import pty
import random
import resource
import signal
import socket
import subprocess
import sys
import termios
import time

import numpy as np
import pytest
from helpers import ROOT, assert_identical, contents, finish, rewound, start_training

import fcm_jax
from fcm_jax.runs import checkpoints
from fcm_jax.runs.folder import RunFolder

# The child only sets a limit or a signal handler before it runs another program.
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")

KILLS = int(os.environ.get("FCM_JAX_TEST_KILLS", "3"))
ENDLESS = {"steps": 10**6, "checkpoint_every": 10**6}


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
    process = start_training(
        tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **ENDLESS
    )
    try:
        wait_for((tmp_path / "metrics.jsonl").exists, process)
        assert "another process" in finish(start_training(tmp_path, **ENDLESS), 2)
    finally:
        process.send_signal(number)
    output = finish(process, 128 + number)
    [step] = saved(tmp_path)
    assert f"saved at step {step:,}" in output
    assert "Traceback" not in output
    assert len(RunFolder(tmp_path).metrics()) == step


@pytest.mark.slow
def test_closing_the_terminal_saves(tmp_path):
    window, terminal = pty.openpty()

    def attach():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.setsid()
        fcntl.ioctl(terminal, termios.TIOCSCTTY)
        for stream in (1, 2):
            os.dup2(terminal, stream)

    process = start_training(tmp_path, preexec_fn=attach, **ENDLESS)
    try:
        wait_for((tmp_path / "metrics.jsonl").exists, process)
    finally:
        os.close(window)
        os.close(terminal)
    finish(process, 128 + signal.SIGHUP)
    assert saved(tmp_path) == [len(RunFolder(tmp_path).metrics())]


FAILING_CHECKPOINTS = """
import resource, sys, pathlib, numpy as np
from fcm_jax.runs import checkpoints
folder, random = pathlib.Path(sys.argv[1]), np.random.default_rng(0)
arrays = {str(number): random.random(3000) for number in range(200)}
for step in (1, 2):
    checkpoints.save(folder, checkpoints.Checkpoint(step, arrays, {}))
max(folder.glob("2/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size).write_bytes(b"")
print(checkpoints.restore_latest(folder, set_damaged_aside=False).step)
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
try:
    checkpoints.save(folder, checkpoints.Checkpoint(3, arrays, {}))
except OSError:
    print("full")
"""


def test_failed_reads_and_writes_leave_nothing_running(tmp_path):
    command = [sys.executable, "-c", FAILING_CHECKPOINTS, tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1", "full"]
    assert "Event loop is closed" not in done.stderr
    assert ":asyncio:" not in done.stderr


def test_documented_modules_resolve_on_first_use():
    program = (
        "import fcm_jax as f, sys; assert 'jax' not in sys.modules; f.config.Study; "
        "f.models.create_model; f.data.Split; f.analysis.plots.lesions; f.RunFolder; "
        "assert not any(hasattr(f, name) for name in ('__main__', 'modles', 'a.b'))"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["train", "load", "evaluate", "explain", "export", "Experiment"])
def test_a_notebook_can_show_the_signature(name):
    """It evaluates the annotations, so they may not name what only a type checker imports."""
    assert inspect.signature(getattr(fcm_jax, name)).parameters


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


@contextlib.contextmanager
def cluster(folder, *changes, devices=1):
    """A process on loopback for each set of changes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"cluster.coordinator": address, "cluster.processes": len(changes), **SHORT}
    script = ROOT / "tests" / "loopback_main.py"
    started = [
        start_training(
            folder, devices=devices, script=script, **{**shared, "cluster.process_id": n, **own}
        )
        for n, own in enumerate(changes)
    ]
    try:
        yield started
    finally:
        for process in started:
            process.kill()
            process.wait()
            process.stdout.close()


def train_on(layout, folder, status=0, **changes):
    processes, devices = layout
    if processes == 1:
        return [finish(start_training(folder, devices=devices, **SHORT, **changes), status)]
    with cluster(folder, *[changes] * processes, devices=devices) as started:
        return [finish(each, min(status, 1) if n else status) for n, each in enumerate(started)]


def digits_config(path, before_loading="pass"):
    """A config file that runs a statement of its own when the digits are loaded."""
    path.write_text(f"""
import dataclasses, pathlib, time
from fcm_jax import Config
from fcm_jax.data import built_in
def load(usual=built_in.load_digits):
    data = usual()
    {before_loading}
    return data
built_in.load_digits, config = load, Config()
""")
    return {"config": path}


@pytest.mark.slow
def test_processes_with_other_settings_or_data_are_not_one_run(tmp_path):
    swapped = digits_config(tmp_path / "other.py", "data.train.labels[:2] = 9")
    for change, named in (({"seed": 1}, "seed: "), (swapped, "the data: ")):
        with cluster(tmp_path / "run", {}, change) as started:
            assert all(named in finish(process, 2) for process in started)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_host_that_is_slow_to_load_is_waited_for_on_the_devices_that_divide(tmp_path):
    slow = digits_config(tmp_path / "slow.py", "time.sleep(40)")
    with cluster(tmp_path / "run", {}, slow, devices=3) as started:
        leader, _ = map(finish, started)
    assert "4 x cpu in 2 processes" in leader


@pytest.mark.slow
def test_sigterm_before_the_first_step_is_not_lost(tmp_path):
    loading = tmp_path / "loading"
    slow = digits_config(
        tmp_path / "slow.py", f"pathlib.Path({str(loading)!r}).touch(); time.sleep(250)"
    )
    with cluster(tmp_path / "run", {}, slow) as started:
        wait_for(loading.exists, started[1])
        for process in started:
            process.terminate()
        assert [process.wait(20) for process in started] == [-signal.SIGTERM] * 2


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


def test_main_leaves_a_host_program_running(tmp_path):
    script = f"""
import contextlib, runpy, sys
print("started", flush=True)
sys.argv = ["main.py", "--help"]
with contextlib.suppress(SystemExit):
    runpy.run_path({str(ROOT / "main.py")!r}, run_name="__main__")
print("carried on")
"""
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert (lines.count("started"), lines[-1]) == (1, "carried on")


def test_predicting_and_exporting_leave_the_trainer_unloaded(run, tmp_path):
    program = f"""
import sys, numpy, fcm_jax
classifier = fcm_jax.load({str(run)!r})
classifier.predict(numpy.zeros((8, 8), "uint8"))
fcm_jax.export(classifier, "stablehlo", {str(tmp_path / "model")!r})
print(sorted({{"fcm_jax.training", "optax", "orbax", "numba"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"
