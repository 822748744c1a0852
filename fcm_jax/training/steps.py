"""Training as pure functions. All randomness comes from the seed and the step number."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import NamedSharding

from fcm_jax.config import OptimizerConfig
from fcm_jax.config.experiment import Loss, Transform
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.network import Network
from fcm_jax.models.types import Images, Labels, Logits, Pixels, Variables
from fcm_jax.models.watching import mode_arguments
from fcm_jax.runs.state import TrainState
from fcm_jax.runtime import devices
from fcm_jax.training.optimizer import make_schedule, named_rule, wrapped
from fcm_jax.training.packing import Packing, pays_on

MAX_STEPS_PER_CALL = 512

type Metrics = dict[str, Array]


@dataclass(frozen=True)
class Recipe:
    """What is fixed at compile time. The seed and the rate are not, so sweeps share a program.

    `rule` takes the place of the one that `optimizer` names. `class_counts` is given if the
    classes are to be balanced.
    """

    model: nn.Module = field(hash=False)
    augmentation: Callable[[Array, Array, Array], Array]
    optimizer: OptimizerConfig
    steps: int
    batch_size: int
    examples: int
    classes: int
    label_smoothing: float
    class_counts: tuple[int, ...] | None
    freeze_backbone: bool
    freeze_statistics: bool
    full_precision: bool
    rule: optax.GradientTransformation | None = field(hash=False)
    loss: Loss = field(hash=False)
    transforms: tuple[Transform, ...] = field(hash=False)

    @property
    def steps_per_epoch(self) -> int:
        """An epoch leaves out the remainder of its shuffle, so each leaves out other images."""
        return self.examples // self.batch_size

    @property
    def packs(self) -> bool:
        """Whether the state has a form that we know, and its update treats all numbers alike."""
        by_array = self.rule or self.optimizer.name == "muon" or self.freeze_backbone
        return isinstance(self.model, Network | WithFCMHead) and not by_array

    def mean_loss(self, logits: Logits, targets: Array) -> Array:
        logits = logits.astype(jnp.float32)
        if self.class_counts:
            # Told how common each class is, the network need not learn it (Menon et al. 2021).
            logits += np.log(np.maximum([self.class_counts], 1), dtype=np.float32)
        return self.loss(logits, targets).mean()

    def update_rule(self, rate: float | Array) -> optax.GradientTransformation:
        rule = self.rule or named_rule(self.optimizer, self.schedule(rate))
        return wrapped(rule, self.optimizer, self.freeze_backbone)

    def schedule(self, rate: float | Array) -> optax.Schedule:
        return make_schedule(self.optimizer, self.steps, rate)


class Batch(NamedTuple):
    """uint8 images, their labels, and their row numbers in the training split."""

    images: Pixels
    labels: Labels
    rows: Labels


def initial_state(recipe: Recipe, variables: Variables, seed: int) -> TrainState:
    optimizer = recipe.update_rule(1.0).init(variables["params"])
    average = variables if recipe.optimizer.average_fraction else None
    return TrainState(jnp.int32(0), jnp.int32(seed), variables, optimizer, average)


def epoch_order(seed: Array | int, epoch: Array | int, examples: int) -> Array:
    return jax.random.permutation(_key(seed, 1, epoch), examples)


def augmented(recipe: Recipe, seed: Array | int, step: Array | int, batch: Batch) -> Array:
    alternating = (batch.rows + step // recipe.steps_per_epoch) % 2 == 1
    return recipe.augmentation(_key(seed, 2, step), jnp.asarray(batch.images), alternating)


def prepared(recipe: Recipe, state: TrainState, batch: Batch) -> tuple[Array, Array]:
    """The network's input, and a probability of each class for each image."""
    images = augmented(recipe, state.seed, state.step, batch)
    targets = optax.smooth_labels(
        jax.nn.one_hot(batch.labels, recipe.classes), recipe.label_smoothing
    )
    for number, transform in enumerate(recipe.transforms):
        images, targets = transform(_key(state.seed, 4 + number, state.step), images, targets)
    return images, targets


def model_key(state: TrainState) -> Array:
    return _key(state.seed, 3, state.step)


def random_streams(key: Array) -> dict[str, Array]:
    """Flax draws from "params" for any stream that is not given."""
    return dict(zip(("params", "dropout"), jax.random.split(key), strict=True))


def forward(
    model: nn.Module, variables: Variables, images: Images, key: Array, **options: bool
) -> tuple[Logits, Variables]:
    """In training mode. Also gives the new values of all but the parameters."""
    mutable = [name for name in variables if name != "params"]
    keywords: dict[str, Any] = mode_arguments(model, True) | options
    return model.apply(variables, images, **keywords, rngs=random_streams(key), mutable=mutable)


def loss_gradient(
    recipe: Recipe, state: TrainState, batch: Batch
) -> tuple[optax.Updates, Variables, Metrics]:
    """The gradient, with the new BatchNorm statistics and the batch's metrics."""
    images, targets = prepared(recipe, state, batch)
    options = {"freeze_backbone": True} if recipe.freeze_backbone else {}
    options |= {"train": False} if recipe.freeze_statistics else {}

    def objective(params: Any) -> tuple[Array, tuple[Variables, Metrics]]:
        variables = {**state.variables, "params": params}
        logits, statistics = forward(recipe.model, variables, images, model_key(state), **options)
        loss = recipe.mean_loss(logits, targets)
        accuracy = (logits.argmax(-1) == targets.argmax(-1)).mean()
        return loss, (dict(statistics), {"loss": loss, "accuracy": accuracy})

    with devices.full_precision() if recipe.full_precision else contextlib.nullcontext():
        gradient, (statistics, metrics) = jax.grad(objective, has_aux=True)(
            state.variables["params"]
        )
    return gradient, statistics, metrics


def train_step(
    recipe: Recipe, state: TrainState, batch: Batch, rate: float | Array
) -> tuple[TrainState, Metrics]:
    return updated(recipe, state, *loss_gradient(recipe, state, batch), rate)


def updated(
    recipe: Recipe,
    state: TrainState,
    gradient: optax.Updates,
    statistics: Variables,
    metrics: Metrics,
    rate: float | Array,
) -> tuple[TrainState, Metrics]:
    params = state.variables["params"]
    updates, optimizer = recipe.update_rule(rate).update(gradient, state.optimizer, params)
    variables = {"params": optax.apply_updates(params, updates), **statistics}
    average = state.average
    if average is not None:
        # Until its memory is full, this is the plain mean of the steps so far.
        memory = max(recipe.optimizer.average_fraction * recipe.steps, 1)
        share = 1 / jnp.minimum(state.step + 1, memory)
        average = optax.incremental_update(variables, average, share)
    if recipe.rule is None:
        update = state.step // recipe.optimizer.accumulate
        metrics["learning_rate"] = jnp.asarray(recipe.schedule(rate)(update), jnp.float32)
    return TrainState(state.step + 1, state.seed, variables, optimizer, average), metrics


def train_steps(
    recipe: Recipe,
    sharding: NamedSharding,
    state: TrainState,
    images: Array,
    labels: Array,
    rate: Array,
    count: Array,
) -> tuple[TrainState, Metrics]:
    """Take `count` steps, all in one epoch, on a training split that is on the device.

    Each metric has `MAX_STEPS_PER_CALL` entries, of which the first `count` are filled.
    """
    order = epoch_order(state.seed, state.step // recipe.steps_per_epoch, recipe.examples)
    packing = Packing(state.variables, recipe.packs and pays_on(sharding.mesh.devices.flat[0]))

    def advance(index: Array, carry: tuple[TrainState, Metrics]) -> tuple[TrainState, Metrics]:
        state, history = carry
        start = state.step % recipe.steps_per_epoch * recipe.batch_size
        rows = lax.dynamic_slice_in_dim(order, start, recipe.batch_size)
        rows = lax.with_sharding_constraint(rows, sharding)
        batch = Batch(images[rows], labels[rows], rows)
        gradient, statistics, metrics = loss_gradient(recipe, packing.unpack(state), batch)
        gradient, statistics = packing.pack((gradient, statistics))
        state, metrics = updated(recipe, state, gradient, statistics, metrics, rate)
        return state, {name: history[name].at[index].set(metrics[name]) for name in history}

    names = ["loss", "accuracy", *["learning_rate"] * (recipe.rule is None)]
    history = {name: jnp.zeros(MAX_STEPS_PER_CALL, jnp.float32) for name in names}
    state, history = lax.fori_loop(0, count, advance, (packing.pack(state), history))
    return packing.unpack(state), history


def _key(seed: Array | int, purpose: int, index: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), purpose), index)
