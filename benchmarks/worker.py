"""One contender in a process of its own, so that each has its own threads and peak memory."""

import multiprocessing
import os
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.job import Job, Run
from benchmarks.option_sets import OPTION_SETS

OURS = ("fcm-jax", "fcm-jax-import")
TRIALS = {f"fcm-jax-{name}": options for name, options in OPTION_SETS.items()}
PEERS = ("flax", "torch", "torch-channels-last", "torch-compile")
RUNTIMES = ("openvino", "onnxruntime")
BFLOAT16 = "torch-bfloat16"
LONG_STEP_SECONDS = 5

# The peers are faster with huge pages, and when glibc keeps the memory that they free.
PEERS_ALLOCATOR = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold={2**36}"
)


def contenders(train: bool, gpu: bool) -> list[str]:
    """All that can run. `TRIALS` can on a CPU too, but differ from "fcm-jax" only on a GPU."""
    names = [*OURS, *(TRIALS if train else ()), *PEERS]
    if not gpu and "bf16" in Path("/proc/cpuinfo").read_text():
        names.append(BFLOAT16)
    return names if gpu or train else [*names, *RUNTIMES]


class Worker:
    def __init__(self, name: str, job: Job, cold: bool) -> None:
        self.name = name
        environment = {
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "JAX_PLATFORMS": "cuda" if job.gpu else "cpu",
        }
        if job.gpu:  # We would otherwise take every card, and PyTorch one.
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
            environment["CUDA_VISIBLE_DEVICES"] = visible.partition(",")[0]
        if name not in (*OURS, *TRIALS, "flax"):
            environment["GLIBC_TUNABLES"] = PEERS_ALLOCATOR
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, name, job, cold))
        with mock.patch.dict(os.environ, environment):
            self._process.start()
        theirs.close()

    def receive(self, timeout: float | None = None) -> Any:
        if not self._pipe.poll(timeout):
            raise TimeoutError
        return self._pipe.recv()

    def time(self, count: int) -> tuple[float, float]:
        """Seconds per step, and the peak bytes so far."""
        self._pipe.send(count)
        return self.receive()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection, name: str, job: Job, cold: bool) -> None:
    with tempfile.TemporaryDirectory() as cold_cache:
        if cold:
            os.environ["FCM_JAX_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cold_cache
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        start = time.perf_counter()
        run = _build(name, job)
        results = [run(1)]
        first_step_seconds = time.perf_counter() - start
        results.append(run(1))
        pipe.send((first_step_seconds, results))
        seconds = 0.0
        while count := pipe.recv():
            if seconds < LONG_STEP_SECONDS:  # Memory has gone cold during the others' turns.
                run(1)
            start = time.perf_counter()
            run(count)
            seconds = (time.perf_counter() - start) / count
            pipe.send((seconds, peak_bytes(job.gpu)))


def _build(name: str, job: Job) -> Run:
    if name.startswith("torch"):
        from benchmarks import pytorch

        compiled, bfloat16 = name in ("torch-compile", BFLOAT16), job.gpu or name == BFLOAT16
        return pytorch.build(job, name != "torch", compiled, bfloat16)
    if name in RUNTIMES:
        from benchmarks import runtimes

        return getattr(runtimes, name)(job)
    from benchmarks import ours, stock_flax

    if name in TRIALS:
        return ours.command_line(job, TRIALS[name])
    return {
        "fcm-jax": ours.command_line,
        "fcm-jax-import": ours.imported,
        "flax": stock_flax.build,
    }[name](job)


def peak_bytes(gpu: bool) -> float:
    if not gpu:
        # Unlike getrusage, this does not inherit the parent's peak.
        status = Path("/proc/self/status").read_text()
        return 1024 * float(status.partition("VmHWM:")[2].split()[0])
    if "torch" in sys.modules:
        return sys.modules["torch"].cuda.max_memory_reserved()
    return sys.modules["jax"].devices()[0].memory_stats()["peak_bytes_in_use"]
