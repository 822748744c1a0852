"""Start JAX's backend, and say in a line what would otherwise come as a traceback."""

import ctypes
import functools
import logging
from importlib import metadata

import jax

from fcm_jax._io.console import warn

TURING = (7, 5)
LAST_CUDNN_BEFORE_TURING = "9.10.2.21"


@functools.cache
def start() -> None:
    """In a cluster, this must come after joining it."""
    failures: list[BaseException] = []

    def keep_back(record: logging.LogRecord) -> bool:
        error = record.exc_info and record.exc_info[1]
        if error and "xla_cuda" in record.getMessage():
            failures.append(error)
            return False
        return True

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(keep_back)
    try:
        device = jax.local_devices()[0]
    finally:
        logger.removeFilter(keep_back)
    if failures and device.platform == "cpu":
        warn(f"JAX has its CUDA packages, but {_cause(failures[0])}. Using the CPU.")
    if advice := cudnn_advice(device):
        warn(advice)


def _cause(failure: BaseException) -> str:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "there is no NVIDIA driver"
    return f"could not start them: {' '.join(str(failure).split())[:300].rstrip('.')}"


def compute_capability(device: jax.Device) -> tuple[int, ...] | None:
    """Of an NVIDIA card. AMD's report a name such as "gfx90a"."""
    parts = str(getattr(device, "compute_capability", "")).split(".")
    return tuple(map(int, parts)) if all(map(str.isdigit, parts)) else None


def cudnn_advice(device: jax.Device) -> str | None:
    """From 9.11 on, cuDNN has no kernels for Pascal and Volta cards, and CUDA 13 never had any."""
    if (compute_capability(device) or TURING) >= TURING:
        return None
    install = f'pip install "nvidia-cudnn-cu12=={LAST_CUDNN_BEFORE_TURING}"'
    if version := _version("nvidia-cudnn-cu13"):
        install = f'pip install ".[cuda12]" in a new environment, and then {install}'
    version = version or _version("nvidia-cudnn-cu12")
    if version is None or tuple(map(int, version.split(".")[:2])) <= (9, 10):
        return None
    card = device.device_kind
    return f"cuDNN {version} has dropped the {card}, so expect convolutions to fail. Run {install}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
