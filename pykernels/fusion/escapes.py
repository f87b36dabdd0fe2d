"""The ways by which a tensor reaches C++ unseen by any torch function mode.

Autograd Functions, torch.func, TorchScript and compiled functions must not get a stand-in. Each
passes through Python first, and there we run what has been recorded. Outside a fused `forward`,
these patches only test that no mode is active.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._functorch import eager_transforms, vmap
from torch.autograd.function import FunctionMeta

from .compiling import begin_no_graph_in
from .scope import paused

_SETUP = "setup_context"
_ENTRANCES = (
    (vmap, "_flat_vmap"),
    (eager_transforms, "_vjp_with_argnums"),
    (eager_transforms, "_jvp_with_argnums"),
    (eager_transforms, "grad_and_value_impl"),
    (eval_frame, "_callback_from_stance"),
    (torch._C.ScriptFunction, "__call__"),
    (torch._C.ScriptMethod, "__call__"),
    (type(torch.autograd.Variable), "__call__"),
    # Another stream takes everything before an event to have been launched.
    (torch.cuda.Event, "record"),
    (torch.cuda, "synchronize"),
)


@functools.cache
def watch() -> None:
    setattr(FunctionMeta, _SETUP, _SetupContext())
    for owner, name in _ENTRANCES:
        setattr(owner, name, _unrecorded(getattr(owner, name)))


class _SetupContext:
    """A Function's `apply` looks this attribute up before it links the gradients. Dynamo in torch
    2.16 refuses a metaclass that has its own `__getattribute__`, so this is a descriptor."""

    @begin_no_graph_in
    def __get__(self, cls: type | None, _: type) -> Any:
        if cls is None:
            return self
        if torch._C._len_torch_function_stack():
            with paused():
                pass
        for base in cls.__mro__:
            if _SETUP in vars(base):
                value = vars(base)[_SETUP]
                return value.__get__(None, cls) if hasattr(value, "__get__") else value
        raise AttributeError(_SETUP)

    def __set__(self, cls: type, value: Any) -> None:
        self._stand_aside(setattr, cls, _SETUP, value)

    def __delete__(self, cls: type) -> None:
        self._stand_aside(delattr, cls, _SETUP)

    def _stand_aside(self, change: Callable[..., None], *arguments: Any) -> None:
        delattr(FunctionMeta, _SETUP)
        try:
            change(*arguments)
        finally:
            setattr(FunctionMeta, _SETUP, self)


def _unrecorded(function: Callable[..., Any]) -> Callable[..., Any]:
    @begin_no_graph_in
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not torch._C._len_torch_function_stack():
            return function(*args, **kwargs)
        with paused():
            return function(*args, **kwargs)

    return wrapper
