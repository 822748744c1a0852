"""Compile the kernels once for this processor, keep their machine code, and hand it to XLA."""

import contextlib
import ctypes
import functools
import gzip
import hashlib
import os
import subprocess
import sys
import threading
import zlib
from importlib import metadata
from pathlib import Path

import jax
import llvmlite.binding as llvm

from fcm_jax._io.files import cache_dir, replacing
from fcm_jax.errors import FcmError
from fcm_jax.ops.cpu import processor
from fcm_jax.ops.cpu.job import ENTRY

_lock = threading.Lock()


def ffi_target() -> str:
    """The name under which XLA finds the kernels."""
    with _lock:
        _engine()
    return ENTRY


def prepare() -> None:
    """Start loading the kernels, which on first use takes seconds that the caller can fill."""

    def load() -> None:
        with contextlib.suppress(FcmError):  # Whoever needs them will meet it again.
            ffi_target()

    threading.Thread(target=load, daemon=True).start()


def cache_file() -> Path:
    """Its name changes with everything that the machine code depends on."""
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]
    target = processor.TRIPLE, processor.NAME, processor.FEATURES, metadata.version("numba")
    return (
        cache_dir("kernels") / f"{hashlib.sha256(repr((sources, target)).encode()).hexdigest()}.gz"
    )


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """The code stays in memory for as long as its engine does."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), processor.target_machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(_object_code()))
    engine.finalize_object()
    entry = ctypes.CFUNCTYPE(None)(engine.get_function_address(ENTRY))
    jax.ffi.register_ffi_target(ENTRY, jax.ffi.pycapsule(entry), platform="cpu")
    return engine


def _object_code() -> bytes:
    path = cache_file()
    # Gzip's checksum keeps a damaged file from being run.
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if code := gzip.decompress(path.read_bytes()):
            return code
    code = _compile()
    with contextlib.suppress(OSError), replacing(path) as temporary:
        temporary.write_bytes(gzip.compress(code))
    return code


def _compile() -> bytes:
    """In a process of its own, so that this one gets neither Numba's memory nor its settings."""
    environment = {name: value for name, value in os.environ.items() if "NUMBA_" not in name}
    environment |= {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *map(str, sys.path)]),
        "NUMBA_CPU_NAME": processor.NAME,
        "NUMBA_CPU_FEATURES": processor.FEATURES,
        "NUMBA_OPT": "0",
    }
    command = [sys.executable, "-P", "-m", "fcm_jax.ops.cpu.kernels"]
    done = subprocess.run(command, env=environment, capture_output=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        reason = done.stderr.decode(errors="replace")
        raise FcmError(f"the CPU kernels did not compile:\n{reason}")
    return done.stdout
