"""Every setting of a run, once, with its type, default and help."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from fcm_jax.config.checking import Settings
from fcm_jax.config.choices import Downsample, Head, Shortcut, TapPlace, UnitStyle

BUILT_IN_DATA = ("digits", "mnist", "cifar10", "cifar100")
MAX_UNITS = 2000  # Even tracing a network takes time and memory for each unit.
MAX_WIDTH = 2**20


@dataclass(frozen=True)
class ModelConfig(Settings):
    """The network. An option left at None keeps the named model's own value."""

    name: str | None = None
    """One of `fcm-jax models`. Defaults to the network of `weights`, or else fcm_resnet20."""
    head: Head | None = None
    """Pool every conv layer, do so with shared projections, or pool only the last unit."""
    head_norm: bool | None = None
    """BatchNorm on the pooled vector. The FCM paper has none."""
    units: tuple[int, ...] | None = None
    """Residual units in each stage."""
    widths: tuple[int, ...] | None = None
    """Channels in each stage."""
    unit: UnitStyle | None = None
    """The order of conv, BatchNorm and ReLU in a unit."""
    downsample: Downsample | None = None
    """Which unit of a stage has the stride. "first" is He's layout, with 2.7x fewer FLOPs."""
    shortcut: Shortcut | None = None
    """How a shortcut crosses a change of shape. "none" gives a plain network."""
    tap: TapPlace | None = None
    """Take a unit's last tap before or after the addition."""
    remat: bool = False
    """Recompute units in the backward pass: less memory, more time."""
    weights: str | None = None
    """Start from a run folder, a safetensors file or a hub name such as timm/resnet18.a1_in1k."""
    freeze_backbone: bool = False
    """Train only the head, leaving the backbone's weights and statistics untouched."""
    freeze_statistics: bool = False
    """Keep BatchNorm's statistics as the weights have them, which suits small data and batches."""
    head_first: bool = False
    """Fit the classifier to the starting weights' features before the first step."""

    def check(self) -> None:
        for name in ("freeze_backbone", "freeze_statistics", "head_first"):
            self.require(name, self.weights or not getattr(self, name), "used with weights")
        self.require("units", sum(self.units or ()) <= MAX_UNITS, f"at most {MAX_UNITS:,} in all")
        self.require("widths", max(self.widths or (0,)) <= MAX_WIDTH, f"at most {MAX_WIDTH:,} each")


@dataclass(frozen=True)
class DataConfig(Settings):
    """The images and their augmentation."""

    name: str = "digits"
    """digits, mnist, cifar10, cifar100, folder, hf:OWNER/NAME or tfds:NAME."""
    dir: str | None = None
    """Where the files are. Defaults to a per-user cache, into which they are downloaded."""
    image_size: int | None = None
    """The side of the network's input. Defaults to the size of the pretrained weights, or else
    of the images; folders, hub and TFDS sets are then shrunk to at most 64."""
    train_examples: int | None = None
    """Train on a stratified sample of this size."""
    validation_fraction: float = 0.0
    """Hold out about this share of the training split, and report the model that is best on it."""
    test_fraction: float = 0.2
    """Hold out about this share for testing, if the source has no test split."""
    split_seed: int = 0
    """Seeds those samples. It is apart from the run's seed, so that runs share their splits."""
    crop: Literal["auto", "none", "shift", "resized"] = "auto"
    """Shift by up to an eighth of the image, or take a random resized crop. "auto" picks the
    latter for photos above 64 pixels, and neither for a frozen backbone."""
    flip: Literal["auto", "none", "random", "alternate"] = "auto"
    """Mirror at random, or on every other epoch. "auto" mirrors CIFAR only, because in other
    data left and right may matter."""
    cutout: int = 0
    """Blank a random square with this side."""
    mixup: float = 0.0
    """Blend pairs of images and their targets, by a share drawn from Beta(mixup, mixup)."""
    cutmix: float = 0.0
    """Paste a box from another image, of an area drawn from Beta(cutmix, cutmix). With mixup too,
    each batch gets one of them."""
    stream: Literal["auto", "always", "never"] = "auto"
    """Read batches from the host instead of keeping the data on the device."""
    skip_unreadable: bool = False
    """Leave out the images that cannot be read, instead of stopping."""
    labels: str | None = None
    """A CSV file with the name and the class of each image in a folder."""
    label_column: str | None = None
    """The column of a CSV or Parquet file that has the class, if that is not plain."""

    def check(self) -> None:
        known = self.name in (*BUILT_IN_DATA, "folder") or re.match("tfds:.|hf:.", self.name)
        others = "folder, hf:OWNER/NAME or tfds:NAME"
        self.require("name", known, f"{', '.join(BUILT_IN_DATA)}, {others}")
        self.require_within(1, 2048, "image_size")
        self.require_within(1, None, "train_examples")
        self.require_within(0, 0.9, "validation_fraction")
        self.require_within(0.001, 0.9, "test_fraction")
        self.require_within(0, 2**31 - 1, "split_seed", "cutout", "mixup", "cutmix")

    @property
    def set_name(self) -> str:
        """`name` without its provider: "cifar10" for tfds:cifar10 and hf:uoft-cs/cifar10 too."""
        return re.sub(r"^(tfds:|hf:[^/]*/)", "", self.name)


@dataclass(frozen=True)
class OptimizerConfig(Settings):
    """The update rule. Schedules are in fractions of the run, so they follow --steps."""

    name: Literal["momentum", "adam", "adamw", "muon"] = "momentum"
    """Muon updates the backbone's kernels, and leaves everything else to Adam."""
    learning_rate: float | None = None
    """The peak rate. Defaults to 0.1 for momentum, 0.001 for Adam and AdamW and 0.02 for Muon,
    and to a tenth of that when starting from weights."""
    momentum: float = 0.9
    """For Adam, the first moment's decay."""
    weight_decay: float = 5e-4
    """On kernels and projections, never on biases or BatchNorm. Added to the gradient for momentum
    and Adam; decoupled for AdamW and Muon."""
    schedule: Literal["cosine", "linear", "step", "constant"] = "cosine"
    """Decay to zero, or by 10 at a half and at three quarters of the run, or not at all."""
    warmup_fraction: float = 0.1
    """The share of the run over which the rate rises."""
    average_fraction: float = 0.0
    """Report a moving average of the weights whose memory is this share of the run."""
    clip_norm: float | None = None
    """Scale the gradient down to at most this global norm."""
    accumulate: int = 1
    """Update once in this many steps, with their mean gradient. BatchNorm still sees one batch."""

    def check(self) -> None:
        self.require("clip_norm", self.clip_norm is None or self.clip_norm > 0, "above 0")
        self.require_within(1, None, "accumulate")
        self.require("learning_rate", self.learning_rate != 0, "above 0")
        self.require_within(0, None, "learning_rate", "weight_decay")
        self.require_within(0, 0.999, "momentum", "warmup_fraction", "average_fraction")


@dataclass(frozen=True)
class ClusterConfig(Settings):
    """Training on several hosts. Under SLURM's srun, these are found automatically."""

    coordinator: str | None = None
    """HOST:PORT of process 0."""
    processes: int | None = None
    """How many processes take part."""
    process_id: int | None = None
    """This process's number, from 0."""
    alone: bool = False
    """Do not join the other tasks of an srun, as each is a run of its own."""

    def check(self) -> None:
        self.require_within(1, None, "processes")
        self.require_within(0, self.processes and self.processes - 1, "process_id")
        given = {value is not None for value in (self.coordinator, self.processes, self.process_id)}
        self.require("coordinator", len(given) == 1, "given along with processes and process_id")
        self.require("alone", not (self.alone and self.coordinator), "False with a coordinator")


@dataclass(frozen=True)
class Config(Settings):
    """One training run. The defaults train FCM-ResNet-20 on the built-in digits."""

    workdir: str | None = None
    """The run folder. Defaults to one under runs/ that is named after the settings."""
    steps: int | Literal["auto"] = 600
    """Batches to train on. "auto" is four epochs and at least 20 steps, which suits fine-tuning."""
    epochs: float | None = None
    """Passes over the training images, in place of steps."""
    batch_size: int | Literal["auto"] = 128
    """Images in a step, over all devices. "auto" grows with the data, from 8 to 128."""
    seed: int = 0
    """Seeds the weights, the order of the data and the augmentation."""
    label_smoothing: float = 0.0
    """The share of each training target that is spread over all classes."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What the backbone trains in. "auto" is bfloat16 on accelerators that have it."""
    deterministic: bool = False
    """Use only repeatable GPU kernels. CPU runs always repeat."""
    checkpoint_every: int | None = None
    """Steps between checkpoints. Defaults to one every two minutes."""
    keep_every: int | None = None
    """Steps between checkpoints that are kept for good, each of which can be loaded."""
    eval_every: int | None = None
    """Steps between scores on the validation split (default: ten in a run). Without that split,
    the test set is scored, for the curve only."""
    patience: int | None = None
    """Stop once this many validation scores in a row bring no improvement."""
    log_gradients_every: int | None = None
    """Steps between records of each layer's gradient size."""
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    cluster: ClusterConfig = ClusterConfig()
    balance_classes: bool = False
    """Train, and pick the reported model, as if every class were equally common."""

    def check(self) -> None:
        self.require_within(1, 2**31 - 1, "steps", "checkpoint_every", "eval_every")
        self.require_within(1, None, "log_gradients_every", "keep_every", "patience")
        self.require("epochs", self.epochs is None or self.epochs > 0, "above 0")
        enough = self.batch_size == "auto" or self.batch_size >= 2
        self.require("batch_size", enough, "at least 2, for BatchNorm's statistics")
        self.require_within(0, 2**31 - 1, "seed")
        self.require_within(0, 0.999, "label_smoothing")

    def override(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values, given by dotted name or as nested mappings.

        New `steps` take the place of any `epochs`.

        Raises:
            InputError: If a name is unknown, or a value cannot be used.

        Examples:
            >>> Config().override({"steps": 50, "model.head": "last"}).model.head
            'last'
        """
        return super().override({"epochs": None, **values} if "steps" in values else values)


# These change where and how a run is carried out, and its result by rounding at most.
OPERATIONAL = (
    "workdir",
    "checkpoint_every",
    "keep_every",
    "log_gradients_every",
    "deterministic",
    "cluster.",
    "model.remat",
    "data.dir",
    "data.stream",
)
