"""Where arrays live, and how programs are compiled for that hardware."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from fcm_jax.errors import FcmError
from fcm_jax.runtime.backend import compute_capability

AMPERE = (8, 0)
_MEMORY_REMEDY = "Lower --batch-size or --data.image-size, or add --model.remat."


def batch_sharding(batch_size: int = 0, devices: list[jax.Device] | None = None) -> NamedSharding:
    """Split a batch over as many of `devices` as divide it, and as many in each process."""
    everywhere = devices or jax.devices()
    processes = sorted({device.process_index for device in everywhere})
    groups = [[d for d in everywhere if d.process_index == process] for process in processes]
    counts = range(1, min(map(len, groups)) + 1)
    count = max(n for n in counts if batch_size % (n * len(groups)) == 0)
    used = [device for group in groups for device in group[:count]]
    return NamedSharding(Mesh(np.array(used), "batch"), PartitionSpec("batch"))


def batch_for_all_devices(batch_size: int) -> int:
    """The next size that leaves no device idle."""
    return batch_size + -batch_size % jax.device_count()


def replicated(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec())


def place[T](tree: T, sharding: NamedSharding) -> T:
    """Put arrays that every process holds on the devices, with no exchange between hosts."""

    def put(leaf: ArrayLike) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    return jax.tree.map(put, tree)


def describe_devices(batch_size: int = 0) -> str:
    """Those that such a batch is split over."""
    hosts = f" in {jax.process_count()} processes" if jax.process_count() > 1 else ""
    return f"{batch_sharding(batch_size).num_devices} x {jax.devices()[0].device_kind}{hosts}"


def compute_dtype(precision: str, device: jax.Device) -> np.dtype:
    if precision != "auto":
        return jnp.dtype(precision)
    supported = device.platform == "tpu" or (compute_capability(device) or (0,)) >= AMPERE
    return jnp.dtype("bfloat16" if supported else "float32")


def full_precision() -> AbstractContextManager[None]:
    """For tracing. From Ampere on, a GPU would round float32 products' inputs to 10 bits."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "float32")


def free_bytes_per_device() -> int:
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["bytes_limit"] - statistics["bytes_in_use"]
    return psutil.virtual_memory().available // jax.local_device_count()


def working_bytes(program: jax.stages.Compiled) -> int:
    """What it needs on each device besides its arguments and results."""
    return getattr(program.memory_analysis(), "temp_size_in_bytes", 0)


def check_memory(program: jax.stages.Compiled) -> None:
    """Refuse a step that cannot fit: on CPU the kernel would kill the process without a word."""
    if (needed := working_bytes(program)) > (free := free_bytes_per_device()):
        raise FcmError(
            f"out of memory: a step needs {needed / 1e9:.1f} GB on each device, "
            f"and {free / 1e9:.1f} GB is free. {_MEMORY_REMEDY}"
        )


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        text = str(error)
        if (
            isinstance(error, MemoryError)
            or "RESOURCE_EXHAUSTED" in text
            or "Out of memory" in text
        ):
            detail = text.partition("\n")[0][:200]
            raise FcmError(f"out of memory ({detail}). {_MEMORY_REMEDY}") from error
        raise
