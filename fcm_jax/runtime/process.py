"""The cores and the memory of this process."""

import ctypes
import os
import platform


def usable_cores() -> int:
    return os.process_cpu_count() or 1


def return_freed_memory() -> None:
    """Give back the hundreds of megabytes that compiling leaves unused in glibc's heap."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
