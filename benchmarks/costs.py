"""python -m benchmarks.costs: what fcm-jax's own options cost, on CPU."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, Literal

import tyro

from benchmarks.cases import Case
from fcm_jax import Experiment


def in_turns(runs: dict[str, Callable[[], Any]], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    for name, (_, *seconds) in times.items():
        ratios = [a / b for a, b in zip(seconds, next(iter(times.values()))[1:], strict=True)]
        print(f"{name}: {statistics.median(seconds):.3f} s, ratio {statistics.median(ratios):.3f}")


def compile_step(case: Case, **settings: Any) -> Callable[[], Any]:
    """Prints the compile time and the compiler's memory figure, and returns one step."""
    import jax

    from benchmarks.ours import plan_for, start_training

    jax.config.update("jax_enable_compilation_cache", False)
    plan = plan_for(case, {f"model.{name}": value for name, value in settings.items()})
    variables = plan.initial_variables()
    start = time.perf_counter()
    run, program = start_training(plan, variables)
    seconds, memory = time.perf_counter() - start, program.memory_analysis()
    total = jax.device_count() * (memory.temp_size_in_bytes + memory.argument_size_in_bytes)
    print(f"{case.model}, batch {case.batch}, {settings}: {seconds:.1f} s, {total / 1e9:.2f} GB")
    return functools.partial(run, 1)


def time_hooks() -> None:
    """The step without hooks, with hooks that change nothing, and with mixup."""
    import optax

    from benchmarks.ours import plan_for, start_training

    plain = plan_for(Case("resnet56"))
    idle = {
        "loss": lambda *pair: optax.softmax_cross_entropy(*pair),
        "transform": lambda _, *pair: pair,
    }
    plans = {
        "no hooks": plain,
        "idle hooks": dataclasses.replace(plain, experiment=Experiment(plain.config, **idle)),
        "mixup": plan_for(Case("resnet56"), {"data.mixup": 0.2}),
    }
    runs = {name: start_training(plan, plan.initial_variables()) for name, plan in plans.items()}
    for name, (_, program) in runs.items():
        print(f"{name}: {program.as_text().count(' = '):,} instructions")
    in_turns({name: functools.partial(run, 2) for name, (run, _) in runs.items()}, 15)


def main(what: Literal["head", "depth", "remat", "hooks"], /) -> None:
    """The FCM head and the gradient table; compiling at depths 56 and 560; remat; hooks."""
    if what == "head":
        import jax

        from benchmarks.ours import plan_for
        from fcm_jax.analysis import layer_gradients
        from fcm_jax.runtime import devices

        runs = {head: compile_step(Case(), head=head) for head in ("last", "fcm")}
        in_turns(runs, 25)
        plan, sharding = plan_for(Case()), devices.batch_sharding()
        batch = plan.card.preprocessing(plan.dataset.test.images), plan.dataset.test.labels
        arguments = plan.card.model, plan.initial_variables(), *jax.device_put(batch, sharding)
        in_turns({"step": runs["fcm"], "table": lambda: layer_gradients(*arguments)}, 5)
    elif what == "hooks":
        time_hooks()
    elif what == "depth":
        for units in (1, 9, 93):  # The first also loads the kernels.
            compile_step(Case(), units=(units,) * 3)
    else:
        for remat in (False, True):
            compile_step(Case("fcm_resnet110"), remat=remat)
        in_turns({f"remat {on}": compile_step(Case(), remat=on) for on in (False, True)}, 7)


if __name__ == "__main__":
    tyro.cli(main)
