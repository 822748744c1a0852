"""Carry trained weights over to a network that is to be fine-tuned."""

from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax.errors import InputError
from fcm_jax.models.types import Variables
from fcm_jax.runs.weights import Trained


def transfer(source: Trained, target: Trained) -> Variables:
    """The target's variables, with the source's whole backbone and what fits of its head.

    The classifier carries over only if the classes are the same.
    """
    old, new = (flatten_dict(trained.variables) for trained in (source, target))

    def backbone(flat: dict) -> set[tuple[str, tuple[int, ...]]]:
        return {("/".join(k[1:]), v.shape) for k, v in flat.items() if k[1] != "readout"}

    if misfits := sorted({name for name, _ in backbone(old) ^ backbone(new)}):
        raise InputError(
            f"the weights are for {source.card.label} and do not fit {target.card.label} as "
            f"configured: {len(misfits)} arrays differ, such as {misfits[0]}"
        )
    if source.card.class_names != target.card.class_names:
        old = {key: array for key, array in old.items() if "classifier" not in key}
    kept = {key: old[key] for key in new.keys() & old.keys() if old[key].shape == new[key].shape}
    return unflatten_dict(new | kept)
