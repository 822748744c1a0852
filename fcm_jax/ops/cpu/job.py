"""What one call of a kernel is told: the sizes, how the work is divided, and the arrays.

The output of each image is cut into *bands* of rows. A *block* of bands goes through the
matrix products together, while it is in cache. A *task* is a run of blocks, and is what a thread
takes. Each task has sums of its own, which are added in order afterwards. Tasks depend on the
shapes alone, so the number of threads cannot change a result.
"""

import enum
from dataclasses import dataclass
from typing import Any

type Floats = Any
"""In a kernel, a pointer to float32 values. It is false if the caller gave no such array."""

ENTRY = "fcm_jax_layer"

TILE, PATCH = 4, 6
POSITIONS = PATCH * PATCH
CACHE_LINE = 16
JOB_FLOATS = 256
"""The start of `Buffers.scratch` holds the job itself."""


class Kernel(enum.IntEnum):
    PACK = enum.auto()
    FORWARD = enum.auto()
    FINISH = enum.auto()
    GRADIENT_SUMS = enum.auto()
    BACKWARD = enum.auto()
    TOTAL = enum.auto()
    POOL = enum.auto()


@dataclass(frozen=True)
class Plan:
    """Sizes count floats. A *pitch* is the distance from one row, vector or matrix to the next."""

    kernel: int = 0
    winograd: int = 0
    backward: int = 0
    huge_pages: int = 0

    batch: int = 0
    height: int = 0
    width: int = 0
    channels: int = 0
    out_height: int = 0
    out_width: int = 0
    features: int = 0
    kernel_height: int = 0
    kernel_width: int = 0
    stride: int = 0
    top: int = 0
    left: int = 0
    depth: int = 0
    """The length of the sums in the forward products."""

    relu_activation: int = 0
    relu_output: int = 0
    tap_stride: int = 0

    band_rows: int = 0
    bands_per_image: int = 0
    bands_per_block: int = 0
    blocks: int = 0
    per_task: int = 0
    """Blocks, or for PACK vectors of columns, for TOTAL floats, and for POOL images."""
    tasks: int = 1
    workers: int = 1
    terms: int = 0
    term_size: int = 0

    vector_pitch: int = 0
    matrix_pitch: int = 0
    weights_pitch: int = 0
    matrices_size: int = 0
    staged_size: int = 0
    scratch_size: int = 0
    """For each worker."""


class Buffers:
    """Images are NHWC and `weights` HWIO. `gain`, `shift`, `slope`, `centre` are per feature."""

    images: Floats
    weights: Floats
    packed: Floats
    raw: Floats
    gain: Floats
    shift: Floats
    shortcut: Floats
    output: Floats
    pooled: Floats
    sums: Floats

    d_output: Floats
    d_pooled: Floats
    d_entry: Floats
    gate: Floats
    centre: Floats
    slope: Floats
    d_shortcut: Floats
    d_images: Floats
    d_weights: Floats

    after: Floats
    """Never read. It only keeps XLA from making the call long before its result is needed."""
    scratch: Floats
