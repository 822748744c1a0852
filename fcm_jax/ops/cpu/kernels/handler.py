"""The entry from XLA: unpack a call into a `Job`, and share its tasks among XLA's own threads.

Nobody waits here. The call returns a future, and whichever worker ends last completes it, so
busy threads cannot deadlock and idle ones do not spin. The structs follow xla/ffi/api/c_api.h.
"""

import dataclasses
import mmap
import sys
from typing import Any

from numba import types

from fcm_jax.ops.cpu.job import CACHE_LINE, JOB_FLOATS, Buffers, Floats, Kernel, Plan
from fcm_jax.ops.cpu.kernels import direct, pointwise, pooling, winograd
from fcm_jax.ops.cpu.kernels.bands import Job
from fcm_jax.ops.cpu.kernels.language import (
    Int32,
    Words,
    address_of,
    at_address,
    c_function,
    call,
    fetch_and_add,
    inline,
    kernel,
    stack_words,
    struct,
)
from fcm_jax.ops.cpu.kernels.vectors import clear

PLAN_WORDS, BUFFER_WORDS = len(dataclasses.fields(Plan)), len(Buffers.__annotations__)
HUGE_PAGES_WORD = list(Plan.__annotations__).index("huge_pages")
NEXT_TASK, NEXT_WORKER, RUNNING = (8 * (PLAN_WORDS + BUFFER_WORDS + i) for i in range(3))

# Places in XLA_FFI_Api, in words.
SCHEDULE, CREATE_FUTURE, COMPLETE_FUTURE = 17, 19, 20
METADATA_EXTENSION = 1

HUGE_PAGE = 2**21
HAS_HUGE_PAGES = sys.platform == "linux"
USE_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)


class Header:
    struct_size: int
    extension: int


@struct
class CallFrame(Header):
    api: int
    context: int
    stage: int
    operands_struct_size: int
    operands_extension: int
    operand_count: int
    operand_types: int
    operands: Words
    results_struct_size: int
    results_extension: int
    result_count: int
    result_types: int
    results: Words
    attributes_struct_size: int
    attributes_extension: int
    attribute_count: int
    attribute_types: int
    attribute_names: int
    attributes: Words
    future: int


@struct
class Buffer(Header):
    dtype: int
    data: int
    rank: int
    shape: Words


@struct
class ArrayAttribute:
    dtype: int
    size: int
    data: Words


@struct
class Metadata:
    struct_size: int
    version_struct_size: int
    version_extension: int
    major: Int32
    minor: Int32


@struct
class Extension:
    struct_size: int
    kind: Int32
    next: int
    metadata: Metadata


as_job, as_frame, as_buffer = at_address(Job), at_address(CallFrame), at_address(Buffer)
as_array, as_extension = at_address(ArrayAttribute), at_address(Extension)
as_words, as_floats = at_address(Words), at_address(Floats)
madvise: Any = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


@kernel
def run_task(job: Job, task: int, scratch: Floats) -> None:
    if job.sums:
        clear(job.sums + 2 * task * job.features, 2 * job.features)
    if job.kernel == Kernel.FINISH:
        pointwise.finish(job, task)
    elif job.kernel == Kernel.GRADIENT_SUMS:
        pointwise.gradient_sums(job, task)
    elif job.kernel == Kernel.TOTAL:
        pointwise.total(job, task)
    elif job.kernel == Kernel.POOL:
        pooling.pool(job, task)
    elif job.kernel == Kernel.PACK:
        winograd.pack(job, task) if job.winograd else direct.pack(job, task)
    elif job.kernel == Kernel.FORWARD:
        winograd.forward(job, task, scratch) if job.winograd else direct.forward(job, task, scratch)
    elif job.winograd:
        winograd.backward(job, task, scratch)
    else:
        direct.backward(job, task, scratch)


@inline
def ask_xla(api: int, function: int, arguments: int, a: int, b: int, c: int) -> int:
    """Call one of XLA's functions with a struct of up to three words. Gives its error, or 0."""
    words = as_words(arguments)
    words[0], words[1], words[2], words[3], words[4] = 40, 0, a, b, c
    return call(as_words(api)[function], arguments)


@c_function
def work(address: int) -> int:
    job = as_job(address)
    worker = fetch_and_add(address + NEXT_WORKER, 1)
    scratch = as_floats(address) + (JOB_FLOATS + worker * job.scratch_size)
    task = fetch_and_add(address + NEXT_TASK, 1)
    while task < job.tasks:
        run_task(job, task, scratch)
        task = fetch_and_add(address + NEXT_TASK, 1)
    # Once the future is complete XLA may reuse the job's memory, so this comes last.
    if fetch_and_add(address + RUNNING, -1) == 1 and job.future:
        ask_xla(job.api, COMPLETE_FUTURE, stack_words(5), job.future, 0, 0)
    return 0


address_of_work = address_of(work.native_name)


@kernel
def use_huge_pages(result: Buffer) -> None:
    """XLA maps a program's scratch anew for every run. In 4 kB pages that doubles a step's time.

    One early write to a small buffer settles the size of the pages around it. So small results
    get the advice too, and so does the page after each, where XLA tends to put its own.
    """
    size = 4
    for axis in range(result.rank):
        size *= result.shape[axis]
    start, stop = result.data & -HUGE_PAGE, (result.data + size + 2 * HUGE_PAGE - 1) & -HUGE_PAGE
    madvise(start, stop - start, USE_HUGE_PAGES)


@kernel
def make_job(frame: CallFrame) -> int:
    """The one attribute holds the plan, then each buffer's place among operands and results."""
    scratch = as_buffer(frame.results[frame.result_count - 1]).data
    address = (scratch + 4 * CACHE_LINE - 1) & (-4 * CACHE_LINE)
    job, words, given = as_job(address), as_words(address), as_array(frame.attributes[0]).data
    if HAS_HUGE_PAGES and given[HUGE_PAGES_WORD]:
        for i in range(frame.result_count):
            use_huge_pages(as_buffer(frame.results[i]))
    for i in range(PLAN_WORDS):
        words[i] = given[i]
    for i in range(PLAN_WORDS, PLAN_WORDS + BUFFER_WORDS):
        if given[i] < 0:
            words[i] = 0
        elif given[i] < frame.operand_count:
            words[i] = as_buffer(frame.operands[given[i]]).data
        else:
            words[i] = as_buffer(frame.results[given[i] - frame.operand_count]).data
    job.next_task, job.next_worker, job.running = 0, 0, job.workers
    job.api, job.future = frame.api, 0
    return address


@c_function
def handle(frame_address: int) -> int:
    frame = as_frame(frame_address)
    if frame.extension and as_extension(frame.extension).kind == METADATA_EXTENSION:
        metadata = as_extension(frame.extension).metadata
        metadata.major, metadata.minor = 0, 3
        return 0
    address, arguments = make_job(frame), stack_words(5)
    job, worker = as_job(address), address_of_work(0)
    if job.workers > 1:
        ask_xla(frame.api, CREATE_FUTURE, arguments, 0, 0, 0)
        frame.future = job.future = as_words(arguments)[2]
        for _ in range(job.workers - 1):
            if ask_xla(frame.api, SCHEDULE, arguments, frame.context, worker, address):
                call(worker, address)  # XLA has no pool, as when it folds constants.
    return call(worker, address)
