"""InceptionV3 and Inception-ResNet-V2 (Szegedy et al. 2016, 2017), as Keras defines them."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from fcm_jax.models.layers import ConvLayer
from fcm_jax.models.network import Activations, WatchedNetwork
from fcm_jax.ops.pool import max_pool
from fcm_jax.ops.reference import relu


@dataclass(frozen=True)
class C:
    """A conv, BatchNorm and ReLU."""

    features: int
    rows: int = 1
    columns: int | None = None
    stride: int = 1
    padding: Literal["same", "valid"] = "same"


# A tuple runs its steps in turn. Inside it, a `Fork` runs its branches side by side.
type Path = tuple[C | Fork | Callable[[Array], Array], ...]


@dataclass(frozen=True, init=False)
class Fork:
    branches: tuple[Path, ...]

    def __init__(self, *branches: Path) -> None:
        object.__setattr__(self, "branches", branches)


def halve(features: int) -> C:
    return C(features, 3, stride=2, padding="valid")


def average(x: Array) -> Array:
    """Like TensorFlow's pool, this leaves the padding out of the count."""
    return nn.avg_pool(
        x, window_shape=(3, 3), strides=(1, 1), padding="SAME", count_include_pad=False
    ).astype(x.dtype)


class Block(nn.Module):
    """Runs `steps`. With a `residual_scale`, the result is projected, scaled and added to `x`."""

    steps: Path
    residual_scale: float | None = None
    final_relu: bool = True

    @nn.compact
    def __call__(self, x: Array, *, train: bool) -> Array:
        layers: list[ConvLayer] = []

        def run(path: Path, x: Array) -> Array:
            for step in path:
                if isinstance(step, Fork):
                    x = jnp.concatenate([run(branch, x) for branch in step.branches], -1)
                elif isinstance(step, C):
                    layer = ConvLayer(
                        step.features,
                        (step.rows, step.columns or step.rows),
                        step.stride,
                        step.padding,
                        use_scale=False,
                        epsilon=1e-3,
                        name=f"layer{len(layers) + 1}",
                    )
                    layers.append(layer)
                    x = layer(x, train=train)
                else:
                    x = step(x)
            return x

        y = run(self.steps, x)
        if self.residual_scale is None:
            return y
        up = ConvLayer(x.shape[-1], (1, 1), norm=False, relu=False, name="up")
        y = x + self.residual_scale * up(y, train=train)
        return relu(y) if self.final_relu else y


STEM: Path = (
    *(halve(32), C(32, 3, padding="valid"), C(64, 3), max_pool),
    *(C(80), C(192, 3, padding="valid"), max_pool),
)


def _grid35(direct: int, pooled: int) -> Fork:
    return Fork((C(direct),), (C(48), C(64, 5)), (C(64), C(96, 3), C(96, 3)), (average, C(pooled)))


def _grid17(inner: int) -> Fork:
    return Fork(
        (C(192),),
        (C(inner), C(inner, 1, 7), C(192, 7, 1)),
        (C(inner), C(inner, 7, 1), C(inner, 1, 7), C(inner, 7, 1), C(192, 1, 7)),
        (average, C(192)),
    )


def _run_stages(x: Array, stages: dict[str, list[dict]], train: bool) -> Activations:
    outputs = OrderedDict()
    for stage, blocks in stages.items():
        for number, fields in enumerate(blocks, 1):
            x = Block(**fields, name=f"{stage}_block{number}")(x, train=train)
        outputs[stage] = x
    return Activations(outputs, taps=[])


def _plain(*forks: Fork) -> list[dict]:
    return [{"steps": (fork,)} for fork in forks]


def _residual(count: int, scale: float, *branches: Path) -> list[dict]:
    return [{"steps": (Fork(*branches),), "residual_scale": scale}] * count


class InceptionV3(WatchedNetwork, kw_only=True):
    """Without the auxiliary classifier."""

    min_size: ClassVar[int] = 75

    @nn.compact
    def backbone(self, x: Array, *, train: bool) -> Activations:
        to17 = Fork((halve(384),), (C(64), C(96, 3), halve(96)), (max_pool,))
        to8 = Fork(
            (C(192), halve(320)), (C(192), C(192, 1, 7), C(192, 7, 1), halve(192)), (max_pool,)
        )
        cross = Fork((C(384, 1, 3),), (C(384, 3, 1),))
        grid8 = Fork((C(320),), (C(384), cross), (C(448), C(384, 3), cross), (average, C(192)))
        stages = {
            "stem": [{"steps": STEM}],
            "stage1": _plain(_grid35(64, 32), _grid35(64, 64), _grid35(64, 64)),
            "stage2": _plain(to17, _grid17(128), _grid17(160), _grid17(160), _grid17(192)),
            "stage3": _plain(to8, grid8, grid8),
        }
        return _run_stages(x, stages, train)


class InceptionResNetV2(WatchedNetwork, kw_only=True):
    min_size: ClassVar[int] = 75

    @nn.compact
    def backbone(self, x: Array, *, train: bool) -> Activations:
        to17 = Fork((halve(384),), (C(256), C(256, 3), halve(384)), (max_pool,))
        to8 = Fork(
            (C(256), halve(384)), (C(256), halve(288)), (C(256), C(288, 3), halve(320)), (max_pool,)
        )
        grid35 = _residual(10, 0.17, (C(32),), (C(32), C(32, 3)), (C(32), C(48, 3), C(64, 3)))
        grid17 = _residual(20, 0.1, (C(192),), (C(128), C(160, 1, 7), C(192, 7, 1)))
        grid8 = _residual(9, 0.2, (C(192),), (C(192), C(224, 1, 3), C(256, 3, 1)))
        last = grid8[0] | {"residual_scale": 1.0, "final_relu": False}
        stages = {
            "stem": [{"steps": STEM}],
            "stage1": [*_plain(_grid35(96, 64)), *grid35],
            "stage2": [*_plain(to17), *grid17],
            "stage3": [*_plain(to8), *grid8, last],
            "final": [{"steps": (C(1536),)}],
        }
        return _run_stages(x, stages, train)
