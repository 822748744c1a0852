"""The types of the public functions. An array's annotation names its axes."""

from typing import Annotated, TypeAlias

import numpy as np
from flax.typing import VariableDict
from jax import Array

Images: TypeAlias = Annotated[Array | np.ndarray, "float[batch, height, width, channels]"]
Pixels: TypeAlias = Annotated[Array | np.ndarray, "uint8[batch, height, width, channels]"]
Labels: TypeAlias = Annotated[Array | np.ndarray, "int[batch]"]
Logits: TypeAlias = Annotated[Array, "float32[batch, classes]"]
Pooled: TypeAlias = Annotated[Array, "float32[batch, width]"]
Projection: TypeAlias = Annotated[Array, "float32[channels, width]"]

Variables: TypeAlias = VariableDict
"""A linen module's arrays, under "params" and "batch_stats"."""
