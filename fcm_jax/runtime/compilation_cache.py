"""Keep compiled programs between commands. A library must leave its host's settings alone, so
only the command line does this."""

import os
import warnings
from contextlib import suppress
from typing import Any

from fcm_jax._io.files import cache_dir

MAX_BYTES = 2**27


def keep_compiled_programs() -> None:
    """Call before importing JAX. A cache that the user has set up stays as it is."""
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    folder, show = cache_dir("compiled"), warnings.showwarning
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(MAX_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    def start_afresh(message: Warning | str, *details: Any, **more: Any) -> None:
        """JAX warns of a torn entry and compiles, but never replaces the entry."""
        if "persistent compilation cache entry" not in str(message):
            return show(message, *details, **more)
        with suppress(OSError):
            for entry in [*folder.glob("*-cache"), *folder.glob("*-atime")]:
                entry.unlink(missing_ok=True)

    warnings.showwarning = start_afresh
