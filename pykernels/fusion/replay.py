"""Runs a model's inference on the CPU as one program, without its Python.

That is right only if the Python has been found to be pure. Its ops then follow from its modules,
the inputs' form and a few other names, all of which are compared at each call.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C, coverage
from ..nn.folded import holders
from ..nn.patterns import has_hooks
from . import purity
from .capture import Programs, may_replay

_LONGEST_REST = 255  # calls
# For a model that is fused but not folded:
_FIRST_REST = 2  # calls in a row without a gradient before it is looked at
_CALLS_TO_REPAY = 32  # a capture
_MOST_VALUES = 1 << 20  # in the inputs. Beside more, Python's time is lost in the kernels'


class _State:
    """All that a model's Python can depend on, and the programs that were made from it."""

    def __init__(self, model: nn.Module, is_live: bool, on_deletion: Callable[[], None]) -> None:
        # The model's attributes refer to this, so it has to let go of them when the model ends.
        self.model: Any = weakref.ref(model, lambda _: on_deletion())
        modules = list(model.modules())
        self.parts = modules[1:]
        self.calls, self.was_vetted = 0, False
        self.bindings: list[purity.Binding] = []

        tables = [table for x in modules for table in (vars(x), x._parameters, x._buffers)]
        values = [value for table in tables for value in table.values()]
        self.tensors = [x for x in values if isinstance(x, Tensor)]
        self.lists = [x for x in values if type(x) is list]
        self.is_suitable = all(map(coverage.is_ordinary, self.tensors)) and not any(
            [x.training or has_hooks(x) for x in modules]
        )
        if not self.is_suitable:
            self.tensors = []
        self.programs = Programs(self.tensors, is_live)
        self.versioned = [x for x in self.tensors if not (is_live or x.is_inference())]
        self.live = self.tensors if is_live else []  # `.data` may give one another form
        self.stamps = self._stamps()

        classes = [x for x in purity.classes_of(modules) if x.__module__ != "builtins"]
        self.holders: list[Any] = [*tables, *self.lists, *classes]
        for module in modules:
            self.holders += module._modules, module._forward_hooks, module._forward_pre_hooks
        # Only prefetched: the kernels evict all that `holds` reads, and each miss would be serial.
        addresses = list(map(id, modules))
        for x in self.tensors:
            addresses += id(x), x._cdata, x._cdata + 128, x.untyped_storage()._cdata
        self.contents = _C.contents_of(self.holders, addresses)

    def _stamps(self) -> tuple[Any, ...]:
        return (
            type(self.model()),
            list(map(type, self.parts)),
            list(map(Tensor.data_ptr, self.tensors)),
            [(x.shape, x.stride(), x.dtype) for x in self.live],
            list(map(operator.attrgetter("_version"), self.versioned)),
        )

    def holds(self) -> bool:
        return (
            _C.still_hold(self.holders, *self.contents)
            and self._stamps() == self.stamps
            and all([look_up() is value for look_up, value in self.bindings])
        )

    def suits(self, inputs: list[Tensor]) -> bool:
        needs_grad = operator.attrgetter("requires_grad")
        return (
            self.is_suitable
            and sys.gettrace() is None  # a debugger has to see the lines
            and not (torch.is_grad_enabled() and any(map(needs_grad, inputs + self.tensors)))
        )

    def vet(self, forward: Callable[[], Any]) -> tuple[Any, bool]:
        """Calls it, and says whether a program may stand for that call."""
        with purity.lines_that_run() as ran:
            result = forward()
        modules = [self.model(), *self.parts]
        bindings = purity.bindings_if_pure(modules, self.tensors, self.lists, ran)
        if self.was_vetted:
            self.bindings = self.bindings + (bindings or [])
        return result, bindings is not None and self.holds()


class Replayer:
    """For a folded model."""

    is_live = False  # programs read the weights anew at each call
    calls_to_repay = 1

    def __init__(self) -> None:
        self._state: _State | None = None
        self._rest = self._last_rest = 0
        holders.add(self)

    def forget(self) -> None:
        """A model that keeps changing is looked at less and less often."""
        state, self._state = self._state, None
        if state is not None:
            is_repaid = state.calls >= self.calls_to_repay
            rest = 0 if is_repaid else min(2 * self._last_rest + 1, _LONGEST_REST)
            self._rest = self._last_rest = rest

    def call(self, forward: Callable[..., Any], model: nn.Module, inputs: list[Any]) -> Any:
        """forward(model, *inputs)"""
        state = self._current(model) if may_replay(inputs) and not has_hooks(model) else None
        if state is None or not state.suits(inputs):
            return forward(model, *inputs)
        call = functools.partial(forward, model, *inputs)
        if state.was_vetted:
            return state.programs.call(call, inputs, vet=state.vet)
        # Python that we know nothing of may not bear the recorder, so one call is only traced.
        state.programs.expect(inputs)
        result, state.is_suitable = state.vet(call)
        state.was_vetted = True
        return result

    def _current(self, model: nn.Module) -> _State | None:
        state = self._state
        if state is not None and state.holds():
            state.calls += 1
            return state
        self.forget()
        self._rest -= 1
        state = self._state = _State(model, self.is_live, self.forget) if self._rest < 0 else None
        return state


class LiveReplayer(Replayer):
    """For a model that is only fused, and so may go on to train or to move to a GPU."""

    is_live, calls_to_repay = True, _CALLS_TO_REPAY

    def __init__(self) -> None:
        super().__init__()
        self._rest = _FIRST_REST

    def call(self, forward: Callable[..., Any], model: nn.Module, inputs: list[Any]) -> Any:
        if not (model.training or torch.is_grad_enabled()) and _are_small(inputs):
            return super().call(forward, model, inputs)
        self.forget()  # which lets go of the weights and the workspace
        self._rest = self._last_rest + _FIRST_REST
        return forward(model, *inputs)


def _are_small(inputs: list[Any]) -> bool:
    """A tracer would record the question."""
    return not coverage.is_traced() and all(
        [type(x) is Tensor and x.is_cpu and x.numel() <= _MOST_VALUES for x in inputs]
    )
