"""Modules that are imported when they are first named."""

import importlib
import importlib.util
from types import ModuleType


def submodule(package: str, name: str) -> ModuleType:
    """For a package's `__getattr__`."""
    public = name.isidentifier() and not name.startswith("_")
    if not (public and importlib.util.find_spec(f"{package}.{name}")):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return importlib.import_module(f"{package}.{name}")
