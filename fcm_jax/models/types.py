"""The types of the public functions. An array's annotation names its axes."""

from typing import Annotated

import numpy as np
from flax.typing import VariableDict
from jax import Array

type Images = Annotated[Array | np.ndarray, "float[batch, height, width, channels]"]
type Pixels = Annotated[Array | np.ndarray, "uint8[batch, height, width, channels]"]
type Labels = Annotated[Array | np.ndarray, "int[batch]"]
type Logits = Annotated[Array, "float32[batch, classes]"]
type Pooled = Annotated[Array, "float32[batch, width]"]
type Projection = Annotated[Array, "float32[channels, width]"]

type Variables = VariableDict
"""A linen module's arrays, under "params" and "batch_stats"."""
