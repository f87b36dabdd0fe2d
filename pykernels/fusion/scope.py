"""Records calls while a fused module runs, and runs them when anything else could tell."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .. import interception
from . import graph_replay, matching
from .graph import Node, Pending
from .recording import RULES, nodes_for
from .settings import Settings, state
from .snapshot import Snapshot
from .tape import Tape

# What a stand-in answers by itself. Not `device`: activation checkpointing asks for that just
# before it hands its arguments to C++, and must by then have real ones.
_QUERIES = frozenset(
    [Tensor.dim, Tensor.size, Tensor.numel, Tensor.is_floating_point, Tensor.__len__]
    + [getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "is_cuda", "is_cpu")]
)


class Scope(interception.Interceptor):
    def __init__(self, snapshot: Snapshot | None) -> None:
        self.snapshot, self.settings, self.tape = snapshot, Settings(), Tape()

    def records(self) -> bool:
        return state() == self.settings.state

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _QUERIES or torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        rule = RULES.get(func)
        if rule is not None and state() == self.settings.state:
            options = kwargs
            if Pending in map(type, kwargs.values()):
                options = dict(zip(kwargs, nodes_for(kwargs.values()), strict=True))
            try:
                node = rule(self.tape, *nodes_for(args), **options)
            except TypeError:  # another of the function's signatures
                node = None
            if node is not None:
                return node.stand_in()
        if self.tape.nodes:
            if func == _REQUIRES_GRAD and type(args[0]) is Pending:
                return args[0].node.requires_grad
            # Collectives must start in the same order on every rank, and any call may start one.
            if self.tape.has_collectives or self._uses(args) or (kwargs and self._uses(kwargs)):
                self.flush()
        return self.pass_on(func, args, kwargs)

    def pass_on(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def _uses(self, value: Any) -> bool:
        if isinstance(value, (tuple, list)):
            return any(map(self._uses, value))
        if isinstance(value, Tensor):
            return self.tape.uses(value)
        if isinstance(value, slice):
            return self._uses((value.start, value.stop, value.step))
        return isinstance(value, dict) and any(map(self._uses, value.values()))

    def flush(self) -> None:
        """Runs what has been recorded. This mode must be off."""
        nodes, self.tape = self.tape.nodes, Tape()
        run: Any = matching.run if self.snapshot is None else graph_replay.run
        if nodes and self.records():
            run(nodes, self.snapshot)
        elif nodes:
            with self.settings.restored():
                run(nodes, self.snapshot)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The function may give a node in place of a tensor."""
        try:
            torch._C._push_on_torch_function_stack(self)
            try:
                result = function(*args, **kwargs)
            finally:
                torch._C._pop_torch_function_stack()
            if type(result) is Pending and len(vars(result)) == 1:
                result = result.node  # a stand-in that only the caller gets need not become real
            if type(result) is Node and result.holder() is None:
                result.holder = weakref.ref(self)
            elif type(result) is Node:
                result = result.stand_in()
        except KeyboardInterrupt:
            self.tape = Tape()
            raise
        finally:
            self.flush()  # after an error too: a hook may have kept an output and then raised
        return result.deferred().x if type(result) is Node else result


_REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


def paused() -> contextlib.AbstractContextManager[None]:
    """Runs what this thread has recorded, and records nothing in between."""
    return _paused() if torch._C._len_torch_function_stack() else _UNCHANGED


_UNCHANGED = contextlib.nullcontext()


@contextlib.contextmanager
def _paused() -> Iterator[None]:
    modes: list[Any] = []
    if any(isinstance(mode, Scope) for mode in torch.overrides._get_current_function_mode_stack()):
        while not (modes and isinstance(modes[-1], Scope)):
            modes.append(torch._C._pop_torch_function_stack())
    scope, others = modes[-1:], modes[-2::-1]
    for mode in others:
        torch._C._push_on_torch_function_stack(mode)
    try:
        for mode in scope:
            mode.flush()
        yield
    finally:
        for _ in others:
            torch._C._pop_torch_function_stack()
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)
