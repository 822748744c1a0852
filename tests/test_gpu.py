"""A GPU against the CPU. The card gets processes of its own, as the tests' is held to the CPU."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from accelerator_main import measure
from helpers import ROOT, TINY, assert_close, assert_identical, flags, rewound, tiny_config

import fcm_jax
from fcm_jax.runs.folder import RunFolder

PLATFORM = os.environ.get("FCM_JAX_TEST_GPU") or (shutil.which("nvidia-smi") and "cuda")
SHORT = {"steps": 8, "checkpoint_every": 4, "eval_every": 4, "precision": "float32"}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not PLATFORM, reason="needs a GPU, or FCM_JAX_TEST_GPU=cpu to rehearse"),
]


def on_the_card(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment |= {
        "FCM_JAX_TEST_GPU": PLATFORM,
        "JAX_PLATFORMS": PLATFORM,
        "JAX_ENABLE_COMPILATION_CACHE": "false",  # Each process must pick the same kernels anew.
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    command = [sys.executable, ROOT / "tests" / "accelerator_main.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout


def train_on_the_card(folder, **changes):
    return on_the_card(*flags({**TINY, "workdir": folder, **changes}))


def losses(folder):
    run = RunFolder(folder)
    return [*(row["loss"] for row in run.metrics()), run.summary()["test_loss"]]


def test_logits_and_gradients_are_the_cpus(tmp_path):
    on_the_card("measure", "mnist_fcm56", tmp_path / "card.npz")
    expected = measure("mnist_fcm56")
    with np.load(tmp_path / "card.npz") as card:
        assert_close(card["logits"], expected["logits"], 1e-4)  # TF32 would be off by more.
        np.testing.assert_allclose(card["gradients"], expected["gradients"], rtol=5e-3)


def test_a_short_run_is_the_cpus_and_its_checkpoint_crosses_both_ways(tmp_path):
    fcm_jax.train(tiny_config(tmp_path / "cpu", **SHORT))
    train_on_the_card(tmp_path / "card", **SHORT)
    output = train_on_the_card(rewound(tmp_path / "cpu", tmp_path / "to card"), **SHORT)
    assert "Resuming from step 4" in output
    fcm_jax.train(tiny_config(rewound(tmp_path / "card", tmp_path / "to cpu"), **SHORT))
    for name in ("card", "to card", "to cpu"):
        np.testing.assert_allclose(losses(tmp_path / name), losses(tmp_path / "cpu"), rtol=2e-3)


def test_bfloat16_learns_and_resumes_exactly_if_deterministic(tmp_path):
    settings = {"precision": "bfloat16", "eval_every": 20, "deterministic": ()}
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    train_on_the_card(unbroken, **settings)
    assert RunFolder(unbroken).summary()["test_top1"] > 0.85  # Six seeds give 0.90 to 0.94.
    train_on_the_card(rewound(unbroken, resumed), **settings)
    assert_identical(fcm_jax.load(resumed).variables, fcm_jax.load(unbroken).variables)
    assert RunFolder(resumed).metrics() == RunFolder(unbroken).metrics()
