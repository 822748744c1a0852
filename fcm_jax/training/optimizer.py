"""Update rules and their schedules."""

from collections.abc import Mapping

import jax
import optax
from jax import Array

from fcm_jax.config import OptimizerConfig

DEFAULT_RATES = {"momentum": 0.1, "adam": 1e-3, "adamw": 1e-3, "muon": 0.02}
MUON_ADAM_RATE_SHARE = 0.25


def make_schedule(config: OptimizerConfig, steps: int, peak: float | Array) -> optax.Schedule:
    """By update. `peak` may be traced, so that all rates share one compilation."""
    steps = max(steps // config.accumulate, 1)
    warmup = int(config.warmup_fraction * steps)
    remaining = steps - warmup
    match config.schedule:
        case "cosine":
            decay = optax.cosine_decay_schedule(1.0, remaining)
        case "linear":
            decay = optax.linear_schedule(1.0, 0, remaining)
        case "constant":
            decay = optax.constant_schedule(1.0)
        case "step":
            drops = (steps // 2, 3 * steps // 4)
            decay = optax.piecewise_constant_schedule(1.0, {at - warmup: 0.1 for at in drops})
    # Starting above zero keeps the first step from being wasted.
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(warmup, 1))
    shape = optax.join_schedules([rise, decay], [warmup])
    return lambda update: peak * shape(update)


def named_rule(config: OptimizerConfig, schedule: optax.Schedule) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(config.weight_decay, _is_kernel)
    match config.name:
        case "momentum":
            rule = optax.chain(decay, optax.sgd(schedule, config.momentum))
        case "adam":
            rule = optax.chain(decay, optax.adam(schedule, b1=config.momentum))
        case "adamw":
            rule = optax.adamw(
                schedule, config.momentum, weight_decay=config.weight_decay, mask=_is_kernel
            )
        case "muon":
            rule = optax.contrib.muon(
                schedule,
                beta=config.momentum,
                weight_decay=config.weight_decay,
                adam_learning_rate=lambda step: MUON_ADAM_RATE_SHARE * schedule(step),
                muon_weight_dimension_numbers=_conv_kernels_as_matrices,
            )
    return rule


def wrapped(
    rule: optax.GradientTransformation, config: OptimizerConfig, freeze_backbone: bool
) -> optax.GradientTransformation:
    """What applies to any rule, ours or the user's."""
    if config.clip_norm:
        rule = optax.chain(optax.clip_by_global_norm(config.clip_norm), rule)
    if freeze_backbone:
        # A zero gradient alone would still let weight decay through.
        rule = optax.partition({"head": rule, "backbone": optax.set_to_zero()}, _parts)
    if config.accumulate > 1:
        rule = optax.MultiSteps(rule, config.accumulate).gradient_transformation()
    return rule


def _is_kernel(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _parts(params: Mapping[str, object]) -> dict[str, str]:
    return {name: "head" if name == "readout" else "backbone" for name in params}


def _conv_kernels_as_matrices(params: optax.Params) -> optax.Params:
    matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    return jax.tree.map(lambda leaf: matrix if leaf.ndim == 4 else None, params)
