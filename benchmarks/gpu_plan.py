"""python -m benchmarks.gpu_plan: compile for GPUs that are not there, and count the work.

It needs JAX's CUDA plugin, but no card and no driver. Nothing runs, so nothing here is a time.
"""

import json
import math
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import tyro

from benchmarks.cards import CARDS
from benchmarks.cases import Case
from benchmarks.ours import plan_for
from fcm_jax._io.tables import Row, markdown
from fcm_jax.config import Config
from fcm_jax.inference import scoring
from fcm_jax.models import plain_convolutions
from fcm_jax.runtime import devices
from fcm_jax.runtime.compiler_options import options_for, step_options_for
from fcm_jax.training import feeds, steps

# Autotuning needs a card, and without it XLA would not give fused convolutions to cuDNN.
WITHOUT_A_CARD = {"xla_gpu_autotune_level": 0, "xla_gpu_experimental_enable_conv_fusion": False}
JAX_MEMORY_SHARE = 0.75
FREE_OPERATIONS = ("parameter", "get-tuple-element", "tuple", "bitcast", "constant")
IMAGES_ON_THE_CARD = 4096


class Target(NamedTuple):
    program: Literal["train", "score"]
    card: str
    count: int = 1
    model: str = "fcm_resnet56"


ALL = (
    Target("train", "titan-xp", model="fcm_resnet110"),
    *(
        Target(program, card, count)
        for card, count in (("t4", 1), ("a100", 1), ("h100", 8))
        for program in ("score", "train")
    ),
    Target("score", "h100"),
    Target("train", "h100"),
)


@dataclass(frozen=True)
class Options:
    """Compile the trainer's step at batch 128 on 32 pixels. Fails if it would not fit."""

    card: Literal["titan-xp", "t4", "a100", "h100"] = "h100"
    count: int = 1
    """How many such cards share the batch."""
    model: str = "fcm_resnet56"
    all: bool = False
    """Training and scoring for each card, for eight of them, and at depth 110."""
    json: bool = False
    """A line of JSON for each program, in place of a table."""


def measure(target: Target) -> Row:
    card = CARDS[target.card]
    precision = "bfloat16" if card.capability >= devices.AMPERE else "float32"
    choose = step_options_for if target.program == "train" else options_for
    options = WITHOUT_A_CARD | choose(Config(), card.devices(target.count))
    # A real card never gets the CPU's kernels, but this process has only a CPU.
    with plain_convolutions(), tempfile.TemporaryDirectory() as dump:
        program = _lowered(target, precision).compile(options | {"xla_dump_to": dump})
        [thunks] = Path(dump).glob("*thunk_sequence_after_thunk_passes*")
        graphs = len(re.findall(r"kCommandBuffer", thunks.read_text()))
    memory = program.memory_analysis()
    needed = memory.temp_size_in_bytes + memory.argument_size_in_bytes
    needed += memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        **target._asdict(),
        "precision": precision if target.program == "train" else "float32",
        **count_launches(program.as_text()),
        "graphs": graphs,
        "memory": needed,
        "fits": needed <= JAX_MEMORY_SHARE * card.memory_gib * 2**30,
    }


def _lowered(target: Target, precision: str) -> jax.stages.Lowered:
    plan = plan_for(Case(target.model), {"precision": precision})
    recipe, shape = plan.recipe(), plan.card.preprocessing.image_shape
    sharding = devices.batch_sharding(recipe.batch_size, CARDS[target.card].devices(target.count))
    everywhere = devices.replicated(sharding)

    def there(tree: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), tree
        )

    if target.program == "score":
        images = jax.ShapeDtypeStruct((recipe.batch_size, *shape), np.uint8, sharding=sharding)
        forward = jax.jit(scoring.forward, static_argnums=0, out_shardings=everywhere)
        return forward.lower(plan.card, there(plan.card.shapes()), images)
    state = jax.eval_shape(lambda v: steps.initial_state(recipe, v, 0), plan.card.shapes())
    data = np.empty((IMAGES_ON_THE_CARD, *shape), np.uint8), np.empty(IMAGES_ON_THE_CARD, np.int32)
    arguments = there((state, *data, np.float32(0), np.int32(0)))
    return feeds.resident_step(sharding).lower(recipe, sharding, *arguments)


def count_launches(program: str) -> dict[str, int]:
    """In the computation with the most kernels, which for training is the loop's body.

    An operand counts whole, even if a kernel reads a part of it or finds it in cache.
    """
    computations = re.split(r"\n(?=\S)", program)
    body = max(
        computations, key=lambda text: text.count("custom_call_target") + text.count(" fusion(")
    )
    sizes, launches, moved, exchanges = {}, 0, 0, 0
    line = r"^\s+(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\(([^)]*)"
    for name, shape, operation, operands in re.findall(line, body, re.MULTILINE):
        sizes[name] = _bytes_of(shape)
        if operation not in FREE_OPERATIONS:
            launches += 1
            moved += sizes[name] + sum(sizes[x] for x in re.findall(r"%[\w.-]+", operands))
            exchanges += bool(re.match(r"%all-(reduce|gather|to-all)(?!-done)", name))
    return {"launches": launches, "bytes": moved, "exchanges": exchanges}


def _bytes_of(shape: str) -> int:
    arrays = re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shape)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, filter(None, sides.split(","))))
        for bits, sides in arrays
    )


def main(options: Options) -> None:
    jax.config.update("jax_platforms", "cpu")
    try:
        CARDS["h100"].devices(1)
    except (RuntimeError, NotImplementedError) as error:
        sys.exit(f"This needs JAX's CUDA plugin: pip install -r requirements.txt ({error})")
    rows = []
    for target in (
        ALL if options.all else [Target("train", options.card, options.count, options.model)]
    ):
        rows.append(measure(target))
        if options.json:
            print(json.dumps(rows[-1]), flush=True)
    if not options.json:
        print(f"Compiled with JAX {jax.__version__}, not measured.\n")
        print(markdown(list(map(_in_gb, rows))))
    if not all(row["fits"] for row in rows):
        sys.exit("A program does not fit in the share of its card that JAX takes.")


def _in_gb(row: Row) -> Row:
    sized = ("bytes", "memory")
    return {
        k + ", GB" * (k in sized): round(v / 1e9, 2) if k in sized else v for k, v in row.items()
    }


if __name__ == "__main__":
    main(tyro.cli(Options))
