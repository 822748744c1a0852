"""Networks by name."""

import difflib
import inspect
from functools import partial
from typing import Any

from fcm_jax.models.densenet import DenseNet
from fcm_jax.models.inception import InceptionResNetV2, InceptionV3
from fcm_jax.models.network import Network
from fcm_jax.models.resnet import ResNet


def _cifar(depth: int, **fields: Any) -> partial[Any]:
    return partial(ResNet, units=((depth - 2) // 6,) * 3, **fields)


_fcm = partial(_cifar, unit="fcm", downsample="last", head="fcm", head_norm=True)
_imagenet = partial(ResNet, stem="imagenet", stem_width=64, shortcut="projection")
_basic = partial(_imagenet, widths=(64, 128, 256, 512))
_bottleneck = partial(_imagenet, widths=(256, 512, 1024, 2048), bottleneck=True)

_MODELS: dict[str, partial[Any]] = {
    **{f"fcm_resnet{depth}": _fcm(depth) for depth in (20, 32, 44, 56)},
    "fcm_resnet110": _fcm(110, widths=(64, 128, 256)),
    **{f"resnet{depth}": _cifar(depth) for depth in (20, 32, 44, 56, 110, 1202)},
    **{f"plain{depth}": _cifar(depth, shortcut="none") for depth in (20, 32, 44, 56, 110)},
    "resnet18": partial(_basic, units=(2, 2, 2, 2)),
    "resnet34": partial(_basic, units=(3, 4, 6, 3)),
    "resnet50": partial(_bottleneck, units=(3, 4, 6, 3)),
    "resnet101": partial(_bottleneck, units=(3, 4, 23, 3)),
    "resnet152": partial(_bottleneck, units=(3, 8, 36, 3)),
    "plain18": partial(_basic, units=(2, 2, 2, 2), shortcut="none"),
    "plain34": partial(_basic, units=(3, 4, 6, 3), shortcut="none"),
    "resnext50_32x4d": partial(_bottleneck, units=(3, 4, 6, 3), groups=32, inner_scale=2),
    "wrn28_10": partial(
        ResNet,
        units=(4, 4, 4),
        widths=(160, 320, 640),
        stem_width=16,
        unit="preact",
        shortcut="projection",
    ),
    "inception_v3": partial(InceptionV3),
    "inception_resnet_v2": partial(InceptionResNetV2),
    "densenet121": partial(DenseNet, units=(6, 12, 24, 16)),
}


def list_models() -> list[str]:
    """Give the names that `create_model` takes.

    Examples:
        >>> list_models()[:2]
        ['fcm_resnet20', 'fcm_resnet32']
    """
    return list(_MODELS)


def create_model(name: str, *, num_classes: int = 10, **fields: Any) -> Network:
    """Build a network by name.

    The `fcm_` networks are those of Li and Zhang (2020), and `resnet` and `plain` those of
    [He et al. (2016)](https://arxiv.org/abs/1512.03385).

    Args:
        name: One of `list_models()`.
        num_classes: The number of logits.
        **fields: Other values for its fields; see `Network` and `ResNet`.

    Returns:
        A linen module that is called as `model(images, train=...)`.

    Raises:
        ValueError: If the name, a field or a field's value is unknown.

    Examples:
        >>> create_model("fcm_resnet56", num_classes=100, head="last").units
        (9, 9, 9)
    """
    if name not in _MODELS:
        nearest = difflib.get_close_matches(name.lower(), _MODELS) or list_models()
        raise ValueError(f"unknown model {name!r}. Did you mean {', '.join(nearest)}?")
    build = _MODELS[name]
    known = inspect.signature(build).parameters.keys() - {"name", "parent"}
    if unknown := sorted(fields.keys() - known):
        raise ValueError(
            f"{name} has no option {', '.join(unknown)}. It has: {', '.join(sorted(known))}"
        )
    # Tuples keep the module hashable, so that it can be a static argument of `jit`.
    fields = {
        key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()
    }
    return build(num_classes=num_classes, **fields)
