"""Find the layers of any linen module, and read or change their outputs, without editing it."""

import fnmatch
import functools
import inspect
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import flax.linen as nn
import jax
from flax.traverse_util import flatten_dict
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from fcm_jax.errors import InputError
from fcm_jax.models.layers import UNJOINED, ConvLayer, Joined
from fcm_jax.models.types import Variables
from fcm_jax.ops import reference

type Layers = type | str | Sequence[type | str] | Callable[[nn.Module], bool] | None
"""Picks layers: by class, by a pattern for the name such as "block*", or by a test of the module.
None picks the conv layers."""

CONVS = (ConvLayer, nn.Conv, nn.ConvLocal, nn.ConvTranspose)
COLLECTION = "fcm_jax_watched"
"""Must be mutable if a layer is to be watched inside `nn.remat` or `nn.jit`."""


def mode_arguments(module: nn.Module, train: bool) -> dict[str, Any]:
    """The keyword by which a module's `__call__` is told whether it is training, if it has one."""
    if isinstance(module, nn.Sequential):  # It hands its keywords to its first layer.
        first = module.layers[0]
        return mode_arguments(first, train) if isinstance(first, nn.Module) else {}
    parameters = inspect.signature(type(module).__call__).parameters
    usual = {"train": train, "training": train, "is_training": train, "deterministic": not train}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    named = {name: value for name, value in usual.items() if name in parameters}
    return named or ({"train": train} if takes_any else {})


class Watch:
    """Notes the output of each picked layer in one forward pass, in the order of their calls.

    A layer's name is its path below `root`, with dots. A second call of one layer is "name#2".
    Layers inside a picked one are passed over. An output becomes `change(name, output)`, and
    with `isolate`, no gradient passes through a picked layer to its inputs.
    """

    def __init__(
        self,
        layers: Layers = None,
        root: tuple[str, ...] = (),
        change: Callable[[str, Array], Array] = lambda _, output: output,
        isolate: bool = False,
    ) -> None:
        self.paths: dict[str, tuple[str, ...]] = {}
        self._layers, self._root, self._change, self._isolate = layers, root, change, isolate
        self._outputs: dict[str, Array] = {}
        self._calls = Counter[str]()
        self._others: dict[str, None] = {}
        self._inside = False

    @contextmanager
    def running(self) -> Iterator[None]:
        self._trace, earlier = get_opaque_trace_state(), _running.get()
        token = _running.set((*earlier, self))
        try:
            with nullcontext() if earlier else nn.intercept_methods(_intercept_for_all):
                yield
        finally:
            _running.reset(token)

    def outputs(self, sown: Variables | None = None) -> OrderedDict[str, Array]:
        """`sown` holds the variables that the forward pass gave back."""
        if not self.paths:
            what = "conv layer" if self._layers is None else f"layer that matches {self._layers!r}"
            raise InputError(
                f"the module calls no {what}. Pick others with `layers`, by class or by name. "
                f"It calls: {', '.join(list(self._others)[:12]) or 'no submodule at all'}"
            )
        found = {path[-1]: x for path, x in flatten_dict((sown or {}).get(COLLECTION, {})).items()}
        found |= self._outputs
        return OrderedDict((name, found[name]) for name in self.paths)

    def intercept(self, method: Any, context: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = context.module
        joining = isinstance(module, ConvLayer) and context.method_name == "joined"
        called = (joining or context.method_name == "__call__") and module.scope is not None
        if self._inside or not called or not self._picks(module):
            return method(*args, **kwargs)
        if not joining:
            return self._run(module, method, args, kwargs)
        # The tap and the sum with the shortcut must follow from the changed activation.
        x, (shortcut, rectified, tap_stride) = args
        y = self._run(module, lambda x: method(x, UNJOINED, **kwargs).activation, (x,), {})
        rectify = reference.relu if rectified else None
        return Joined(x, y, *reference.join(y, shortcut, rectify, tap_stride))

    def _picks(self, module: nn.Module) -> bool:
        if not (name := self._name(module)):
            return False
        self._others[f"{name} ({type(module).__name__})"] = None
        layers = CONVS if self._layers is None else self._layers
        if callable(layers) and not isinstance(layers, type):
            return layers(module)
        return any(
            _matches(name, each) if isinstance(each, str) else isinstance(module, each)
            for each in ([layers] if isinstance(layers, type | str) else layers)
        )

    def _name(self, module: nn.Module) -> str:
        return ".".join(module.path[len(self._root) :])

    def _run(self, module: nn.Module, method: Any, args: Any, kwargs: Any) -> Any:
        if self._isolate:
            args, kwargs = jax.tree.map(_without_gradient, (args, kwargs))
        self._inside = True
        try:
            result = method(*args, **kwargs)
        finally:
            self._inside = False
        self._calls[name := self._name(module)] += 1
        name += f"#{self._calls[name]}" if self._calls[name] > 1 else ""
        first, *rest = result if type(result) is tuple else (result,)
        if not isinstance(first, Array):
            raise InputError(f"layer {name} must return an array, not a {type(first).__name__}")
        self._keep(module, name, output := self._change(name, first))
        return (output, *rest) if type(result) is tuple else output

    def _keep(self, module: nn.Module, name: str, output: Array) -> None:
        self.paths[name] = module.path
        if get_opaque_trace_state() == self._trace:
            self._outputs[name] = output
        elif module.is_mutable_collection(COLLECTION):
            module.put_variable(COLLECTION, name, output)
        else:
            raise InputError(
                f"layer {name} runs inside a transformation such as nn.scan, which its output "
                "cannot leave. With `layers`, pick modules outside it."
            )


_running: ContextVar[tuple[Watch, ...]] = ContextVar("watches", default=())


def _intercept_for_all(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A watch inside the model, for its head, must see what one outside it has changed."""
    for watch in _running.get():
        method = functools.partial(watch.intercept, method, context)
    return method(*args, **kwargs)


def _matches(name: str, pattern: str) -> bool:
    """A pattern may leave out the start of a name, so that a wrapper makes no difference."""
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"*.{pattern}")


def _without_gradient(value: object) -> object:
    return lax.stop_gradient(value) if isinstance(value, Array) else value
