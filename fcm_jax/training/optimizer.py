"""Update rules and their schedules."""

from collections.abc import Mapping

import jax
import optax

from fcm_jax.config import OptimizerConfig

DEFAULT_RATES = {"momentum": 0.1, "adam": 1e-3, "muon": 0.02}
MUON_ADAM_RATE_SHARE = 0.25


def make_schedule(config: OptimizerConfig, steps: int) -> optax.Schedule:
    peak = config.learning_rate or DEFAULT_RATES[config.name]
    warmup = int(config.warmup_fraction * steps)
    remaining = steps - warmup
    match config.schedule:
        case "cosine":
            decay = optax.cosine_decay_schedule(peak, remaining)
        case "linear":
            decay = optax.linear_schedule(peak, 0, remaining)
        case "step":
            drops = (steps // 2, 3 * steps // 4)
            decay = optax.piecewise_constant_schedule(peak, {at - warmup: 0.1 for at in drops})
    # Starting above zero keeps the first step from being wasted.
    rise = optax.linear_schedule(peak / (warmup + 1), peak, max(warmup, 1))
    return optax.join_schedules([rise, decay], [warmup])


def make_optimizer(
    config: OptimizerConfig, steps: int, freeze_backbone: bool = False
) -> optax.GradientTransformation:
    schedule = make_schedule(config, steps)
    decay = optax.add_decayed_weights(config.weight_decay, _is_kernel)
    match config.name:
        case "momentum":
            rule = optax.chain(decay, optax.sgd(schedule, config.momentum))
        case "adam":
            rule = optax.chain(decay, optax.adam(schedule, b1=config.momentum))
        case "muon":
            rule = optax.contrib.muon(
                schedule,
                beta=config.momentum,
                weight_decay=config.weight_decay,
                adam_learning_rate=lambda step: MUON_ADAM_RATE_SHARE * schedule(step),
                muon_weight_dimension_numbers=_conv_kernels_as_matrices,
            )
    if freeze_backbone:
        # A zero gradient alone would still let weight decay through.
        return optax.partition({"head": rule, "backbone": optax.set_to_zero()}, _parts)
    return rule


def _is_kernel(params: optax.Params) -> optax.Params:
    return jax.tree.map(lambda leaf: leaf.ndim > 1, params)


def _parts(params: Mapping[str, object]) -> dict[str, str]:
    return {name: "head" if name == "readout" else "backbone" for name in params}


def _conv_kernels_as_matrices(params: optax.Params) -> optax.Params:
    matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
    return jax.tree.map(lambda leaf: matrix if leaf.ndim == 4 else None, params)
