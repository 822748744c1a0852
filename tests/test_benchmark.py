"""The benchmark must fail when its figures would mean nothing."""

import pytest

from benchmarks import __main__ as benchmark
from benchmarks.job import Job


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
