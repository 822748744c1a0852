"""python -m benchmarks: time fcm-jax and its peers in turns, once they agree on the function."""

import os
import shutil
import statistics
import sys
import time
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tyro

from benchmarks.cases import cases
from benchmarks.job import Job
from benchmarks.worker import CONTENDERS, GPU_ONLY, Worker
from fcm_jax.tables import Table, markdown

MAX_STEPS_PER_TURN = 500
SHORT_SETUP_SECONDS = 190


@dataclass(frozen=True)
class Options:
    """Time fcm-jax and its peers. Prints a Markdown table for each case."""

    cases: tuple[str, ...] | None = None
    """Names from cases.py. By default all of them, or with --short only the first."""
    modes: tuple[Literal["train", "infer"], ...] = ("train", "infer")
    contenders: tuple[str, ...] | None = None
    """By default all of them. The first is the one that the others are checked against."""
    rounds: int = 5
    turn_seconds: float = 3
    """About how long each contender runs in each round: the length of a trainer's call."""
    gpu: bool = shutil.which("nvidia-smi") is not None
    short: bool = False
    """Compile the contenders side by side, against a deadline."""


def measure(job: Job, names: tuple[str, ...], options: Options) -> Table:
    workers: list[Worker] = []
    ready: dict[Worker, Any] = {}
    deadline = time.monotonic() + SHORT_SETUP_SECONDS

    def await_setup(worker: Worker) -> None:
        try:
            ready[worker] = worker.receive(
                max(0, deadline - time.monotonic()) if options.short else None
            )
        except (EOFError, TimeoutError) as error:
            print(f"{worker.name} is left out: {type(error).__name__}", file=sys.stderr)
            worker.stop()

    try:
        for name in names:
            workers.append(Worker(name, job))
            if not options.short:
                await_setup(workers[-1])
        for worker in workers if options.short else ():
            await_setup(worker)
        errors = _disagreements(ready, job.gpu)
        counts = {
            w: min(max(1, round(options.turn_seconds / w.time(1)[0])), MAX_STEPS_PER_TURN)
            for w in errors
        }
        turns = [{w: w.time(count) for w, count in counts.items()} for _ in range(options.rounds)]
    finally:
        for worker in workers:
            worker.stop()

    times = {worker: [1000 * turn[worker][0] for turn in turns] for worker in counts}
    reference = statistics.median(next(iter(times.values())))
    return [
        {
            "contender": worker.name,
            "median ms": statistics.median(ms),
            "min": min(ms),
            "max": max(ms),
            "ratio": f"{statistics.median(ms) / reference:.2f}",
            "first step s": round(ready[worker][0], 1),
            "peak MB": round(turns[-1][worker][1] / 1e6),
            "disagreement": f"{errors[worker]:.0e}",
        }
        for worker, ms in times.items()
    ]


def _disagreements(ready: dict[Worker, Any], gpu: bool) -> dict[Worker, float]:
    """Over the logits, or over two steps' losses, the second of which tests the gradient."""
    results = {worker: np.array(values) for worker, (_, values) in ready.items()}
    reference = next(iter(results.values()))
    errors = {
        w: np.abs(result - reference).max() / np.abs(reference).max()
        for w, result in results.items()
    }
    tolerance = 0.1 if gpu else 2e-3  # GPUs run in bfloat16.
    for worker, error in errors.items():
        if not error <= tolerance:
            print(
                f"{worker.name} is left out: it computes something else ({error:.0e})",
                file=sys.stderr,
            )
    return {worker: error for worker, error in errors.items() if error <= tolerance}


def main(options: Options) -> None:
    os.environ["JAX_PLATFORMS"] = "cpu"  # This process only prepares the jobs.
    from benchmarks.ours import make_job

    for name in options.cases or (["base"] if options.short else cases(options.gpu)):
        case = cases(options.gpu)[name]
        for mode in (mode for mode in case.modes if mode in options.modes):
            extra = GPU_ONLY if options.gpu and mode == "train" else ()
            job = make_job(case, mode == "train", options.gpu)
            table = measure(job, options.contenders or (*CONTENDERS, *extra), options)
            print(f"### {name}, {mode}\n\n{markdown(table)}", flush=True)


if __name__ == "__main__":
    main(tyro.cli(Options))
