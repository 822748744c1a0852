"""fcm-jax: as the command line runs it, and as a model in someone else's training step."""

import itertools
from typing import Any

import jax
import numpy as np
import optax

from benchmarks.cases import LEARNING_RATE, MOMENTUM, WEIGHT_DECAY, Case
from benchmarks.job import Job, Run
from fcm_jax import Classifier, Config, Dataset
from fcm_jax.models import create_model
from fcm_jax.runtime import devices
from fcm_jax.training import feeds, steps
from fcm_jax.training.plan import Plan, make_plan


def plan_for(case: Case, changes: dict[str, Any] | None = None) -> Plan:
    random = np.random.default_rng(0)
    examples = 8 * max(case.batch, 8)
    images = random.integers(0, 256, (examples, case.pixels, case.pixels, 3), np.uint8)
    labels = np.arange(examples) % 10
    settings = {
        "model.name": case.model,
        "batch_size": max(case.batch, 2),
        "steps": 10**9,
        "data.flip": "random",
        "optimizer": {
            "learning_rate": LEARNING_RATE,
            "momentum": MOMENTUM,
            "weight_decay": WEIGHT_DECAY,
            "schedule": "step",
            "warmup_fraction": 0,
        },
    }
    dataset = Dataset.from_arrays((images, labels), (images[: case.batch], labels[: case.batch]))
    return make_plan(Config().override(settings | (changes or {})), dataset)


def make_job(case: Case, train: bool, gpu: bool) -> Job:
    plan = plan_for(case)
    model, test = plan.card.model, plan.dataset.test
    variables = plan.initial_variables()
    if train:
        recipe = plan.recipe()
        source = feeds.HostBatches(recipe, plan.dataset.train, 0, devices.batch_sharding())
        read = [source.read(step) for step in range(2)]
        batches = [(steps.augmented(recipe, 0, i, b), b.labels) for i, b in enumerate(read)]
    else:
        from fcm_jax.analysis import calibrate

        variables = calibrate(
            model, variables, plan.card.preprocessing(plan.dataset.train.images[:8])
        )
        batches = [(plan.card.preprocessing(test.images), test.labels)]
    shapes = jax.eval_shape(
        lambda x: model.apply(variables, x, train=False, method="taps"), batches[0][0]
    )
    after_stem = 2 ** (len(model.units) - 1)
    units = [
        (name, after.value.shape[-1], min(before.stride, after_stem) // after.stride)
        for name, (before, after) in zip(
            model.unit_names(), itertools.pairwise(shapes[::2]), strict=True
        )
    ]
    stem_stride = 2 if model.stem == "imagenet" else 1
    return Job(
        case, train, gpu, model.unit, stem_stride, units, *jax.device_get((variables, batches))
    )


def command_line(job: Job, options: dict[str, Any] | None = None) -> Run:
    """The trainer's own program, with its batching and augmentation; or `Classifier`."""
    plan = plan_for(job.case)
    if not job.train:
        classifier = Classifier(plan.card, job.variables)
        images = plan.dataset.test.images
        return lambda count: [classifier.logits(images) for _ in range(count)][-1]

    return start_training(plan, job.variables, options)[0]


def start_training(
    plan: Plan, variables: Any, options: dict[str, Any] | None = None
) -> tuple[Run, jax.stages.Compiled]:
    recipe, sharding = plan.recipe(), devices.batch_sharding()
    state = devices.place(steps.initial_state(recipe, variables, 0), devices.replicated(sharding))
    options = plan.step_options if options is None else options
    feed = feeds.ResidentFeed(recipe, state, plan.dataset.train, sharding, plan.rate, options)

    def run(count: int) -> np.ndarray:
        nonlocal state
        state, [metrics] = feed.run(state, 0, count)
        return np.asarray(metrics["loss"])[count - 1]

    return run, feed.program


def imported(job: Job) -> Run:
    return own_step(job, create_model(job.case.model, dtype="bfloat16" if job.gpu else "float32"))


def own_step(job: Job, model: Any) -> Run:
    """A user's ordinary jitted step around any linen model."""
    variables, batches = jax.device_put(job.variables), itertools.cycle(jax.device_put(job.batches))
    if not job.train:
        forward = jax.jit(lambda variables, x: model.apply(variables, x, train=False))
        return lambda count: np.asarray(
            [forward(variables, next(batches)[0]) for _ in range(count)][-1]
        )

    kernels = jax.tree.map(lambda leaf: leaf.ndim > 1, variables["params"])
    rule = optax.chain(
        optax.add_decayed_weights(WEIGHT_DECAY, kernels), optax.sgd(LEARNING_RATE, MOMENTUM)
    )
    state = (variables, rule.init(variables["params"]))

    def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        variables, momentum = state

        def objective(params: Any) -> Any:
            logits, statistics = model.apply(
                {**variables, "params": params}, images, train=True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, labels
            ).mean(), statistics

        (loss, statistics), gradient = jax.value_and_grad(objective, has_aux=True)(
            variables["params"]
        )
        updates, momentum = rule.update(gradient, momentum, variables["params"])
        return (
            {"params": optax.apply_updates(variables["params"], updates), **statistics},
            momentum,
        ), loss

    compiled = jax.jit(step, donate_argnums=0)

    def run(count: int) -> np.ndarray:
        nonlocal state
        for _ in range(count):
            state, loss = compiled(state, *next(batches))
        return np.asarray(loss)

    return run
