"""The arguments of the subcommands. `train` takes a `Config` as it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional

from fcm_jax.config import Config

DEFAULT_CONFIG = Config()

Model = Annotated[
    Positional[Path],
    tyro.conf.arg(
        metavar="RUN", help="A run folder, a safetensors file, a shipped model or a timm name."
    ),
]
OwnModel = Annotated[
    str | None, tyro.conf.arg(help="The config file of a run with a module of your own.")
]
Step = Annotated[int | None, tyro.conf.arg(help="Use this checkpoint of the run.")]
Figures = Annotated[
    Literal["png", "pdf", "svg"], tyro.conf.arg(help="Also save the figures in this format.")
]
DataDir = Annotated[
    str | None,
    tyro.conf.arg(name="data.dir", help="Where the data is, if not where the run found it."),
]


@dataclass(frozen=True)
class Evaluate:
    run: Model
    data_dir: DataDir = None
    images: Path | None = None
    """A folder of labelled images to use in place of the run's test split."""
    labels: Annotated[str | None, tyro.conf.arg(name="data.labels")] = None
    """With --images, a CSV file with their classes."""
    label_column: Annotated[str | None, tyro.conf.arg(name="data.label-column")] = None
    """The column of that file that has the class, if that is not plain."""
    skip_unreadable: Annotated[bool, tyro.conf.arg(name="data.skip-unreadable")] = False
    """With --images, leave out those that cannot be read."""
    out: Path | None = None
    """The folder for tables and pictures. Defaults to a new one, RUN/evaluation."""
    config: OwnModel = None
    step: Step = None


@dataclass(frozen=True)
class Predict:
    run: Model
    images: Positional[tuple[Path, ...]]
    """Image files, and folders to search at any depth."""
    format: Literal["table", "csv", "jsonl"] = "table"
    top_k: int = 3
    """How many classes to give for each image."""
    config: OwnModel = None
    step: Step = None


@dataclass(frozen=True)
class Explain:
    run: Model
    images: Positional[tuple[Path, ...]]
    """Image files, and folders to search at any depth."""
    out: Path = Path("explanation")
    """The folder to write."""
    label: str | None = None
    """The class whose score to explain. Defaults to each image's likeliest."""
    config: OwnModel = None
    step: Step = None


@dataclass(frozen=True)
class Export:
    run: Model
    out: Path
    """The file to write."""
    format: Literal["safetensors", "onnx", "stablehlo"] = "safetensors"
    half: bool = False
    """Store a safetensors file's kernels as float16, in half the room."""
    config: OwnModel = None
    step: Step = None


@dataclass(frozen=True)
class Gradflow:
    runs: Positional[tuple[Path, ...]] = ()
    """Runs, studies or shipped models. Without any, the config's networks at initialisation."""
    out: Path = Path("gradflow")
    """The folder to write."""
    examples: int = 64
    """Training images in the batch whose gradient is measured."""
    batches: int = 3
    """How many such batches. The figures show their mean and range."""
    seeds: int = 3
    """How many initialisations of the config's networks."""
    format: Figures = "png"
    test_examples: int = 512
    """Test images for tap shares and lesions."""
    settings: Annotated[Config, tyro.conf.arg(name="")] = DEFAULT_CONFIG


@dataclass(frozen=True)
class RunStudy:
    config: str
    """A file that sets `config = Study(...)`, or a shipped one's name."""
    workdir: Path
    """The folder for all the runs."""
    seeds: tuple[int, ...] | None = None
    """In place of the file's seeds."""
    steps: int | None = None
    """In place of every arm's steps."""
    data_dir: DataDir = None
    shard: int = 0
    """Which share of the runs to do, from 0: a job array's index."""
    shards: int = 1
    """How many shares there are."""
    alone: Annotated[bool, tyro.conf.arg(name="cluster.alone")] = False
    """Do not join the other tasks of an srun, as each has a share of its own."""


@dataclass(frozen=True)
class Report:
    runs: Positional[tuple[Path, ...]]
    """Run folders and study folders."""
    out: Path = Path("report")
    """The folder to write."""
    format: Figures = "png"


@dataclass(frozen=True)
class Archive:
    source: Positional[Path]
    """A finished run's folder, or a study's."""
    out: Path
    """The folder to write."""


@dataclass(frozen=True)
class Models:
    pass
