"""What can be known of the GPU's path without one."""

import logging
import re
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, assert_close, normal, random_variables, tiny_config, tiny_model

import fcm_jax
from fcm_jax.analysis.subject import Subject
from fcm_jax.inference import scoring
from fcm_jax.models import plain_convolutions
from fcm_jax.models.layers import Conv
from fcm_jax.runs import checkpoints
from fcm_jax.runtime import backend, devices
from fcm_jax.runtime.compiler_options import (
    CONCURRENT_GRAPHS,
    SCHEDULING,
    options_for,
    step_options_for,
)
from fcm_jax.training import feeds, steps
from fcm_jax.training.packing import Packing
from fcm_jax.training.plan import make_plan


@pytest.mark.parametrize(
    "optimizer",
    [
        {"name": "momentum", "weight_decay": 0.1, "average_fraction": 0.5},
        {"name": "adamw", "weight_decay": 0.1, "clip_norm": 0.5, "accumulate": 2},
    ],
    ids=["momentum", "adamw"],
)
def test_a_packed_state_trains_and_is_stored_like_a_plain_one(optimizer, tmp_path, monkeypatch):
    stored = {}
    for packed in (False, True):
        monkeypatch.setattr(steps, "pays_on", lambda _, packed=packed: packed)
        steps_taken = {"steps": 4, "optimizer": optimizer, "model.name": "resnet20"}
        jax.clear_caches()
        run = fcm_jax.train(tiny_config(tmp_path / str(packed), **steps_taken)).workdir
        stored[packed] = checkpoints.restore(run / "checkpoints", 4).arrays
    assert_close(stored[True], stored[False], 1e-3)


def test_packing_leaves_few_arrays():
    variables = random_variables(tiny_model(units=(9, 9, 9)), normal(2, 8, 8, 3))
    packed = Packing(variables).pack(variables)
    assert len(jax.tree.leaves(packed)) < 12 < 200 < len(jax.tree.leaves(variables))


def test_a_bias_gradient_is_summed_in_float32():
    conv, images = Conv(1, use_bias=True), jnp.ones((3, 19, 19, 1), jnp.bfloat16)
    with plain_convolutions():
        variables = conv.init(jax.random.key(0), images)
        gradient = jax.grad(lambda v: conv.apply(v, images).output.astype(float).sum())(variables)
    assert gradient["params"]["bias"].item() == 3 * 19 * 19  # The nearest bfloat16 is 1,080.


def precisions(function, *arguments):
    with plain_convolutions():
        lines = jax.jit(function).lower(*arguments).as_text().splitlines()
    products = [line for line in lines if re.search(r"stablehlo\.(convolution|dot_general)", line)]
    return {"HIGHEST" in line for line in products}


def test_float32_is_not_left_to_tf32():
    plan = make_plan(tiny_config(None, precision="float32"))
    variables, data = plan.initial_variables(), plan.dataset.train.take(np.arange(32))
    images, batch = (
        plan.card.preprocessing(data.images),
        steps.Batch(data.images, *[data.labels] * 2),
    )
    state = steps.initial_state(plan.recipe(), variables, 0)
    measured = jax.grad(lambda v: Subject(plan.card.model, True).apply(v, images)[0].var())
    assert precisions(measured, variables) == {True}
    assert precisions(lambda: scoring.forward(plan.card, variables, data.images)) == {True}
    assert precisions(lambda: steps.loss_gradient(plan.recipe(), state, batch)) == {True}
    usual = make_plan(tiny_config(None)).recipe()
    assert precisions(lambda: steps.loss_gradient(usual, state, batch)) == {False}


def test_deterministic_reaches_the_scores_and_the_gradient_log(tmp_path, monkeypatch):
    options, jit = {}, jax.jit

    def noting(function, **keywords):
        options[getattr(function, "__name__", "")] = keywords.get("compiler_options")
        return jit(function, **keywords)

    monkeypatch.setattr(jax, "jit", noting)
    fcm_jax.train(tiny_config(tmp_path, steps=2, deterministic=True, log_gradients_every=2))
    assert options["forward"]["xla_gpu_deterministic_ops"]
    assert options["_measure"]["xla_gpu_deterministic_ops"]


def cards(*capabilities, processes=1):
    return [
        SimpleNamespace(compute_capability=capability, platform="gpu", process_index=process)
        for process in range(processes)
        for capability in capabilities
    ]


@pytest.mark.parametrize(
    ("found", "remat", "concurrent"),
    [
        (cards("9.0"), False, True),
        (cards("9.0"), True, False),
        (cards("9.0", "9.0"), False, False),
        (cards("9.0", processes=2), False, False),
        (cards("7.5"), False, False),
        (cards("gfx90a"), False, False),
    ],
)
def test_concurrent_graphs_are_for_one_hopper_card_with_memory_to_spare(found, remat, concurrent):
    config = tiny_config(None, **{"model.remat": remat})
    assert (SCHEDULING in step_options_for(config, found)) == concurrent
    assert SCHEDULING not in options_for(config, found)


@pytest.mark.parametrize(("free", "needed"), [(130, 130), (129, 100)])
def test_a_step_gives_up_concurrent_kernels_only_if_it_would_not_fit(free, needed, monkeypatch):
    def compile_with(options):
        memory = SimpleNamespace(temp_size_in_bytes=130 if SCHEDULING in options else 100)
        return SimpleNamespace(memory_analysis=lambda: memory)

    step = SimpleNamespace(lower=lambda: SimpleNamespace(compile=compile_with))
    monkeypatch.setattr(devices, "free_bytes_per_device", lambda: free)
    assert devices.working_bytes(feeds._compile(step, CONCURRENT_GRAPHS)) == needed


def test_deterministic_does_not_ask_for_the_slow_untuned_convolutions():
    options = step_options_for(tiny_config(None, deterministic=True), cards("9.0"))
    assert options["xla_gpu_deterministic_ops"]
    assert "xla_gpu_autotune_level" not in options


def test_only_a_cluster_stops_sharing_out_the_tuning():
    config = tiny_config(None)
    assert options_for(config, cards("9.0", processes=2))["xla_gpu_shard_autotuning"] is False
    assert "xla_gpu_shard_autotuning" not in options_for(config, cards("9.0", "9.0"))


def test_as_many_devices_as_divide_the_batch_are_used(tmp_path, capsys):
    program = (
        "import jax; from fcm_jax.runtime.devices import batch_sharding as s;"
        "print([s(128, jax.devices()[:n]).num_devices for n in range(1, 9)], s(120).num_devices)"
    )
    command = ["env", "JAX_NUM_CPU_DEVICES=8", sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == "[1, 2, 2, 4, 4, 4, 4, 8] 8\n"
    assert (
        fcm_jax.train(tiny_config(tmp_path, steps=2, batch_size=33)).summary["devices"] == "1 x cpu"
    )
    assert "does not divide among all 2. One of 34 would" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("capability", "installed", "advice"),
    [
        (
            "6.1",
            {"nvidia-cudnn-cu12": "9.29.0.1"},
            'Run pip install "nvidia-cudnn-cu12==9.10.2.21"',
        ),
        ("7.0", {"nvidia-cudnn-cu13": "9.29.0.1"}, '".[cuda12]" in a new environment'),
        ("7.0", {"nvidia-cudnn-cu12": "9.10.2.21"}, None),
        ("7.0", {}, None),
        ("7.5", {"nvidia-cudnn-cu12": "9.29.0.1"}, None),
        ("12.0", {"nvidia-cudnn-cu12": "9.29.0.1"}, None),
        ("gfx90a", {"nvidia-cudnn-cu12": "9.29.0.1"}, None),
    ],
)
def test_an_old_card_is_told_which_cudnn_to_install(capability, installed, advice, monkeypatch):
    monkeypatch.setattr(backend, "_version", installed.get)
    card = SimpleNamespace(compute_capability=capability, device_kind="card", platform="gpu")
    assert advice in backend.cudnn_advice(card) if advice else not backend.cudnn_advice(card)
    assert (devices.compute_dtype("auto", card) == jnp.bfloat16) == (capability == "12.0")


def test_a_plugin_that_cannot_start_takes_one_line(monkeypatch, capsys, caplog):
    def failing(working=jax.local_devices):
        try:
            raise RuntimeError("cuInit(0)\nfailed")
        except RuntimeError:
            logging.getLogger("jax._src.xla_bridge").exception(
                "calling %s", "jax_plugins.xla_cuda12"
            )
        return working()

    monkeypatch.setattr(jax, "local_devices", failing)
    backend.start.__wrapped__()
    assert re.fullmatch(
        r"warning: JAX has its CUDA .*\. Using the CPU\.\n", capsys.readouterr().err
    )
    assert not caplog.records
