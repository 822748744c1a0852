"""python -m benchmarks.photos FOLDER: time the whole `photos` command beside timm."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tyro

from benchmarks.worker import PEERS_ALLOCATOR
from fcm_jax._io.tables import markdown


def main(folder: Path, /, timm_python: str = sys.executable, rounds: int = 3) -> None:
    """Time the whole command beside the same recipe in timm.

    Args:
        folder: Has class folders in train/ and val/.
        timm_python: An interpreter that has timm and SciPy.
        rounds: How many times each runs, in turns.
    """
    seconds: dict[str, list[float]] = {}
    outputs = {}

    def run(name: str, *command: object, **environment: str) -> None:
        start = time.perf_counter()
        outputs[name] = subprocess.check_output(
            list(map(str, command)), env=os.environ | environment, text=True
        )
        seconds.setdefault(name, []).append(time.perf_counter() - start)

    ours = sys.executable, "-m", "fcm_jax", "train", "--config", "photos", "--data.dir", folder
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as scratch:
            for name in ("fcm-jax, first use", "fcm-jax, the same again", "fcm-jax, new photos"):
                if name.endswith("new photos"):  # Only the CPU kernels are left in the cache.
                    for part in ("compiled", "decoded"):
                        shutil.rmtree(Path(scratch, part))
                run(name, *ours, "--workdir", Path(scratch, name), FCM_JAX_CACHE=scratch)
        length = re.findall(r"([\d,]+) steps of (\d+)", outputs[name])[0]
        script = Path(__file__).with_name("photos_in_timm.py")
        numbers = (number.replace(",", "") for number in length)
        run("timm", timm_python, script, folder, *numbers, GLIBC_TUNABLES=PEERS_ALLOCATOR)
    rows = [
        {
            "contender": name,
            "median s": statistics.median(times),
            "min": min(times),
            "max": max(times),
            "test": re.findall(r"Test accuracy (\S+)", outputs[name])[0],
        }
        for name, times in seconds.items()
    ]
    print(markdown(rows))


if __name__ == "__main__":
    tyro.cli(main)
