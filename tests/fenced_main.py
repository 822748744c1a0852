"""Run the kernels with each buffer against an unreadable page, where a stray access crashes.

XLA packs buffers together, so this calls the handler itself, on copies.
"""

import ctypes
import mmap

import jax
import numpy as np
from helpers import normal
from layer_cases import Case, compare

from fcm_jax.ops.cpu import calls, machine_code, processor
from fcm_jax.ops.cpu.job import ENTRY
from fcm_jax.ops.pool import max_pool
from fcm_jax.ops.reference import Window


def fenced(shape, at_end):
    size, page = 4 * int(np.prod(shape)), mmap.PAGESIZE
    room = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
    array = memory[page + (room - size) * at_end :][:size].view(np.float32).reshape(shape)
    array[...] = np.nan  # So that using what was never written shows too.
    return array


def run(job, operands, shapes, at_end):
    kept = []

    def words(*values):
        kept.append(np.array(values, np.int64))
        return kept[-1].ctypes.data

    def buffers(arrays):
        each = [words(0, 0, 0, x.ctypes.data, x.ndim, words(*x.shape)) for x in arrays]
        return 0, 0, len(arrays), 0, words(*each)

    inputs, results = ([fenced(x.shape, at_end) for x in group] for group in (operands, shapes))
    for copy, operand in zip(inputs, operands, strict=True):
        copy[...] = operand
    attributes = 0, 0, 1, 0, 0, words(words(0, len(job), words(*job)))
    address = machine_code._engine().get_function_address(ENTRY)
    handler = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)
    assert handler(words(0, 0, 0, 0, 0, *buffers(inputs), *buffers(results), *attributes, 0)) == 0
    return results


def fenced_call(_, shapes, input_output_aliases):
    def on_host(job, operands):
        run(job, operands, shapes, at_end=False)
        return run(job, operands, shapes, at_end=True)

    return lambda *operands, job: jax.pure_callback(lambda *x: on_host(job, x), shapes, *operands)


if __name__ == "__main__":
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # Callbacks can deadlock with it.
    jax.ffi.ffi_call, calls.usable_cores = fenced_call, lambda: 1
    for case in [
        Case((3, 9, 7, 9), 5, norm="batch", relu="output", shortcut=True, tap_stride=2),
        Case((19, 33, 30, 17), 35, relu="activation", tap_stride=4),
        Case((5, 4, 4, 32), 64, norm="stored", shortcut=True),
        Case((2, 15, 13, 3), 19, (7, 7), Window(2, ((3, 3), (3, 3))), "batch", "activation"),
        Case((3, 7, 8, 34), 6, (3, 2), Window(3, ((0, 2), (1, 0)), 2)),
        Case((1, 1, 1, 1), 1),
    ]:
        compare(case)
    images = np.abs(normal(2, 7, 6, 19))
    assert jax.jit(jax.grad(lambda x: max_pool(x, 1).sum()))(images).sum() == 2 * 4 * 3 * 19
    print(processor.LANES, "lanes")
