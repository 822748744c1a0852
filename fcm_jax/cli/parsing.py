"""Command-line arguments to frozen dataclasses."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import tyro


def parse[T](
    kind: type[T], command: Callable, arguments: Sequence[str], note: str = "", **options: Any
) -> T:
    """`command` lends its name and its docstring to the help."""
    prog, description = f"fcm-jax {command.__name__}", f"{command.__doc__} {note}"
    return tyro.cli(kind, prog=prog, description=description, args=list(arguments), **options)


def take_config(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Split off `--config`, which has to be read first because it sets the other defaults."""
    parser = argparse.ArgumentParser(prog="fcm-jax", add_help=False, allow_abbrev=False)
    parser.add_argument("--config")
    known, rest = parser.parse_known_args(arguments)
    return known.config, rest
