"""python -m benchmarks.precision --workdir DIR: does training in bfloat16 end where float32 does?

The CPU runs the program that a GPU gets, and rounds wherever that program says bfloat16.
"""

import os
from pathlib import Path

import tyro

from fcm_jax.config import Config, DataConfig, ModelConfig, Study

BASE = Config(
    model=ModelConfig("fcm_resnet20", downsample="first"),
    # On a CPU, XLA's own convolutions are many times slower inside a loop over steps.
    data=DataConfig("cifar10", image_size=16, stream="always"),
    steps=1_000,
)
STUDY = Study(
    arms={name: BASE.override({"precision": name}) for name in ("float32", "bfloat16")},
    baselines={"bfloat16": "float32"},
)


def main(workdir: Path, data_dir: str | None = None) -> None:
    # XLA would otherwise be free to skip the rounding.
    os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"
    from fcm_jax.models import plain_convolutions
    from fcm_jax.studies.study import run_study

    with plain_convolutions():
        run_study(STUDY, workdir, {"data.dir": data_dir}, catch_signals=True)


if __name__ == "__main__":
    tyro.cli(main)
