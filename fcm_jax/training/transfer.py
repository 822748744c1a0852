"""Carry trained weights over to a network that is to be fine-tuned."""

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax.errors import InputError
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card
from fcm_jax.runs.weights import Trained

type Flat = dict[tuple[str, ...], jax.Array]


def transfer(source: Trained, target: Card, seed: int) -> Variables:
    """The target's variables: what is `carried_over`, and fresh values for the rest."""
    kept = carried_over(source, target)

    def the_rest() -> Flat:
        return {k: v for k, v in flatten_dict(target.initialize(seed)).items() if k not in kept}

    # Under `jit`, the backbone's millions of random numbers are never drawn.
    return unflatten_dict(kept | jax.jit(the_rest)())


def carried_over(source: Trained, target: Card) -> Flat:
    """The source's whole backbone, and what fits of its head.

    The classifier carries over only if the classes are the same.
    """
    old, new = flatten_dict(source.variables), flatten_dict(target.shapes())

    def backbone(flat: Flat) -> set[tuple[str, tuple[int, ...]]]:
        return {("/".join(k[1:]), v.shape) for k, v in flat.items() if k[1] != "readout"}

    if misfits := sorted({name for name, _ in backbone(old) ^ backbone(new)}):
        raise InputError(
            f"the weights are for {source.card.label} and do not fit {target.label} as "
            f"configured: {len(misfits)} arrays differ, such as {misfits[0]}"
        )
    if source.card.class_names != target.class_names:
        old = {key: array for key, array in old.items() if "classifier" not in key}
    return {key: old[key] for key in new if key in old and old[key].shape == new[key].shape}
