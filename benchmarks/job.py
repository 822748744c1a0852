"""What every contender is given, as plain Python and NumPy, and what it gives back."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.cases import Case


@dataclass(frozen=True)
class Job:
    """`units` lists each residual unit's name, width and stride. `batches` holds the float images
    and the labels of the trainer's first two steps, or of the one batch to classify."""

    case: Case
    train: bool
    gpu: bool
    style: str
    stem_stride: int
    units: list[tuple[str, int, int]]
    variables: dict[str, Any]
    batches: list[tuple[np.ndarray, np.ndarray]]
    onnx: bytes | None = None


Run = Callable[[int], np.ndarray]
"""Takes that many steps and waits for them. Returns the last loss, or the logits."""
