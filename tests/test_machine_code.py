"""The kernels' machine code: other processors, the edges of buffers, and the caches."""

import gzip
import os
import platform
import subprocess
import sys

import pytest
from helpers import ROOT

from fcm_jax.ops.cpu import machine_code, processor

AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
SSE = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": ""}


def python(*arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    environment = {name: str(value) for name, value in environment.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.skipif(sys.platform != "linux", reason="protects pages with mprotect")
@pytest.mark.parametrize(
    ("target", "lanes"),
    [
        ({}, processor.LANES),
        pytest.param(AVX2, 8, marks=pytest.mark.slow),
        pytest.param(SSE, 4, marks=pytest.mark.slow),
    ],
)
def test_kernels_are_right_and_stay_inside_their_buffers(target, lanes):
    if target and (platform.machine() != "x86_64" or lanes > processor.LANES):
        pytest.skip("this processor cannot stand in for that one")
    assert python(ROOT / "tests/fenced_main.py", **target).stdout.strip() == f"{lanes} lanes"


@pytest.mark.slow
def test_kernels_compile_for_arm():
    script = """
import llvmlite.binding as llvm
from fcm_jax.ops.cpu import processor
arm = "aarch64-unknown-linux-gnu"
processor.LANES, processor.BLOCK_ROWS, processor.BLOCK_VECTORS = processor.register_block(arm, "")
from fcm_jax.ops.cpu.kernels.__main__ import optimised
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(arm).create_target_machine("neoverse-n1", opt=3)
print(machine.emit_assembly(optimised(machine)))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    if "No available targets" in done.stderr:
        pytest.skip("this llvmlite cannot compile for Arm")
    assert "fmla\tv" in done.stdout, done.stderr


@pytest.mark.parametrize("name", ["TRIPLE", "NAME", "FEATURES"])
def test_each_processor_has_its_own_machine_code(name, monkeypatch):
    here = machine_code.cache_file()
    monkeypatch.setattr(processor, name, "another")
    assert machine_code.cache_file() != here


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    made = []
    monkeypatch.setenv("FCM_JAX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(machine_code, "_compile", lambda: made.append(1) or b"code" * 99)
    return made


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b"", lambda b: b[:12] + bytes(30)])
def test_damaged_machine_code_is_compiled_again(damage, compilations):
    code, path = machine_code._object_code(), machine_code.cache_file()
    assert (machine_code._object_code(), len(compilations)) == (code, 1)
    path.write_bytes(damage(path.read_bytes()))
    assert (machine_code._object_code(), len(compilations)) == (code, 2)
    assert gzip.decompress(path.read_bytes()) == code


def test_machine_code_needs_no_place_to_be_kept(compilations, tmp_path):
    (tmp_path / "cache").write_text("A file is in the way, which stops even root.")
    assert machine_code._object_code() == b"code" * 99


COMPILE = """
from fcm_jax.runtime import compilation_cache
compilation_cache.MAX_BYTES = 30_000
compilation_cache.keep_compiled_programs()
import jax, numpy, sys
hits = []
jax.monitoring.register_event_listener(lambda name, **_: hits.append(name.endswith("cache_hits")))
for size in range(int(sys.argv[1])):
    assert jax.jit(lambda x: x.sum())(numpy.ones(size + 1)) == size + 1
print(sum(hits))
"""


def cache_hits(folder, programs=3):
    unset = {"JAX_COMPILATION_CACHE_DIR": None, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": None}
    done = python("-c", COMPILE, programs, FCM_JAX_CACHE=folder, **unset)
    assert "Warning" not in done.stderr
    return int(done.stdout)


def test_the_compilation_cache_is_bounded_and_recovers_from_torn_entries(tmp_path):
    assert cache_hits(tmp_path) == 0
    for entry in (tmp_path / "compiled").glob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    assert cache_hits(tmp_path) == 0
    assert cache_hits(tmp_path, 40) >= 3
    sizes = [entry.stat().st_size for entry in (tmp_path / "compiled").glob("*-cache")]
    assert 20_000 < sum(sizes) <= 30_000


def test_a_compilation_cache_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "compiled").touch()
    assert cache_hits(tmp_path) == 0
