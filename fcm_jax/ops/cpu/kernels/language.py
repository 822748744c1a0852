"""What the kernels need beyond Numba's Python: pointers, C structs and calls, and atomics."""

import operator
from collections.abc import Callable
from typing import Any, NewType, get_type_hints

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from fcm_jax.ops.cpu.job import Floats

FLOATS, WORDS = types.CPointer(types.float32), types.CPointer(types.int64)
WORD, BYTES = ir.IntType(64), ir.IntType(8).as_pointer()

# Kernels allocate nothing, raise nothing and are never called from Python.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


def kernel[F: Callable[..., Any]](function: F) -> F:
    return numba.njit(**_OPTIONS)(function)


def inline[F: Callable[..., Any]](function: F) -> F:
    return numba.njit(forceinline=True, **_OPTIONS)(function)


def c_function(function: Callable[[int], int]) -> Any:
    """A function that C can call, with one word, for another."""
    options: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
    return numba.cfunc(types.int64(types.int64), **options)(function)


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make a function that kernels can call out of `emit(builder, *arguments)`."""

    def define(emit: Callable[..., Any]) -> Any:
        def stub() -> None: ...

        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            given = zip(arguments, signature.args, parameters, strict=True)
            value = emit(builder, *(context.cast(builder, *each) for each in given))
            return context.get_dummy_value() if result is types.void else value

        stub.__name__ = emit.__name__
        type_callable(stub)(lambda _: _typer(result, len(parameters)))
        lower_builtin(stub, *[types.Any] * len(parameters))(lower)
        return stub

    return define


def _typer(result: Any, count: int) -> Any:
    """Numba reads the number of arguments from the signature."""
    return (
        lambda a: result,
        lambda a, b: result,
        lambda a, b, c: result,
        lambda a, b, c, d: result,
    )[count - 1]


def define_operator(operation: Any, result: Any, kinds: tuple[Any, Any], emit: Any) -> None:
    def typer(left: Any, right: Any) -> Any:
        return result(left) if isinstance(left, kinds[0]) and isinstance(right, kinds[1]) else None

    type_callable(operation)(lambda _: typer)
    lower_builtin(operation, *kinds)(emit)


define_operator(
    operator.add,
    lambda pointer: pointer,
    (types.CPointer, types.Integer),
    lambda context, builder, signature, pair: builder.gep(pair[0], [pair[1]]),
)
type_callable(bool)(lambda _: lambda p: types.boolean if isinstance(p, types.CPointer) else None)
lower_builtin(bool, types.CPointer)(
    lambda context, builder, signature, values: cgutils.is_not_null(builder, values[0])
)


class _Struct(types.Type):
    """A pointer to a C struct."""

    def __init__(self, name: str, fields: dict[str, Any]) -> None:
        self.fields = fields
        super().__init__(name)


register_model(_Struct)(models.OpaqueModel)
Words = NewType("Words", list[int])
Int32 = NewType("Int32", int)
_TYPES: dict[Any, Any] = {int: types.int64, Int32: types.int32, Words: WORDS, Floats: FLOATS}


@infer_getattr
class _Fields(AttributeTemplate):
    key = _Struct

    def generic_resolve(self, struct: _Struct, name: str) -> Any:  # type: ignore[override]
        return struct.fields.get(name)


def _field(context: Any, builder: Any, struct: _Struct, pointer: Any, name: str) -> Any:
    layout = ir.LiteralStructType([context.get_value_type(t) for t in struct.fields.values()])
    typed = builder.bitcast(pointer, layout.as_pointer())
    return cgutils.gep_inbounds(builder, typed, 0, list(struct.fields).index(name))


@lower_getattr_generic(_Struct)
def _get(context: Any, builder: Any, struct: _Struct, pointer: Any, name: str) -> Any:
    return builder.load(_field(context, builder, struct, pointer, name))


@lower_setattr_generic(_Struct)
def _set(context: Any, builder: Any, signature: Any, arguments: Any, name: str) -> None:
    struct, given = signature.args
    value = context.cast(builder, arguments[1], given, struct.fields[name])
    builder.store(value, _field(context, builder, struct, arguments[0], name))


def struct[T](cls: type[T]) -> type[T]:
    """Lay a class's annotated fields out as C would, its bases' first."""
    fields = {name: _TYPES[hint] for name, hint in get_type_hints(cls).items()}
    _TYPES[cls] = _Struct(cls.__name__, fields)
    return cls


def at_address(kind: Any) -> Any:
    """A function from an address to the struct, `Words` or `Floats` that lie there."""
    pointer = _TYPES[kind]

    @intrinsic
    def convert(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(pointer))

        return pointer(types.int64), emit

    return convert


def address_of(symbol: str) -> Any:
    """A function that gives the address of a C function of one argument. Pass it 0."""

    def emit(builder: Any, _: Any) -> Any:
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(WORD, [WORD]), symbol
        )
        return builder.ptrtoint(function, WORD)

    return instruction(types.int64, types.int64)(emit)


@instruction(types.int64, types.int64, types.int64)
def call(builder: Any, function: Any, argument: Any) -> Any:
    """Call the C function at an address."""
    pointer = builder.inttoptr(function, ir.FunctionType(WORD, [WORD]).as_pointer())
    return builder.call(pointer, [argument])


@instruction(types.int64, types.int64)
def stack_words(builder: Any, count: Any) -> Any:
    """The address of that many words, which last until the function returns."""
    return builder.ptrtoint(builder.alloca(WORD, count), WORD)


@instruction(types.int64, types.int64, types.int64)
def fetch_and_add(builder: Any, address: Any, amount: Any) -> Any:
    return builder.atomic_rmw(
        "add", builder.inttoptr(address, WORD.as_pointer()), amount, "acq_rel"
    )
