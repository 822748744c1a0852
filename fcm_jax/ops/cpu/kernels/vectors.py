"""A vector of `LANES` floats in one register, with `+`, `-` and `*`."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from fcm_jax.ops.cpu.job import Floats
from fcm_jax.ops.cpu.kernels.language import BYTES, FLOATS, define_operator, inline, instruction
from fcm_jax.ops.cpu.processor import LANES

type Vector = Any

_INT = ir.IntType(32)
_REGISTER = ir.VectorType(ir.FloatType(), LANES)
_ZERO = ir.Constant(_REGISTER, None)


class _Vector(types.Type):
    pass


VECTOR = _Vector("Vector")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _REGISTER))


def _repeat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT, LANES), None))


def _define_arithmetic(operation: Any, name: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, pair: Any) -> Any:
        left, right = pair
        if signature.args[0] != VECTOR:
            left = _repeat(builder, context.cast(builder, left, signature.args[0], types.float32))
        # "contract" lets a product and a sum become one instruction.
        return getattr(builder, name)(left, right, flags=("contract",))

    define_operator(operation, lambda _: VECTOR, (_Vector, _Vector), emit)
    define_operator(operation, lambda _: VECTOR, (types.Number, _Vector), emit)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.iadd, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")


def _intrinsic(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _whole(builder: Any, pointer: Any) -> Any:
    return builder.bitcast(pointer, _REGISTER.as_pointer())


def _between(builder: Any, start: Any, stop: Any) -> Any:
    lanes = ir.Constant(ir.VectorType(_INT, LANES), list(range(LANES)))
    start, stop = (_repeat(builder, builder.trunc(end, _INT)) for end in (start, stop))
    return builder.and_(
        builder.icmp_signed(">=", lanes, start), builder.icmp_signed("<", lanes, stop)
    )


splat = instruction(VECTOR, types.float32)(_repeat)


@instruction(VECTOR, FLOATS)
def load(builder: Any, pointer: Any) -> Any:
    return builder.load(_whole(builder, pointer), align=4)


@instruction(types.void, FLOATS, VECTOR)
def store(builder: Any, pointer: Any, vector: Any) -> None:
    builder.store(vector, _whole(builder, pointer), align=4)


@instruction(VECTOR, FLOATS, types.int64, types.int64)
def load_lanes(builder: Any, pointer: Any, start: Any, stop: Any) -> Any:
    """The other lanes are zero, and their memory is not touched."""
    arguments = _whole(builder, pointer), _INT(4), _between(builder, start, stop), _ZERO
    return _intrinsic(builder, f"llvm.masked.load.v{LANES}f32.p0", _REGISTER, *arguments)


@instruction(types.void, FLOATS, VECTOR, types.int64, types.int64)
def store_lanes(builder: Any, pointer: Any, vector: Any, start: Any, stop: Any) -> None:
    arguments = vector, _whole(builder, pointer), _INT(4), _between(builder, start, stop)
    _intrinsic(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), *arguments)


@instruction(VECTOR, VECTOR, VECTOR)
def at_least(builder: Any, vector: Any, floor: Any) -> Any:
    """Keeps NaN, so that a run that has diverged shows it."""
    return builder.select(builder.fcmp_ordered("<", vector, floor), floor, vector)


@instruction(VECTOR, VECTOR, VECTOR)
def maximum(builder: Any, left: Any, right: Any) -> Any:
    """Slower than `at_least`, but keeps a NaN on either side."""
    return _intrinsic(builder, f"llvm.maximum.v{LANES}f32", _REGISTER, left, right)


@instruction(VECTOR, VECTOR, VECTOR)
def where_positive(builder: Any, test: Any, vector: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", test, _ZERO), vector, _ZERO)


@instruction(types.void, FLOATS)
def prefetch(builder: Any, pointer: Any) -> None:
    """Ask for a cache line. This reads nothing, so any address will do."""
    reading, second_level, data = _INT(0), _INT(2), _INT(1)
    line = builder.bitcast(pointer, BYTES)
    _intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), line, reading, second_level, data)


def locals_for(count: int) -> Any:
    """A function that gives room for `count` vectors. Pass it 0.

    Where every index is a constant once the loops are unrolled, they live in registers.
    """

    def emit(builder: Any, _: Any) -> Any:
        room = cgutils.alloca_once(builder, ir.ArrayType(_REGISTER, count))
        return builder.bitcast(room, ir.FloatType().as_pointer())

    return instruction(FLOATS, types.int64)(emit)


# Only AVX-512 masks for free.
_ALWAYS_MASK = LANES == 16


@inline
def load_first(pointer: Floats, count: int) -> Vector:
    """Up to `count` floats, then zeros."""
    if _ALWAYS_MASK or count < LANES:
        return load_lanes(pointer, 0, count)
    return load(pointer)


@inline
def store_first(pointer: Floats, vector: Vector, count: int) -> None:
    if _ALWAYS_MASK or count < LANES:
        store_lanes(pointer, vector, 0, count)
    else:
        store(pointer, vector)


@inline
def vectors_in(count: int) -> int:
    return (count + LANES - 1) // LANES


@inline
def clear(pointer: Floats, count: int) -> None:
    for i in range(count):
        pointer[i] = 0
