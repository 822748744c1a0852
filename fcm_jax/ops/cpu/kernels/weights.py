"""An HWIO kernel, read and written as matrices of `depth` rows and `features` columns.

For Winograd's algorithm there is one matrix for each of the 3x3 offsets, and otherwise just one.
The backward pass multiplies by their transposes.
"""

from fcm_jax.ops.cpu.job import Floats
from fcm_jax.ops.cpu.kernels.bands import Job
from fcm_jax.ops.cpu.kernels.language import inline
from fcm_jax.ops.cpu.kernels.matrices import Matrix
from fcm_jax.ops.cpu.kernels.vectors import clear, load_first, store, vectors_in
from fcm_jax.ops.cpu.processor import LANES


@inline
def packed_shape(job: Job) -> tuple[int, int]:
    return (job.features, job.depth) if job.backward else (job.depth, job.features)


@inline
def weight_matrix(start: Floats, rows: int) -> Matrix:
    return Matrix(start, vectors_in(rows) * LANES * LANES)


@inline
def strips_of(job: Job, task: int) -> range:
    strips = vectors_in(packed_shape(job)[1])
    return range(task * job.per_task, min((task + 1) * job.per_task, strips))


@inline
def read_weights(job: Job, offset: int, row: int, strip: int, target: Floats) -> None:
    """One vector of the matrix that the pass multiplies by, with zeros past its edges."""
    rows, columns = packed_shape(job)
    matrix, column = job.weights + offset * job.depth * job.features, strip * LANES
    count = min(columns - column, LANES) if row < rows else 0
    if job.backward:
        clear(target, LANES)
        for lane in range(count):
            target[lane] = matrix[(column + lane) * rows + row]
    else:
        store(target, load_first(matrix + row * columns + column, count))
