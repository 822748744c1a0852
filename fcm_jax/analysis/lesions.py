"""What each tap and each unit adds to a network's answers, in inference mode."""

import functools
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fcm_jax._io.tables import Row, Table
from fcm_jax.analysis.comparison import without_remat
from fcm_jax.analysis.labels import checked_labels
from fcm_jax.models import Network, ResNet
from fcm_jax.models.head import contribution
from fcm_jax.models.layers import ConvLayer
from fcm_jax.models.probing import intercept, intercept_layers, layer_name
from fcm_jax.models.types import Variables
from fcm_jax.models.units import Unit, pad_shortcut

BATCH_SIZE = 128
OFFSET = "offset"


def tap_shares(model: Network, variables: Variables, images: Array) -> Table:
    """Each tap's share of how the logits vary over `images`. The shares add up to 1.

    The logits are a sum of one term per tap. A share is the covariance of a term with the logits,
    over their variance, so it is negative for a tap that pulls against the rest.
    """
    terms = _logit_terms(model, variables, images)
    del terms[OFFSET]
    centred = {name: _centre(term.astype(np.float64)) for name, term in terms.items()}
    total = np.sum(list(centred.values()), axis=0)
    return [
        {"depth": depth, "tap": name, "share": float((term * total).sum() / (total**2).sum())}
        for depth, (name, term) in enumerate(centred.items(), 1)
    ]


def lesions(model: Network, variables: Variables, images: Array, labels: Array) -> Table:
    """Accuracy when intact, and without one tap, one stage's taps, or one unit (Veit et al. 2016).

    Removing a tap also removes its mean, which biases every answer the same way.
    `recentred_accuracy` puts the mean logits back, and so shows what information was lost.
    """
    labels = checked_labels(labels, len(images), model.num_classes)
    terms = _logit_terms(model, variables, images)
    intact = sum(terms.values())

    def row(kind: str, name: str, logits: Any) -> Row:
        recentred = logits - logits.mean(0) + np.mean(intact, 0)
        plain, fair = (
            float((x.argmax(1) == np.asarray(labels)).mean()) for x in (logits, recentred)
        )
        return {"removed": kind, "name": name, "accuracy": plain, "recentred_accuracy": fair}

    taps = [name for name in terms if name != OFFSET]
    rows = [row("nothing", "", intact)]
    if len(taps) > 1:
        rows += [row("tap", tap, intact - terms[tap]) for tap in taps]
        for stage in dict.fromkeys(tap.partition("_")[0] for tap in taps if "_" in tap):
            of_stage = sum(terms[tap] for tap in taps if tap.startswith(f"{stage}_"))
            rows.append(row("stage", stage, intact - of_stage))
    for index, unit in enumerate(_unit_names(model)):
        rows.append(row("unit", unit, sum(_logit_terms(model, variables, images, index).values())))
    return rows


def _centre(logits: np.ndarray) -> np.ndarray:
    """Without what all images share, and what all classes share and softmax ignores."""
    logits = logits - logits.mean(0)
    return logits - logits.mean(1, keepdims=True)


def _unit_names(model: Network) -> list[str]:
    return model.unit_names() if isinstance(model, ResNet) else []


def _logit_terms(
    model: Network, variables: Variables, images: Array, removed_unit: int = -1
) -> dict[str, np.ndarray]:
    """Terms that add up to the logits: one for each tap, and the head's constant."""
    size = min(BATCH_SIZE, len(images))
    padded = np.pad(images, [(0, -len(images) % size), (0, 0), (0, 0), (0, 0)])
    model, variables = without_remat(model), jax.device_put(variables)
    batches = [
        _batch_terms(model, variables, x, removed_unit)
        for x in np.split(padded, len(padded) // size)
    ]
    return {name: np.concatenate([b[name] for b in batches])[: len(images)] for name in batches[0]}


@functools.partial(jax.jit, static_argnums=0)
def _batch_terms(model: Network, variables: Variables, images: Array, removed_unit: Array) -> Any:
    """`removed_unit` is traced, so that one compilation serves a whole sweep."""
    kept = {name: removed_unit != index for index, name in enumerate(_unit_names(model))}

    def at_layer(layer: ConvLayer, call: Any, x: Array) -> Array:
        return jnp.where(kept.get(layer.path[0], True), call(x), 0)

    def at_unit(unit: Unit, call: Any, x: Array) -> Any:
        output, activations = call(x)
        if unit.shortcut == "none":  # Its input has no other way past.
            output = jnp.where(
                kept[layer_name(unit)], output, pad_shortcut(x, unit.width, unit.stride)
            )
        return output, activations

    def split_logits(network: Network) -> OrderedDict[str, Array]:
        taps, projections = network.readout.connect(network.head_inputs(images, train=False))
        pooled = {tap.name: contribution(tap, projections) for tap in taps}
        classify = functools.partial(network.readout.classify, train=False)
        offset = classify(jnp.zeros_like(pooled[taps[-1].name]))
        return OrderedDict(
            {name: classify(x) - offset for name, x in pooled.items()} | {OFFSET: offset}
        )

    with intercept_layers(at_layer), intercept(Unit, at_unit):
        return model.apply(variables, method=split_logits)
