"""The networks that a gradient-flow report measures: stored runs, or fresh ones from a config."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn

from fcm_jax._io.console import warn
from fcm_jax._io.tables import Table
from fcm_jax.analysis.comparison import matched_networks
from fcm_jax.config import Experiment
from fcm_jax.data import Dataset
from fcm_jax.errors import InputError
from fcm_jax.inference import history
from fcm_jax.inference.loading import find_trained, load_trained
from fcm_jax.inference.stored_data import data_of
from fcm_jax.models import ResNet
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RunFolder
from fcm_jax.studies.arms import collect
from fcm_jax.studies.names import short_names
from fcm_jax.studies.stored import MANIFEST
from fcm_jax.training.plan import make_plan


@dataclass(frozen=True)
class Sample:
    """One network with one seed's weights."""

    card: Card
    variables: Variables
    dataset: Dataset
    trained: bool
    history: Table = dataclasses.field(default_factory=list)
    left_out: int = 0


def at_initialisation(experiment: Experiment, seeds: int) -> dict[str, list[Sample]]:
    plan = make_plan(experiment)
    models = {plan.card.label: plan.card.model}
    if plan.source is None and isinstance(plan.card.model, ResNet):
        models = dict(matched_networks(plan.card.model))
    elif plan.source is None and isinstance(plan.card.model, WithFCMHead):
        models = {"baseline": plan.card.model.clone(head="last")} | models

    def sample(model: nn.Module, seed: int) -> Sample:
        card, seeded = (
            dataclasses.replace(plan.card, model=model),
            experiment.override({"seed": seed}),
        )
        variables = dataclasses.replace(plan, card=card, experiment=seeded).initial_variables()
        return Sample(card, variables, plan.dataset, False)

    chosen = range(plan.config.seed, plan.config.seed + seeds)
    return {name: [sample(model, seed) for seed in chosen] for name, model in models.items()}


def stored(paths: Sequence[str | Path]) -> Iterator[tuple[str, list[Path]]]:
    """A study gives each arm with its finished seeds."""
    for name, path in short_names(paths).items() if paths else ():
        if not (path / MANIFEST).exists():
            yield name, [path]
            continue
        arms = collect([path]).items()
        finished = {arm: [r.path for r in runs.runs.values() if r.summary()] for arm, runs in arms}
        if not any(finished.values()):
            raise InputError(f"{path} has no finished run")
        yield from ((arm, runs) for arm, runs in finished.items() if runs)


def trained(path: Path, data_dir: str | None, model: nn.Module | None) -> Sample:
    """`model` is used if the run needs one. The run may be of its baseline, which has no taps."""
    card, variables = find_trained(path)
    if card.own:
        if isinstance(model, WithFCMHead):
            model = model.clone(head=card.name.rpartition("_")[2])
        card, variables = load_trained(path, model=model)
    dataset = data_of(path, card, data_dir)
    learned = history.recover(card.learned, data_dir)
    if not learned.complete:
        warn(f"{path}: {history.UNTRUSTED}")
    test = history.unseen(dataset.test, learned, "test")
    log = RunFolder(path).gradients() if path.is_dir() else []
    left_out = len(dataset.test) - len(test)
    return Sample(card, variables, dataclasses.replace(dataset, test=test), True, log, left_out)
