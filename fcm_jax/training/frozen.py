"""Train a head on a backbone that does not change, and so need see each image only once."""

import dataclasses
import functools
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from fcm_jax._io.console import track
from fcm_jax.data import Split
from fcm_jax.data.augment import Augmentation
from fcm_jax.data.dataset import Images
from fcm_jax.inference import scoring
from fcm_jax.inference.scoring import Runner
from fcm_jax.models import FCMHead, Tap
from fcm_jax.models.probing import intercept
from fcm_jax.models.types import Logits, Pixels, Variables
from fcm_jax.ops.reference import pool
from fcm_jax.runs.card import Card
from fcm_jax.runtime import cluster
from fcm_jax.training.linear_fit import fit_classifier
from fcm_jax.training.steps import Recipe

IMAGES_TO_FIT = 8192
MIN_IMAGES_OF_A_CLASS = 8


def with_fitted_classifier(
    runner: Runner, variables: Variables, split: Split, balance: bool
) -> Variables:
    """The same network, with the classifier that suits its features on `split`."""
    counts = np.bincount(split.labels, minlength=len(runner.card.class_names))
    most = max(IMAGES_TO_FIT // len(counts), MIN_IMAGES_OF_A_CLASS)
    by_class = np.split(np.argsort(split.labels, kind="stable"), np.cumsum(counts)[:-1])
    sample = split.take(np.concatenate([rows[:: -(-len(rows) // most) or 1] for rows in by_class]))
    features = _run(runner, _classifier_input, variables, sample.images)
    sampled = np.bincount(sample.labels, minlength=len(counts))
    weights = (1 if balance else counts) / np.maximum(sampled, 1)
    fitted = cluster.from_leader(fit_classifier(features, sample.labels, weights))
    changes = {("params", "readout", "classifier", name): x for name, x in fitted.items()}
    return unflatten_dict(flatten_dict(variables) | changes)


def on_stored_features(
    runner: Runner, recipe: Recipe, variables: Variables, split: Split, room: int
) -> tuple[Recipe, Split] | None:
    """The same training, with each image replaced by what the head gets of it and of its mirror
    image. None unless those are all that the steps show, and storing them saves time and fits."""
    card, changes = runner.card, recipe.augmentation
    if not (recipe.freeze_backbone and isinstance(changes, Augmentation)):
        return None
    if changes.crop != "none" or changes.cutout or recipe.transforms:
        return None
    sides = [False] if changes.flip == "none" else [False, True]
    image = jax.ShapeDtypeStruct((1, *card.preprocessing.image_shape), jnp.uint8)
    taps = jax.eval_shape(functools.partial(_head_inputs, card), variables, image)
    layout = tuple((tap.name, tap.value.shape[-1], tap.stride) for tap in taps)
    views, width = len(sides) * len(split), sum(channels for _, channels, _ in layout)
    if views >= recipe.steps * recipe.batch_size or cluster.largest(4 * views * width > room)[0]:
        return None
    features = [_run(runner, _side_by_side, variables, split.images, mirror) for mirror in sides]
    head = HeadAlone(card.model.bind({}).readout.clone(name=None), layout)
    return (
        dataclasses.replace(recipe, model=head, augmentation=ChosenSide(changes)),
        Split(np.stack(features, axis=1), split.labels),
    )


class HeadAlone(nn.Module):
    """Takes the pooled taps side by side. `layout` has each one's name, channels and stride."""

    readout: FCMHead
    layout: tuple[tuple[str, int, int], ...]

    def __call__(self, features: Array, *, train: bool, freeze_backbone: bool) -> Logits:
        names, channels, strides = zip(*self.layout, strict=True)
        values = jnp.split(features, np.cumsum(channels)[:-1], axis=1)
        return self.readout(list(map(Tap, names, values, strides, strict=True)), train=train)


@dataclass(frozen=True)
class ChosenSide:
    """Picks the features of the side that `augmentation` would have shown."""

    augmentation: Augmentation

    def __call__(self, key: Array, features: Array, alternating: Array) -> Array:
        mirrored = self.augmentation.mirrored(key, alternating)
        return jnp.where(mirrored[:, None], features[:, -1], features[:, 0])


def _run(
    runner: Runner,
    forward: scoring.Forward,
    variables: Variables,
    images: Images,
    mirror: bool = False,
) -> np.ndarray:
    batches = (x[:, :, ::-1] if mirror else x for x in scoring.in_batches(images, runner.size))
    results = runner.run(runner.place(variables), batches, forward)
    count = -(-len(images) // runner.size)
    return np.concatenate(list(track(results, "Running the backbone", count)))


def _classifier_input(card: Card, variables: Variables, images: Pixels) -> Array:
    with intercept(nn.Dense, lambda _, __, pooled: pooled):
        return scoring.forward(card, variables, images)


def _head_inputs(card: Card, variables: Variables, images: Pixels) -> list[Tap]:
    return card.model.apply(  # type: ignore[return-value]
        variables, card.preprocessing(images), train=False, method="head_inputs"
    )


def _side_by_side(card: Card, variables: Variables, images: Pixels) -> Array:
    taps = _head_inputs(card, variables, images)
    return jnp.concatenate([pool(tap.value, tap.stride) for tap in taps], axis=1)
