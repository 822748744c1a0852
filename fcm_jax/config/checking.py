"""Frozen dataclasses that check their own values."""

import dataclasses
import difflib
import math
import numbers
import os
import types
from collections.abc import Mapping
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

from fcm_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checks each field against its annotation, then calls `check`."""

    def __post_init__(self) -> None:
        for name, hint in get_type_hints(type(self)).items():
            value = _plain(getattr(self, name))
            object.__setattr__(self, name, value)
            self.require(name, _fits(value, hint), _describe(hint))
        self.check()

    def check(self) -> None:
        """Raise `InputError` for values of the right type that cannot be used."""

    def require(self, name: str, holds: object, requirement: str) -> None:
        if not holds:
            section = type(self).__name__.removesuffix("Config").lower()
            path = f"{section}.{name}".lstrip(".")
            raise InputError(f"{path} must be {requirement}, not {getattr(self, name)!r}")

    def require_within(self, low: float, high: float | None, *names: str) -> None:
        wanted = f"at least {low}" if high is None else f"between {low} and {high}"
        for name in names:
            value = getattr(self, name)
            if value not in (None, "auto"):
                self.require(name, low <= value <= (value if high is None else high), wanted)

    def flatten(self) -> dict[str, Any]:
        """Values by dotted name, such as "model.head"."""
        return flatten(dataclasses.asdict(self))

    def override(self, values: Mapping[str, Any]) -> Self:
        """A copy with other values, given by dotted name or as nested mappings."""
        known = self.flatten()
        changes: dict[str, Any] = {}
        sections: dict[str, dict[str, Any]] = {}
        for path, value in flatten(values).items():
            if path not in known:
                hint = "".join(
                    f" Did you mean {m}?" for m in difflib.get_close_matches(path, known, 1)
                )
                raise InputError(f"there is no setting {path}.{hint}")
            section, _, name = path.rpartition(".")
            (sections.setdefault(section, {}) if section else changes)[name] = value
        for section, inner in sections.items():
            changes[section] = dataclasses.replace(getattr(self, section), **inner)
        return dataclasses.replace(self, **changes)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def _plain(value: Any) -> Any:
    """Paths, lists and NumPy scalars as the hashable, JSON-ready values that they stand for."""
    match value:
        case bool():
            return value
        case os.PathLike():
            return os.fspath(value)
        case list() | tuple() | range():
            return tuple(map(_plain, value))
        case numbers.Integral():
            return int(value)
        case numbers.Real():
            return float(value)
    return value


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Union:
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, tuple) and all(_fits(item, arguments[0]) for item in value)
    if hint is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is (origin or hint)


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Union:
        return " or ".join(map(_describe, arguments))
    if origin is Literal:
        return "one of " * (len(arguments) > 1) + ", ".join(map(repr, arguments))
    words = {int: "an integer", float: "a finite number", str: "text", types.NoneType: "None"}
    return words.get(hint, f"a {hint.__name__}")
