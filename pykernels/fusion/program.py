"""Ops that were captured once, as a program that runs them again with next to no Python.

Our own ops run natively, many to a call, on memory that is planned in advance. PyTorch's are called
in between. A program is never changed, so threads can share it.
"""

import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C

# A run's bases. Each tensor that is not part of these two has one of its own after them.
_ABSOLUTE, _WORKSPACE, _FIRST_INPUT = range(3)
_ALIGNMENT = 64
_MOST_KEPT_BYTES = 256 << 20


class _Workspaces(list[Tensor]):
    """Those that no run is using. All programs share them, and they end with the last."""

    def borrow(self, size: int) -> Tensor:
        """The latest one to be given back, if it is large enough: that is still in the caches."""
        with contextlib.suppress(IndexError):
            if (workspace := self.pop()).nbytes >= size:
                return workspace
        with torch.inference_mode(False):  # or only that mode could write to it
            return _allocate(Memory(Geometry((size,), (1,), torch.uint8), size, True))

    def give_back(self, workspace: Tensor) -> None:
        if workspace.nbytes <= _MOST_KEPT_BYTES:
            self.append(workspace)


_shared: weakref.WeakValueDictionary[None, _Workspaces] = weakref.WeakValueDictionary()


class Geometry(NamedTuple):
    shape: Sequence[int]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(x: Tensor) -> "Geometry":
        return Geometry(x.shape, x.stride(), x.dtype)


@dataclasses.dataclass(eq=False)
class Memory:
    """The storage of an input, of an empty tensor or of a PyTorch op's result."""

    geometry: Geometry  # of that tensor
    size: int
    is_blank: bool  # no op brings it, so the program has to
    first: int = -1  # the steps that use it
    last: int = -1
    base: int = _WORKSPACE
    offset: int = 0


class View(NamedTuple):
    memory: Memory
    offset: int  # in bytes
    geometry: Geometry

    def tensor(self, bases: list[Any]) -> Tensor:
        memory, offset, geometry = self
        base: Tensor = bases[memory.base]
        if memory.base == _WORKSPACE:
            base = base.view(geometry.dtype)
        elif offset == 0 and geometry == memory.geometry:
            return base
        start = base.storage_offset() + (memory.offset + offset) // geometry.dtype.itemsize
        return base.as_strided(geometry.shape, geometry.strides, start)


class NativeStep(NamedTuple):
    task: _C.Captured
    buffers: list[View | Tensor]  # the tensors are constants

    def places(self) -> list[tuple[int, int]]:
        return [
            (x.memory.base, x.memory.offset + x.offset)
            if isinstance(x, View)
            else (_ABSOLUTE, x.data_ptr())
            for x in self.buffers
        ]


class TorchStep(NamedTuple):
    op: Callable[..., Any]
    arguments: list[Any]  # with views among them, or in lists
    options: dict[str, Any]
    made: dict[int, Memory]  # by their place among the results

    def run(self, bases: list[Any], addresses: list[int]) -> None:
        op, arguments, options, made = self
        results = op(*_filled(arguments, bases), **options)
        for index, memory in made.items():
            result = results if type(results) is Tensor else results[index]
            if result.shape != memory.geometry.shape:
                raise RuntimeError(f"{op} gave another shape than for the same arguments before")
            if result.stride() != memory.geometry.strides:  # PyTorch has changed its kernel
                result = _allocate(memory).copy_(result)
            bases[memory.base], addresses[memory.base] = result, result.data_ptr()


class _Stage(NamedTuple):
    """Native steps, and then at most one of PyTorch's."""

    allocations: list[Memory]
    native: _C.Program | None
    step: TorchStep | None
    frees: list[int]


class Program:
    def __init__(
        self,
        steps: list[NativeStep | TorchStep],
        inputs: list[Memory],
        others: list[Memory],
        outputs: list[View],
    ) -> None:
        escaping = {view.memory for view in outputs}
        shared = [x for x in others if x.is_blank and x not in escaping]
        own = [x for x in others if not x.is_blank or x in escaping]
        for base, memory in enumerate([*inputs, *own], _FIRST_INPUT):
            memory.base = base
        self._steps = steps  # keeps the constants alive
        self._outputs, self._own_count, self._workspace_size = outputs, len(own), _arrange(shared)
        self._workspaces, self._stages = _shared.setdefault(None, _Workspaces()), []
        ends = [i + 1 for i, step in enumerate(steps) if isinstance(step, TorchStep)]
        for begin, end in itertools.pairwise(sorted({0, *ends, len(steps)})):
            tasks = [(x.task, x.places()) for x in steps[begin:end] if isinstance(x, NativeStep)]
            last = steps[end - 1]
            stage = _Stage(
                [x for x in own if x.is_blank and begin <= x.first < end],
                _C.Program(tasks) if tasks else None,
                last if isinstance(last, TorchStep) else None,
                [x.base for x in own if x not in escaping and begin <= x.last < end],
            )
            self._stages.append(stage)

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """The inputs must have the forms of those that were captured, and overlap as they did."""
        workspace = self._workspaces.borrow(self._workspace_size)
        bases: list[Any] = [None, workspace, *inputs, *[None] * self._own_count]
        addresses = [0 if x is None else x.data_ptr() for x in bases]
        with torch._C._DisableAutocast():  # the steps have their casts
            for allocations, native, step, frees in self._stages:
                for memory in allocations:
                    bases[memory.base] = _allocate(memory)
                    addresses[memory.base] = bases[memory.base].data_ptr()
                if native is not None:
                    native.run(addresses)
                if step is not None:
                    step.run(bases, addresses)
                for base in frees:
                    bases[base] = None
        self._workspaces.give_back(workspace)
        return [view.tensor(bases) for view in self._outputs]


def _filled(values: list[Any], bases: list[Any]) -> list[Any]:
    return [
        x.tensor(bases) if type(x) is View else _filled(x, bases) if type(x) is list else x
        for x in values
    ]


def _allocate(memory: Memory) -> Tensor:
    shape, strides, dtype = memory.geometry
    x = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    _C.prefer_huge_pages(x.data_ptr(), memory.size)
    return x


def _arrange(memories: list[Memory]) -> int:
    """Gives each the lowest offset that is free while it is used, the largest first."""
    placed: list[Memory] = []
    total = _ALIGNMENT
    for memory in sorted(memories, key=lambda x: -x.size):
        rivals = [x for x in placed if x.first <= memory.last and memory.first <= x.last]
        for rival in sorted(rivals, key=lambda x: x.offset):
            if memory.offset + memory.size > rival.offset:
                memory.offset = max(memory.offset, _end(rival))
        placed.append(memory)
        total = max(total, _end(memory))
    return total


def _end(memory: Memory) -> int:
    return memory.offset + -(-memory.size // _ALIGNMENT) * _ALIGNMENT
