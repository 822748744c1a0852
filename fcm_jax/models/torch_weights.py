"""Load PyTorch ResNet weights without importing PyTorch."""

import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax.models.network import Network, variable_shapes
from fcm_jax.models.resnet import ResNet

# From our module paths to torchvision's.
_MODULES = (
    (r"stem\.conv", lambda m: "conv1"),
    (r"stem\.norm", lambda m: "bn1"),
    (r"stage(\d+)_unit(\d+)\.layer(\d)\.conv", lambda m: f"{_unit(m)}.conv{m[3]}"),
    (r"stage(\d+)_unit(\d+)\.layer(\d)\.norm", lambda m: f"{_unit(m)}.bn{m[3]}"),
    (r"stage(\d+)_unit(\d+)\.shortcut_conv", lambda m: f"{_unit(m)}.downsample.0"),
    (r"stage(\d+)_unit(\d+)\.shortcut_norm", lambda m: f"{_unit(m)}.downsample.1"),
    (r"readout\.classifier", lambda m: "fc"),
)
_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_AXES = {4: (2, 3, 1, 0), 2: (1, 0)}


def from_torch(model: Network, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a PyTorch ResNet's weights, with torchvision, timm or CIFAR-style names.

    Args:
        model: A ResNet of He's units, such as "resnet20" or "resnet50".
        state_dict: Arrays or tensors by name, with or without a "module." prefix.

    Returns:
        The variables for `model`.

    Raises:
        ValueError: Naming every entry that is missing, extra or of the wrong shape.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> from_torch(create_model("resnet20"), {})  # doctest: +ELLIPSIS
        Traceback (most recent call last):
        ValueError: ...missing: conv1.weight...
    """
    if not isinstance(model, ResNet) or model.unit != "he":
        raise ValueError("from_torch loads ResNets with He's units, such as resnet20 or resnet50")
    arrays = canonical_entries(state_dict)
    stem = arrays.get("conv1.weight")
    channels = stem.shape[1] if stem is not None and stem.ndim == 4 else 3
    shapes = variable_shapes(model, (32, 32, channels))

    variables, problems = {}, []
    for path, like in flatten_dict(shapes).items():
        name = _torch_name(path)
        if (array := arrays.pop(name, None)) is None:
            problems.append(f"missing: {name}")
            continue
        axes = _AXES.get(like.ndim, (0,))
        expected = tuple(like.shape[axes.index(axis)] for axis in range(like.ndim))
        if array.shape == expected:
            variables[path] = jnp.asarray(array.transpose(axes), jnp.float32)
        else:
            problems.append(f"wrong shape: {name} is {array.shape}, not {expected}")
    problems += [f"unexpected: {name}" for name in arrays]
    if problems:
        raise ValueError("the weights do not fit the model:\n  " + "\n  ".join(problems))
    return unflatten_dict(variables)


def canonical_entries(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Arrays under torchvision's names, whichever wrapper or CIFAR code base saved them."""
    entries = {}
    for name, value in state_dict.get("state_dict", state_dict).items():
        name = re.sub(r"^(module\.|_orig_mod\.)+", "", name)
        name = re.sub(r"^linear\.", "fc.", name).replace(".shortcut.", ".downsample.")
        if not name.endswith("num_batches_tracked"):
            is_tensor = hasattr(value, "detach")
            entries[name] = value.detach().cpu().float().numpy() if is_tensor else value
    return entries


def _unit(match: re.Match[str]) -> str:
    return f"layer{match[1]}.{int(match[2]) - 1}"


def _torch_name(path: tuple[str, ...]) -> str:
    module = ".".join(path[1:-1])
    for pattern, rename in _MODULES:
        if match := re.fullmatch(pattern, module):
            module = rename(match)
            break
    return f"{module}.{_LEAVES.get(path[-1], path[-1])}"
