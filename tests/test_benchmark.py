"""The benchmark must fail when its figures would mean nothing."""

import json
import time

import jax
import numpy as np
import optax
import pytest

from benchmarks import __main__ as benchmark
from benchmarks import flops, gpu_plan, gpu_report
from benchmarks.job import Job
from fcm_jax import Config, load_config
from fcm_jax.models import create_model


def table(monkeypatch, results):
    """Each contender gives its result, or dies if that is None."""

    class Worker:
        def __init__(self, name, *_):
            self.name = name

        def receive(self, _):
            if results[self.name] is None:
                raise EOFError
            return 1.0, [results[self.name]]

        def time(self, _):
            return 1.0, 1e6

        def stop(self):
            pass

    monkeypatch.setattr(benchmark, "Worker", Worker)
    job = Job(None, True, False, "fcm", 1, [], {}, [])
    return benchmark.measure(job, list(results), benchmark.Options(gpu=False))


@pytest.mark.parametrize("ours", [None, 2.1, float("nan")])
def test_it_fails_if_ours_dies_or_disagrees(ours, monkeypatch):
    with pytest.raises(SystemExit, match="fcm-jax-import"):
        table(monkeypatch, {"torch": 2.0, "fcm-jax-import": ours})


def test_a_peer_that_dies_is_left_out(monkeypatch):
    rows = table(monkeypatch, {"fcm-jax": 2.0, "openvino": None, "torch": 2.0001})
    assert [row["contender"] for row in rows] == ["fcm-jax", "torch"]


def test_launches_and_their_bytes_are_counted_in_the_busiest_computation():
    program = """%small (x: f32[9]) -> f32[9] {
  %x = f32[9]{0} parameter(0)
}
%body (p: bf16[4,8]) -> pred[4] {
  %p = bf16[4,8]{1,0} parameter(0)
  %conv = (bf16[4,8]{1,0}, u8[0]{0}) custom-call(%p, %p), custom_call_target="conv"
  %out = bf16[4,8]{1,0} get-tuple-element(%conv), index=0
  %all-reduce.1 = f32[] all-reduce(%out), to_apply=%small
  ROOT %sign = pred[4]{0} fusion(%out), calls=%small
}"""
    expected = {"launches": 3, "bytes": 3 * 64 + (64 + 4) + (64 + 4), "exchanges": 1}
    assert gpu_plan.count_launches(program) == expected


def test_a_step_counts_three_passes_of_the_published_size():
    step = flops.flops_per_step(create_model("resnet18", num_classes=1000), 224, Config())
    assert step / (128 * 3 * 2) == pytest.approx(1.81e9, rel=0.01)  # torchvision's multiply-adds


def test_muon_is_counted_as_the_compiler_counts_it():
    kernel = np.ones((3, 3, 64, 128), np.float32)
    muon = optax.contrib.scale_by_muon(ns_steps=1)
    matrix = kernel.reshape(-1, 128)
    one_round = jax.jit(muon.update).lower(matrix, muon.init(matrix)).cost_analysis()["flops"]
    assert flops.muon_flops(kernel.shape) == pytest.approx(5 * one_round, rel=0.05)


def test_the_gpu_report_trains_the_fast_recipes_and_takes_no_study_for_a_run():
    configs = {name: load_config(name) for name in gpu_report.run_names()}
    assert {"cifar10_fcm56_fast", "cifar10_fcm_fast", "cifar100_fcm_fast"} <= configs.keys()


def test_the_gpu_report_stops_in_time_and_goes_on_with_what_is_not_done(tmp_path, monkeypatch):
    def item(name, then="pass"):
        return gpu_report.Item(
            name, ("-c", f"import time; open(r'{tmp_path / name}', 'a').write('x'); {then}")
        )

    def report(*items, seconds):
        monkeypatch.setattr(gpu_report, "items", lambda *_: items)
        minutes = (seconds + gpu_report.SECONDS_FOR_TABLES) / 60
        gpu_report.main(gpu_report.Options(minutes, tmp_path, rehearse=True))

    start = time.monotonic()
    with pytest.raises(SystemExit, match="Failed: tests"):
        report(
            item("tests", "1 / 0"), item("a"), item("b", "time.sleep(200)"), item("c"), seconds=5
        )
    assert time.monotonic() - start < 100
    outcomes = json.loads((tmp_path / "rehearsal" / "outcomes.json").read_text())
    assert outcomes == {"tests": "failed", "a": "done", "b": "stopped"}
    assert "do not trust" in (tmp_path / "rehearsal" / "report.md").read_text()
    report(*map(item, ("tests", "a", "b", "c")), seconds=100)
    assert [len((tmp_path / name).read_text()) for name in ("tests", "a", "b", "c")] == [2, 1, 2, 1]
