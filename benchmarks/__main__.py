"""python -m benchmarks: time fcm-jax and its peers in turns, once they agree on the function."""

import dataclasses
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
from benchmarks.worker import BFLOAT16, OURS, PEERS, RUNTIMES, TRIALS, Worker, contenders
from fcm_jax._io.tables import Table, markdown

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
    cold: bool = True
    """Start without compiled kernels, ours or PyTorch's."""
    short: bool = False
    """Compile the contenders side by side, against a deadline."""


def measure(job: Job, names: list[str], options: Options) -> Table:
    workers: list[Worker] = []
    ready: dict[Worker, Any] = {}
    deadline = time.monotonic() + SHORT_SETUP_SECONDS

    def await_setup(worker: Worker) -> None:
        try:
            ready[worker] = worker.receive(
                max(0, deadline - time.monotonic()) if options.short else None
            )
        except (EOFError, TimeoutError) as error:
            if worker.name in OURS:
                sys.exit(f"{worker.name} failed: {type(error).__name__}")
            print(f"{worker.name} is left out: {type(error).__name__}", file=sys.stderr)
            worker.stop()

    try:
        for name in names:
            workers.append(Worker(name, job, options.cold))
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
    for worker, error in errors.items():
        tolerance = 0.1 if gpu or worker.name == BFLOAT16 else 2e-3  # GPUs run in bfloat16.
        if not error <= tolerance:
            sys.exit(f"{worker.name} and {next(iter(ready)).name} disagree by {error:.0e}")
    return errors


def main(options: Options) -> None:
    if unknown := set(options.contenders or ()) - {*OURS, *TRIALS, *PEERS, *RUNTIMES, BFLOAT16}:
        sys.exit(f"no such contender: {', '.join(sorted(unknown))}")
    os.environ["JAX_PLATFORMS"] = "cpu"  # This process only prepares the jobs.
    from benchmarks.ours import make_job

    for name in options.cases or (["base"] if options.short else cases(options.gpu)):
        case = cases(options.gpu)[name]
        for mode in (mode for mode in case.modes if mode in options.modes):
            job = make_job(case, mode == "train", options.gpu)
            possible = contenders(job.train, job.gpu)
            usual = [name for name in possible if job.gpu or name not in TRIALS]
            names = [name for name in options.contenders or usual if name in possible]
            if set(names) & set(RUNTIMES):
                from benchmarks.pytorch import to_onnx

                job = dataclasses.replace(job, onnx=to_onnx(job))
            table = measure(job, names, options)
            print(f"### {name}, {mode}\n\n{markdown(table)}", flush=True)
            missing = set(names) - {row["contender"] for row in table} - TRIALS.keys()
            if options.contenders and missing:
                sys.exit(f"{min(missing)} was asked for, but did not start")


if __name__ == "__main__":
    main(tyro.cli(Options))
