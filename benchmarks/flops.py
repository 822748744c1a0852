"""python -m benchmarks.flops FOLDER...: the arithmetic that stored runs took to train."""

import math
from pathlib import Path

import jax
import tyro

from fcm_jax._io.tables import markdown
from fcm_jax.config import Config
from fcm_jax.models import Network
from fcm_jax.models.network import variable_shapes
from fcm_jax.models.sizes import measure_size
from fcm_jax.studies.arms import collect

PASSES = 3  # Forward, and a gradient each for the inputs and the weights.
NEWTON_SCHULZ_ROUNDS = 5


def flops_per_step(model: Network, pixels: int, config: Config) -> int:
    """Two for each multiply-add of the convs, the head and Muon, on colour images."""
    flops = PASSES * int(config.batch_size) * measure_size(model, pixels)[1]
    if config.optimizer.name != "muon":
        return flops
    params = jax.tree.leaves(variable_shapes(model, (pixels, pixels, 3))["params"])
    return flops + sum(muon_flops(leaf.shape) for leaf in params if leaf.ndim == 4)


def muon_flops(kernel: tuple[int, ...]) -> int:
    """Each round takes A = XXᵀ, then AA, and then a product of that size with X."""
    short, long = sorted((math.prod(kernel[:-1]), kernel[-1]))
    return NEWTON_SCHULZ_ROUNDS * 2 * short**2 * (2 * long + short)


def main(folders: list[Path], /) -> None:
    """Print the PFLOP of one run of each run folder, or of each arm of a study."""
    rows = []
    for name, arm in collect(folders).items():
        for run in list(arm.runs.values())[:1]:
            card, summary = run.card(), run.summary()
            if summary and isinstance(card.model, Network):
                step = flops_per_step(card.model, card.preprocessing.input_size[0], run.config())
                steps = summary["steps"]
                rows.append({"run": name, "steps": steps, "PFLOP": f"{steps * step / 1e15:.3f}"})
    print(markdown(rows))


if __name__ == "__main__":
    tyro.cli(main)
