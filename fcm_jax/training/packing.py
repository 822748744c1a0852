"""Join a state's hundreds of small arrays into a few, for the length of a call.

A GPU starts a kernel for each array that a step updates, and the start takes longer than the
update. Packed arrays keep their rank, so a rule that treats kernels and biases apart still can.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fcm_jax.models.types import Variables


def pays_on(device: jax.Device) -> bool:
    """A CPU would only get the copying."""
    return device.platform != "cpu"


class Packing:
    """Packs whatever has the form of `variables`' weights or statistics, at any depth of a tree."""

    def __init__(self, variables: Variables, enabled: bool = True) -> None:
        collections = ("params", "batch_stats") if enabled else ()
        self._layouts = [
            _Layout(name, variables[name]) for name in collections if name in variables
        ]

    def pack[T](self, tree: T) -> T:
        for layout in self._layouts:
            tree = _wherever(layout.structure, layout.pack, tree)
        return tree

    def unpack[T](self, tree: T) -> T:
        for layout in self._layouts:
            tree = _wherever(
                jax.tree.structure(dict.fromkeys(layout.groups, 0)), layout.unpack, tree
            )
        return tree


class _Layout:
    """Arrays that differ only in their first axis are joined along it."""

    def __init__(self, name: str, like: Any) -> None:
        self._leaves = jax.tree.leaves(like)
        self.structure: Any = jax.tree.structure(like)
        self.groups: dict[str, list[int]] = {}
        for index, leaf in enumerate(self._leaves):
            kind = leaf.shape[1:] if leaf.ndim else index
            self.groups.setdefault(f"{name} {leaf.dtype} {kind}", []).append(index)

    def pack(self, tree: Any) -> dict[str, Array]:
        leaves = jax.tree.leaves(tree)
        return {
            key: jnp.concatenate([jnp.atleast_1d(leaves[index]) for index in group])
            for key, group in self.groups.items()
        }

    def unpack(self, packed: dict[str, Array]) -> Any:
        leaves = list(self._leaves)
        for key, group in self.groups.items():
            ends = np.cumsum([len(leaves[index]) for index in group[:-1]], dtype=int)
            for index, part in zip(group, jnp.split(packed[key], ends), strict=True):
                leaves[index] = part.reshape(leaves[index].shape)
        return self.structure.unflatten(leaves)


def _wherever[T](structure: Any, change: Callable[[Any], Any], tree: T) -> T:
    def fits(part: Any) -> bool:
        return jax.tree.structure(part) == structure

    return jax.tree.map(lambda part: change(part) if fits(part) else part, tree, is_leaf=fits)
