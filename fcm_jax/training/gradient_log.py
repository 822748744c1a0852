"""Each layer's gradient size during training.

It is a program of its own, so that logging cannot change the step's arithmetic.
"""

import functools
from collections import OrderedDict

import jax
from jax import Array

from fcm_jax._io.tables import Row
from fcm_jax.analysis.gradients import columns, probe_loss
from fcm_jax.analysis.subject import Subject
from fcm_jax.models.probing import rms
from fcm_jax.runs.state import TrainState
from fcm_jax.runtime.compiler_options import CompilerOptions
from fcm_jax.training import steps
from fcm_jax.training.steps import Batch, Recipe

LOGGED = (
    "weight_rms",
    "weight_grad_rms",
    "direct_weight_grad_rms",
    "indirect_weight_grad_rms",
    "direct_grad_rms",
    "indirect_grad_rms",
)


def gradient_row(recipe: Recipe, state: TrainState, batch: Batch, options: CompilerOptions) -> Row:
    """Those columns of `layer_gradients`, for the loss of the step that comes next."""
    measured = jax.device_get(_compiled(tuple(options.items()))(recipe, state, batch))
    by_column = {
        name: {layer: float(str(row[name])) for layer, row in measured.items()} for name in LOGGED
    }
    return {"step": int(state.step), **by_column}


@functools.cache
def _compiled(options: tuple[tuple[str, object], ...]) -> jax.stages.Wrapped:
    return jax.jit(_measure, static_argnums=0, compiler_options=dict(options))


def _measure(recipe: Recipe, state: TrainState, batch: Batch) -> OrderedDict[str, dict[str, Array]]:
    images, targets = steps.prepared(recipe, state, batch)
    probed = probe_loss(
        Subject(recipe.model, not (recipe.freeze_backbone or recipe.freeze_statistics)),
        state.variables,
        images,
        lambda logits: recipe.mean_loss(logits, targets),
        steps.random_streams(steps.model_key(state)),
    )
    pooled = rms(probed.pooled_gradient)
    rows = ((name, columns(layer, pooled)) for name, layer in probed.layers.items())
    return OrderedDict((name, {column: row[column] for column in LOGGED}) for name, row in rows)
