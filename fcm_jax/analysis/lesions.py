"""What each tap and each unit adds to a network's answers, in inference mode."""

import functools
import re
from collections import OrderedDict
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fcm_jax._io.tables import Row, Table
from fcm_jax.analysis.comparison import without_remat
from fcm_jax.analysis.labels import checked_labels
from fcm_jax.analysis.subject import Subject
from fcm_jax.errors import InputError
from fcm_jax.models import FCMHead, ResNet, Tap
from fcm_jax.models.head import contribution
from fcm_jax.models.probing import intercept, layer_name
from fcm_jax.models.types import Images, Labels, Variables
from fcm_jax.models.units import Unit, pad_shortcut
from fcm_jax.models.watching import Watch

BATCH_SIZE = 128
OFFSET = "offset"


def tap_shares(model: nn.Module, variables: Variables, images: Images) -> Table:
    """Measure each tap's share of how the logits vary over `images`, in inference mode.

    The logits are a sum of one term for each tap. A share is the covariance of a term with the
    logits, over their variance. The shares add up to 1, and one that pulls against the rest is
    negative.

    Args:
        model: Any linen module that ends in an `FCMHead`, such as one from `with_fcm_head`.
        variables: Its variables. For an untrained network, `calibrate` them first.
        images: The model's float input.

    Returns:
        A dict for each tap, with its `depth`, its name as `tap`, and its `share`.

    Raises:
        InputError: If the model has no such head, or there is only one image.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> model = create_model("fcm_resnet20", units=(1,), widths=(4,))
        >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
        >>> variables = model.init(jax.random.key(1), images, train=False)
        >>> [row["tap"] for row in tap_shares(model, variables, images)]
        ['stem', 'stage1_unit1.layer1', 'stage1_unit1.layer2', 'output']
    """
    if len(images) < 2:
        raise InputError("tap_shares needs at least two images, as it measures how logits vary")
    terms = _logit_terms(model, variables, images)
    del terms[OFFSET]
    centred = {name: _centre(term.astype(np.float64)) for name, term in terms.items()}
    total = np.sum(list(centred.values()), axis=0)
    return [
        {"depth": depth, "tap": name, "share": float((term * total).sum() / (total**2).sum())}
        for depth, (name, term) in enumerate(centred.items(), 1)
    ]


def lesions(model: nn.Module, variables: Variables, images: Images, labels: Labels) -> Table:
    """Measure the accuracy when intact, and without one tap, one stage's taps, or one unit.

    Removing units follows [Veit et al. (2016)](https://arxiv.org/abs/1605.06431), and applies to
    our ResNets. Removing a tap also removes its mean, which biases every answer the same way.
    `recentred_accuracy` puts the mean logits back, and so shows what information was lost.

    Args:
        model: Any linen module that ends in an `FCMHead`.
        variables: Its variables.
        images: The model's float input.
        labels: A class number for each image.

    Returns:
        A dict for each lesion: what was `removed`, its `name`, the two accuracies as fractions,
        and the number of `examples`.

    Raises:
        InputError: If the labels do not fit, or the model has no such head.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> model = create_model("fcm_resnet20", units=(1,), widths=(4,))
        >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
        >>> variables = model.init(jax.random.key(1), images, train=False)
        >>> [row["removed"] for row in lesions(model, variables, images, jnp.arange(4))]
        ['nothing', 'tap', 'tap', 'tap', 'tap', 'stage', 'unit']
    """
    labels = checked_labels(
        labels, len(images), Subject(model, False).classes(variables, images[:2])
    )
    terms = _logit_terms(model, variables, images)
    intact = sum(terms.values())

    def row(kind: str, name: str, logits: Any) -> Row:
        recentred = logits - logits.mean(0) + np.mean(intact, 0)
        plain, fair = (
            float((x.argmax(1) == np.asarray(labels)).mean()) for x in (logits, recentred)
        )
        scores = {"accuracy": plain, "recentred_accuracy": fair}
        return {"removed": kind, "name": name, **scores, "examples": len(logits)}

    taps = [name for name in terms if name != OFFSET]
    rows = [row("nothing", "", intact)]
    if len(taps) > 1:
        rows += [row("tap", tap, intact - terms[tap]) for tap in taps]
        for stage in dict.fromkeys(
            tap.partition("_")[0] for tap in taps if re.match(r"stage\d+_", tap)
        ):
            of_stage = sum(terms[tap] for tap in taps if tap.startswith(f"{stage}_"))
            rows.append(row("stage", stage, intact - of_stage))
    for index, unit in enumerate(_unit_names(model)):
        rows.append(row("unit", unit, sum(_logit_terms(model, variables, images, index).values())))
    return rows


def _centre(logits: np.ndarray) -> np.ndarray:
    """Without what all images share, and what all classes share and softmax ignores."""
    logits = logits - logits.mean(0)
    return logits - logits.mean(1, keepdims=True)


def _unit_names(model: nn.Module) -> list[str]:
    return model.unit_names() if isinstance(model, ResNet) else []


def _logit_terms(
    model: nn.Module, variables: Variables, images: Images, removed_unit: int = -1
) -> dict[str, np.ndarray]:
    """Terms that add up to the logits: one for each tap, and the head's constant."""
    size = min(BATCH_SIZE, len(images))
    padded = np.pad(images, [(0, -len(images) % size)] + [(0, 0)] * (images.ndim - 1))
    subject, variables = Subject(without_remat(model), False), jax.device_put(variables)
    batches = [
        _batch_terms(subject, variables, x, removed_unit)
        for x in np.split(padded, len(padded) // size)
    ]
    return {name: np.concatenate([b[name] for b in batches])[: len(images)] for name in batches[0]}


@functools.partial(jax.jit, static_argnums=0)
def _batch_terms(
    subject: Subject, variables: Variables, images: Images, removed_unit: Array
) -> OrderedDict[str, Array]:
    """`removed_unit` is traced, so that one compilation serves a whole sweep."""
    kept = {name: removed_unit != index for index, name in enumerate(_unit_names(subject.model))}
    terms = OrderedDict[str, Array]()

    def at_layer(name: str, x: Array) -> Array:
        return jnp.where(kept.get(name.partition(".")[0], True), x, 0)

    def at_unit(unit: Unit, call: Any, x: Array) -> tuple[Array, object]:
        output, layers = call(x)
        if unit.shortcut == "none" and kept:  # Its input has no other way past.
            past = pad_shortcut(x, unit.width, unit.stride)
            output = jnp.where(kept[layer_name(unit)], output, past)
        return output, layers

    def at_head(head: FCMHead, _: object, taps: list[Tap]) -> Array:
        taps, projections = head.connect(taps)
        pooled = {tap.name: contribution(tap, projections) for tap in taps}
        offset = head.classify(jnp.zeros_like(pooled[taps[-1].name]), train=False)
        terms.update({name: head.classify(x, train=False) - offset for name, x in pooled.items()})
        terms[OFFSET] = offset
        return sum(terms.values(), jnp.zeros(()))

    watch = Watch(None if kept else (), change=at_layer)
    with watch.running(), intercept(Unit, at_unit), intercept(FCMHead, at_head):
        subject.apply(variables, images)
    if not terms:
        raise InputError(
            f"{type(subject.model).__name__} has no FCMHead, so its logits are no sum over taps. "
            "Build it with with_fcm_head."
        )
    return terms
