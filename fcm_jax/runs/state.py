"""What a checkpoint holds, and which of its models a run reports."""

from typing import NamedTuple, Self

import numpy as np
from flax.traverse_util import unflatten_dict
from jax import Array

from fcm_jax.models.types import Variables


class TrainState(NamedTuple):
    """`optimizer` is optax's state, and `average` the moving average of `variables`, if any."""

    step: Array
    seed: Array
    variables: Variables
    optimizer: object
    average: Variables | None = None

    @property
    def candidate(self) -> Variables:
        """The model that gets scored."""
        return self.variables if self.average is None else self.average


class Best(NamedTuple):
    """The candidate with the best validation score so far. `step` is 0 before the first score."""

    step: np.int32
    top1: np.float32
    variables: Variables


class Snapshot(NamedTuple):
    """With the best model inside, each checkpoint is enough to finish from."""

    state: TrainState
    best: Best | None

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self:
        """For reading its models. The optimizer's state stays a plain dict."""
        tree = unflatten_dict(arrays, sep="/")
        state = TrainState._make(tree["state"].get(name) for name in TrainState._fields)
        return cls(state, Best(**tree["best"]) if "best" in tree else None)

    def reported(self) -> tuple[int, Variables]:
        """The run's result so far, and its step: the best on validation, or else the latest."""
        if self.best is not None and self.best.step > 0:
            return int(self.best.step), self.best.variables
        return int(self.state.step), self.state.candidate
