"""Training as pure functions. All randomness comes from the seed and the step number."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from fcm_jax.config import OptimizerConfig
from fcm_jax.data.augment import Augmentation
from fcm_jax.models import Network
from fcm_jax.models.types import Labels, Pixels, Variables
from fcm_jax.runs.state import TrainState
from fcm_jax.training.optimizer import make_optimizer, make_schedule

MAX_STEPS_PER_CALL = 512

Metrics = dict[str, Array]


@dataclass(frozen=True)
class Recipe:
    """What is fixed at compile time. The seed is not, so that seeds share a compilation."""

    model: Network
    augmentation: Augmentation
    optimizer: OptimizerConfig
    steps: int
    batch_size: int
    examples: int
    label_smoothing: float
    freeze_backbone: bool

    @property
    def steps_per_epoch(self) -> int:
        """An epoch leaves out the remainder of its shuffle, so each leaves out other images."""
        return self.examples // self.batch_size

    def update_rule(self) -> optax.GradientTransformation:
        return make_optimizer(self.optimizer, self.steps, self.freeze_backbone)


class Batch(NamedTuple):
    """uint8 images, their labels, and their row numbers in the training split."""

    images: Pixels
    labels: Labels
    rows: Labels


def initial_state(recipe: Recipe, variables: Variables, seed: int) -> TrainState:
    optimizer = recipe.update_rule().init(variables["params"])
    average = variables if recipe.optimizer.average_fraction else None
    return TrainState(jnp.int32(0), jnp.int32(seed), variables, optimizer, average)


def epoch_order(seed: Array | int, epoch: Array | int, examples: int) -> Array:
    return jax.random.permutation(_key(seed, 1, epoch), examples)


def augmented(recipe: Recipe, seed: Array | int, step: Array | int, batch: Batch) -> Array:
    alternating = (batch.rows + step // recipe.steps_per_epoch) % 2 == 1
    return recipe.augmentation(_key(seed, 2, step), jnp.asarray(batch.images), alternating)


def loss_gradient(
    recipe: Recipe, state: TrainState, batch: Batch
) -> tuple[optax.Updates, tuple[Variables, Metrics]]:
    """The gradient, with the new BatchNorm statistics and the batch's metrics."""
    images = augmented(recipe, state.seed, state.step, batch)
    targets = jax.nn.one_hot(batch.labels, recipe.model.num_classes)
    targets = optax.smooth_labels(targets, recipe.label_smoothing)

    def objective(params: optax.Params) -> tuple[Array, tuple[Variables, Metrics]]:
        logits, statistics = recipe.model.apply(
            {**state.variables, "params": params},
            images,
            train=True,
            freeze_backbone=recipe.freeze_backbone,
            mutable="batch_stats",
        )
        loss = optax.softmax_cross_entropy(logits, targets).mean()
        accuracy = (logits.argmax(-1) == batch.labels).mean()
        return loss, (dict(statistics), {"loss": loss, "accuracy": accuracy})

    return jax.grad(objective, has_aux=True)(state.variables["params"])


def train_step(recipe: Recipe, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    gradient, (statistics, metrics) = loss_gradient(recipe, state, batch)
    params = state.variables["params"]
    updates, optimizer = recipe.update_rule().update(gradient, state.optimizer, params)
    variables = {"params": optax.apply_updates(params, updates), **statistics}
    average = state.average
    if average is not None:
        # Until its memory is full, this is the plain mean of the steps so far.
        memory = max(recipe.optimizer.average_fraction * recipe.steps, 1)
        share = 1 / jnp.minimum(state.step + 1, memory)
        average = optax.incremental_update(variables, average, share)
    rate = make_schedule(recipe.optimizer, recipe.steps)(state.step)
    metrics["learning_rate"] = jnp.asarray(rate, jnp.float32)
    return TrainState(state.step + 1, state.seed, variables, optimizer, average), metrics


def train_steps(
    recipe: Recipe,
    sharding: NamedSharding,
    state: TrainState,
    images: Array,
    labels: Array,
    count: Array,
) -> tuple[TrainState, Metrics]:
    """Take `count` steps, all in one epoch, on a training split that is on the device.

    Each metric has `MAX_STEPS_PER_CALL` entries, of which the first `count` are filled.
    """
    order = epoch_order(state.seed, state.step // recipe.steps_per_epoch, recipe.examples)

    def advance(index: Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, history = carry
        start = state.step % recipe.steps_per_epoch * recipe.batch_size
        rows = lax.dynamic_slice_in_dim(order, start, recipe.batch_size)
        rows = lax.with_sharding_constraint(rows, sharding)
        state, metrics = train_step(recipe, state, Batch(images[rows], labels[rows], rows))
        return state, {name: history[name].at[index].set(metrics[name]) for name in history}

    names = ("loss", "accuracy", "learning_rate")
    history = {name: jnp.zeros(MAX_STEPS_PER_CALL, jnp.float32) for name in names}
    return lax.fori_loop(0, count, advance, (state, history))


def _key(seed: Array | int, purpose: int, index: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), index)
