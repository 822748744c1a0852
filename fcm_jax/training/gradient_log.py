"""Each layer's gradient size during training.

It is a program of its own, so that logging cannot change the step's arithmetic.
"""

import functools
from collections import OrderedDict
from typing import Any

import jax

from fcm_jax._io.tables import Row
from fcm_jax.models.layers import ConvLayer
from fcm_jax.models.probing import intercept_layers, kernel_of, layer_name, rms
from fcm_jax.runs.state import TrainState
from fcm_jax.training import steps
from fcm_jax.training.steps import Batch, Recipe


def gradient_row(recipe: Recipe, state: TrainState, batch: Batch) -> Row:
    """RMS of each conv kernel and of its gradient on `batch`, by layer in depth order."""
    measured = jax.device_get(_measure(recipe, state, batch))
    return {
        "step": int(state.step),
        "weight_rms": {layer: float(weight) for layer, (weight, _) in measured.items()},
        "weight_grad_rms": {layer: float(gradient) for layer, (_, gradient) in measured.items()},
    }


@functools.partial(jax.jit, static_argnums=0)
def _measure(recipe: Recipe, state: TrainState, batch: Batch) -> Any:
    layers: list[str] = []

    def note(layer: ConvLayer, call: Any, x: jax.Array) -> jax.Array:
        layers.append(layer_name(layer))
        return call(x)

    with intercept_layers(note):
        gradient, _ = steps.loss_gradient(recipe, state, batch)
    trees = (state.variables["params"], gradient)
    return OrderedDict((name, [rms(kernel_of(tree, name)) for tree in trees]) for name in layers)
