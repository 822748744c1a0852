"""python -m benchmarks.gpu_report --minutes N: find out all that only a GPU can tell.

Each result is saved as it comes, and the same command goes on where it stopped.
"""

import contextlib
import fnmatch
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import tyro

from benchmarks.worker import OURS, TRIALS
from fcm_jax._io.files import read_json, write_json
from fcm_jax._io.tables import markdown
from fcm_jax.config import Study, load_definition
from fcm_jax.config.files import named_configs

ROOT = Path(__file__).parents[1]
SECONDS_TO_SAVE = 30
SECONDS_FOR_TABLES = 15
TINY_RUN = ("--data.name", "digits", "--model.units", "1", "1", "1", "--steps", "2")


@dataclass(frozen=True)
class Options:
    """Test the GPU against the CPU, time it beside PyTorch, and run the paper's experiments."""

    minutes: float
    """When to stop. A training run that is under way saves first."""
    out: Path = Path("runs/gpu-report")
    """It gets a folder for each kind of card."""
    data_dir: Path | None = None
    """Where MNIST and CIFAR are, if not in the cache."""
    only: tuple[str, ...] = ()
    """Do just the items with these names."""
    rehearse: bool = False
    """Go through it on the CPU with tiny networks. Its figures mean nothing."""


class Item(NamedTuple):
    name: str
    command: tuple[str | Path, ...]
    """Python's arguments."""


def items(options: Options, folder: Path) -> Iterator[Item]:
    yield Item("tests", ("-m", "pytest", "-q", "-m", "gpu", "tests/test_gpu.py"))

    benchmark = "-m", "benchmarks", "--short", "--no-cold", "--gpu"
    ours, trials, peer = OURS, list(TRIALS), "torch-compile"
    if options.rehearse:
        benchmark = (
            *benchmark[:-1],
            "--no-gpu",
            "--cases",
            "depth20",
            "--rounds",
            "1",
            "--turn-seconds",
            "0.2",
        )
        ours, trials, peer = OURS[:1], trials[:1], "torch"
    for name, mode, contenders in (
        ("training", "train", [*ours, peer]),
        ("options", "train", [ours[0], *trials]),
        ("inference", "infer", [*ours, peer]),
    ):
        yield Item(name, (*benchmark, "--modes", mode, "--contenders", *contenders))

    data = ("--data.dir", options.data_dir.absolute()) if options.data_dir else ()
    for name in run_names()[: 2 if options.rehearse else None]:
        train = "-m", "fcm_jax", "train", "--config", name, "--workdir", folder / "runs" / name
        yield Item(name, (*train, *(TINY_RUN if options.rehearse else data)))


def run_names() -> list[str]:
    fast = fnmatch.filter(named_configs(), "cifar*_fast")
    cells = load_definition("study_paper", Study).arms
    return list(dict.fromkeys(["cifar10_fcm56", "cifar10_resnet56", *fast, *cells]))


def carry_out(item: Item, folder: Path, deadline: float, platform: str) -> str:
    """Gives "done", "failed" or "stopped". The output is kept beside the report."""
    environment = os.environ | {"JAX_PLATFORMS": platform, "FCM_JAX_TEST_GPU": platform}
    with (
        (folder / f"{item.name}.txt").open("w") as out,
        (folder / f"{item.name}.log").open("w") as log,
    ):
        process = subprocess.Popen(
            [sys.executable, *item.command],
            cwd=ROOT,
            env=environment,
            stdout=out,
            stderr=log,
            process_group=0,
        )
    try:
        return "failed" if process.wait(max(0, deadline - time.monotonic())) else "done"
    except subprocess.TimeoutExpired:
        return "stopped"
    finally:
        _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """With its children, which would keep the card's memory."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, number)
            process.wait(SECONDS_TO_SAVE)


def write_report(folder: Path, everything: list[Item], outcomes: dict[str, str]) -> Path:
    parts = [
        f"# {folder.name}",
        "\n".join(f"- {item.name}: {outcomes.get(item.name, 'not begun')}" for item in everything),
    ]
    if outcomes.get("tests") != "done":
        parts.append("**The card has not passed its tests, so do not trust what follows.**")
    timings = [item.name for item in everything if "benchmarks" in item.command]
    for name in (name for name in timings if outcomes.get(name) == "done"):
        parts += [f"## {name.capitalize()}", (folder / f"{name}.txt").read_text()]
    if finished := [path.parent for path in sorted(folder.glob("runs/*/summary.json"))]:
        from fcm_jax.studies.arms import collect
        from fcm_jax.studies.report import readable, results_table

        parts += ["## Accuracy", markdown(readable(results_table(collect(finished))))]
    (folder / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    return folder / "report.md"


def card_name() -> str:
    """Asked in another process, so that this one takes none of the card's memory."""
    program = "import jax; print(len(d := jax.devices('cuda')), 'x', d[0].device_kind)"
    asked = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if asked.returncode:
        cause = asked.stderr.strip().rpartition("\n")[2]
        sys.exit(f"JAX finds no NVIDIA GPU: {cause}\nWith --rehearse, this needs none.")
    return re.sub(r"\W+", "-", asked.stdout.strip())


def main(options: Options) -> None:
    deadline = time.monotonic() + 60 * options.minutes - SECONDS_FOR_TABLES
    folder = options.out.absolute() / ("rehearsal" if options.rehearse else card_name())
    everything = list(items(options, folder))
    if unknown := set(options.only) - {item.name for item in everything}:
        sys.exit(
            f"no such item: {min(unknown)}. There are: {', '.join(x.name for x in everything)}"
        )
    folder.mkdir(parents=True, exist_ok=True)
    record = folder / "outcomes.json"
    outcomes = read_json(record) if record.exists() else {}
    wanted = [item for item in everything if not options.only or item.name in options.only]
    for item in (item for item in wanted if outcomes.get(item.name) != "done"):
        if time.monotonic() >= deadline:
            break
        print(f"{item.name}: ", end="", flush=True)
        outcomes[item.name] = carry_out(
            item, folder, deadline, "cpu" if options.rehearse else "cuda"
        )
        write_json(record, outcomes)
        print(outcomes[item.name])
    os.environ["JAX_PLATFORMS"] = "cpu"
    print(f"Wrote {write_report(folder, everything, outcomes)}")
    if failed := [item.name for item in wanted if outcomes.get(item.name) == "failed"]:
        sys.exit(f"Failed: {', '.join(failed)}. Their .txt and .log files in {folder} say why.")


if __name__ == "__main__":
    main(tyro.cli(Options))
