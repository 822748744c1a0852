"""A config together with the code that its run uses in place of ours, and studies of those."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fcm_jax.config.settings import Config
from fcm_jax.errors import InputError

if TYPE_CHECKING:
    import flax.linen as nn
    import optax
    from flax.typing import VariableDict
    from jax import Array

type Loss = Callable[[Array, Array], Array]
type Transform = Callable[[Array, Array, Array], tuple[Array, Array]]


class Event(NamedTuple):
    """What a callback is told after a step.

    Attributes:
        step: How many steps have been taken.
        metrics: That step's line of metrics.jsonl, with any evaluation that was due.
        variables: A copy of the model's variables after the step, which the callback may keep.
    """

    step: int
    metrics: dict[str, float]
    variables: VariableDict


type Callback = Callable[[Event], object]


@dataclass(frozen=True)
class Experiment:
    """A `Config` with code of your own, for a config file or a study's arm.

    The fields are the arguments of `fcm_jax.train` with the same names.

    Examples:
        >>> import optax
        >>> experiment = Experiment(Config(steps=100), optimizer=optax.lion(1e-4))
        >>> experiment.override({"steps": 200}).config.steps
        200
    """

    config: Config = field(default_factory=Config)
    model: nn.Module | None = None
    optimizer: optax.GradientTransformation | None = None
    loss: Loss | None = None
    transform: Transform | None = None
    callbacks: Sequence[Callback] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.config, Config):
            raise InputError(f"config must be a Config, not a {type(self.config).__name__}")
        if not (isinstance(self.callbacks, Sequence) and all(map(callable, self.callbacks))):
            raise InputError(f"callbacks must be a list of functions, not {self.callbacks!r}")
        needs = {
            "model": ("a linen module", "scope"),
            "optimizer": ("an optax GradientTransformation, such as optax.adam(1e-3)", "update"),
            "loss": ("a function of the logits and the targets", "__call__"),
            "transform": ("a function of a key, the images and the targets", "__call__"),
        }
        for name, value in self.own_code().items():
            wanted, attribute = needs[name]
            if not hasattr(value, attribute) or (name == "model" and isinstance(value, type)):
                raise InputError(f"{name} must be {wanted}, not {value!r}")

    @classmethod
    def of(cls, definition: Config | Experiment) -> Experiment:
        return definition if isinstance(definition, Experiment) else cls(definition)

    def override(self, values: Mapping[str, Any]) -> Self:
        """A copy with other settings; see `Config.override`."""
        return dataclasses.replace(self, config=self.config.override(values))

    def own_code(self) -> dict[str, object]:
        """Those of the model, the optimizer, the loss and the transform that are given."""
        names = ("model", "optimizer", "loss", "transform")
        return {name: value for name in names if (value := getattr(self, name)) is not None}


@dataclass(frozen=True)
class Study:
    """Named configs or experiments, each to be run with every seed.

    `baselines` maps an arm's name to the name of the arm that it is compared with.
    """

    arms: Mapping[str, Config | Experiment]
    baselines: dict[str, str] = field(default_factory=dict)
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seeds", tuple(Config(seed=seed).seed for seed in self.seeds))
        if not (self.arms and self.seeds) or len(set(self.seeds)) < len(self.seeds):
            raise InputError("a study needs at least one arm and one seed, and no seed twice")
        for name, config in self.arms.items():
            if not re.fullmatch(r"\w[\w .,+=-]*", name):
                raise InputError(f"an arm's name becomes a folder's, so it cannot be {name!r}")
            if not isinstance(config, Config | Experiment):
                raise InputError(f"arm {name} must be a Config, not a {type(config).__name__}")
        if unknown := {*self.baselines, *self.baselines.values()} - self.arms.keys():
            raise InputError(f"baselines name arms that do not exist: {', '.join(sorted(unknown))}")
