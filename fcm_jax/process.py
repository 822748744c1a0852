"""Process-wide tuning. Only the command line applies it: a library must leave its host alone."""

import ctypes
import os
import platform
import sys

from fcm_jax.files import cache_dir

MAX_CPU_DEVICES = 16
MIN_IMAGES_PER_DEVICE = 8

# XLA maps a step's scratch memory anew on every call. In 4 kB pages, the faults cost as much as
# half a step; this makes glibc ask for 2 MB ones.
HUGE_PAGES = "glibc.malloc.hugetlb=1"
# LLVM otherwise unrolls the loop over 16 or 32 channels before it can vectorise it.
NO_UNROLLING = "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling=true"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def restart_with_huge_pages() -> None:
    """glibc reads its tunables only when a program starts, so start this one again with them."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if sys.platform == "linux" and "glibc.malloc.hugetlb" not in tunables:
        os.environ["GLIBC_TUNABLES"] = f"{tunables}:{HUGE_PAGES}".lstrip(":")
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def return_freed_memory() -> None:
    """In a tuned process, give back the hundreds of megabytes that compiling leaves in the heap."""
    if HUGE_PAGES in os.environ.get("GLIBC_TUNABLES", "") and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def tune_jax(batch_size: int = 128, cores: int | None = None) -> None:
    """Call before importing JAX. Whatever the user has set stays as it is."""
    flags = os.environ.get("XLA_FLAGS", "")
    if "xla_backend_extra_options" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} {NO_UNROLLING}".strip()
    if "xla_force_host_platform_device_count" not in flags:
        os.environ.setdefault(
            "JAX_NUM_CPU_DEVICES", str(cpu_devices(batch_size, cores or usable_cores()))
        )
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_dir("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def cpu_devices(batch_size: int, cores: int) -> int:
    """One device for each core keeps its images in its own cache, with few waits between them."""
    most = max(1, min(cores, MAX_CPU_DEVICES, batch_size // MIN_IMAGES_PER_DEVICE))
    return max(count for count in range(1, most + 1) if batch_size % count == 0)
