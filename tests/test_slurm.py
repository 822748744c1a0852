"""SLURM is stood in for by its variables and by scripts. No task here opens a port."""

import subprocess

import jax
import pytest
from helpers import ROOT

from fcm_jax.cli import main
from fcm_jax.runtime import slurm


@pytest.mark.parametrize(
    ("visible", "tasks", "variables", "expected"),
    [
        ("0,1,2,3", "1(x2)", {}, [0, 1, 2, 3]),
        ("0,1,2,3", "4(x2)", {"LOCALID": "3"}, [3]),
        ("4,5,6,7", "4(x2),2", {"LOCALID": "1", "NODEID": "2"}, [2, 3]),
        ("2", "4", {"LOCALID": "2", "GPUS_PER_TASK": "1"}, [0]),
        ("0,1", "2", {"LOCALID": "1", "GPUS_PER_TASK": "a100:2"}, [0, 1]),
        ("0,1,2,3", "4", {"LOCALID": "2", "GPUS_PER_TASK": "1"}, [2]),
        ("GPU-5f3a", "4", {"LOCALID": "3"}, [0]),
        ("", "4", {"LOCALID": "3"}, None),
    ],
    ids=[
        "a task a node",
        "a task a card",
        "uneven",
        "bound",
        "bound pairs",
        "unbound",
        "gpu-bind",
        "none",
    ],
)
def test_each_task_takes_its_share_of_the_cards(visible, tasks, variables, expected):
    given = {"STEP_TASKS_PER_NODE": tasks, "LOCALID": "0", "NODEID": "0", **variables}
    environment = {f"SLURM_{name}": value for name, value in given.items()}
    assert slurm.own_gpus(environment | {"CUDA_VISIBLE_DEVICES": visible}) == expected


@pytest.mark.parametrize(
    ("command", "joins"),
    [
        ("train --data.dir nowhere", True),
        ("train --data.dir nowhere --cluster.alone", False),
        ("study --config study_heads --workdir unused --shard 9 --shards 2 --cluster.alone", False),
    ],
)
def test_tasks_join_unless_they_have_runs_of_their_own(command, joins, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_LOCALID", "0")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    calls = []
    monkeypatch.setattr(jax.distributed, "initialize", lambda **given: calls.append(given))
    assert main(command.split()) == 2
    assert [call["local_device_ids"] for call in calls] == [[0, 1]] * joins


@pytest.mark.parametrize(("status", "requeued"), [(0, False), (1, False), (143, True)])
def test_the_manuals_script_requeues_only_a_run_that_was_told_to_stop(status, requeued):
    blocks = (ROOT / "docs" / "training.md").read_text().split("```")
    script = next(block for block in blocks if "#SBATCH" in block).removeprefix("sh")
    stand_ins = f'srun() {{ return {status}; }}; scontrol() {{ echo "$@"; }}; SLURM_JOB_ID=7'
    done = subprocess.run(["bash", "-c", stand_ins + script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, "requeue 7\n" * requeued)
