"""Makes programs from the ops that a function calls, for the forms of input that keep coming.

The function's ops must follow from that form, and from tensors that are made before it is called
and that stay as they are. Ops are followed by their memory, so views leave no step behind.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C, backends, coverage, journal
from .program import Geometry, Memory, NativeStep, Program, TorchStep, View

_MOST_FORMS = 16
_RUNNING_AFFINE = torch.ops.pykernels.running_affine.default
_EMPTY = re.compile(r"aten::(new_)?empty(_like|_strided)?")
_UNREPEATABLE = ("aten::lift_fresh", "aten::resize_", "aten::resize_as_", "aten::set_")
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def may_replay(inputs: list[Tensor]) -> bool:
    """Whether these suit a program, and nothing is at work that has to see each op."""
    return (
        bool(inputs)
        and all([type(x) is Tensor and _is_simple(x) and not vars(x) for x in inputs])
        and coverage.covers_input(inputs[0])
        and all(map(Tensor.data_ptr, inputs))
        and not journal.books
        and not torch._C._len_torch_function_stack()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._autograd._profiler_enabled()
    )


def _trust(function: Callable[[], Any]) -> tuple[Any, bool]:
    return function(), True


class Programs:
    """Those of one function. The second of two calls in a row on one form is captured.

    With `is_live`, they keep nothing that is derived from the constants, whose values may change.
    """

    def __init__(self, constants: Sequence[Tensor], is_live: bool = False) -> None:
        self._is_live = is_live
        # While these are held, no other tensor can have one of their addresses.
        self._storages = {x.untyped_storage() for x in constants}
        self._known: list[tuple[Any, Program | None, TreeSpec]] = []
        self._latest: Any = None

    def expect(self, inputs: list[Tensor]) -> None:
        """Counts a call that is made elsewhere."""
        self._latest = _form_of(inputs, None)

    def call(
        self,
        function: Callable[[], Any],
        inputs: list[Tensor],
        detail: Any = None,
        vet: Callable[[Callable[[], Any]], tuple[Any, bool]] = _trust,
    ) -> Any:
        """function(), or what a program makes of these inputs.

        `detail` is part of the form. `vet` makes a call that is captured, and may reject it.
        """
        form = _form_of(inputs, detail)
        for known, program, tree in self._known:
            if known == form:
                return function() if program is None else tree.unflatten(program.run(inputs))
        is_repeated, self._latest = self._latest == form, form
        if not is_repeated or len(self._known) >= _MOST_FORMS:
            return function()
        with _Recorder(inputs, self._storages if self._is_live else None) as recorder:
            result, is_accepted = vet(function)
        is_accepted &= self._storages.isdisjoint([x.untyped_storage() for x in inputs])
        outputs, tree = tree_flatten(result)
        self._known.append((form, recorder.program(outputs) if is_accepted else None, tree))
        return result


def _form_of(inputs: list[Tensor], detail: Any) -> Any:
    overlaps = []
    if len(inputs) > 1:
        firsts: dict[int, tuple[int, int]] = {}
        for index, x in enumerate(inputs):
            first, start = firsts.setdefault(x.untyped_storage()._cdata, (index, x.data_ptr()))
            overlaps.append((first, x.data_ptr() - start))
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    forms = [(x.shape, x.stride(), x.dtype) for x in inputs]
    return forms, overlaps, autocast, torch.get_default_dtype(), backends.instruction_set(), detail


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor], live: set[torch.UntypedStorage] | None) -> None:
        super().__init__()
        self.live = live  # if given, the only constants, which each run reads anew
        self.places: Any = WeakIdKeyDictionary()  # of storages: a Memory, and its address now
        self.inputs = [Memory(Geometry.of(x), 0, False) for x in inputs]
        for x, memory in zip(inputs, self.inputs, strict=True):
            self.places.setdefault(x.untyped_storage(), (memory, x.data_ptr()))
        self.others: list[Memory] = []
        self.steps: list[NativeStep | TorchStep] = []
        self.is_complete = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, returned = kwargs or {}, []
        was_complete, self.is_complete = self.is_complete, False  # in case the op raises
        task = _C.capture(lambda: returned.append(func(*args, **options)))
        results = [x for x in tree_leaves(returned) if x is not None]
        tensors = _tensors(args)
        if was_complete and not _tensors(options) and self.can_repeat(func, args, results):
            self.is_complete = True
            if _EMPTY.fullmatch(func._schema.name):
                self.add_memory(results[0], is_blank=True)
            elif func is _RUNNING_AFFINE and self.are_fixed(tensors[:-1]):
                del self.places[tensors[-1].untyped_storage()]  # the table is part of the snapshot
            elif task is not None:
                by_address = {x.data_ptr(): x for x in tensors}
                buffers = self.used([by_address[address] for address in task.addresses()])
                self.steps.append(NativeStep(task, buffers))
            else:
                self.add_torch_step(func, args, options, tree_leaves(returned))
        return returned[0]

    def can_repeat(self, func: Any, args: Any, results: list[Any]) -> bool:
        """Not if values may decide what Python does next, or which shape a tensor has."""
        tensors, name = _tensors(args), func._schema.name
        if (
            name in _UNREPEATABLE
            or not _DATA_DEPENDENT.isdisjoint(func.tags)
            or not all([isinstance(x, Tensor) and _is_simple(x) for x in tensors + results])
            or not all([x.is_floating_point() or self.is_constant(x) for x in tensors])
        ):
            return False
        if torch.Tag.inplace_view in func.tags:  # it would not reach a tensor of the caller's
            return self.places.get(args[0].untyped_storage(), [None])[0] in self.others
        pairs = zip(func._schema.arguments, args, strict=False)
        written = [x for formal, x in pairs if formal.alias_info and formal.alias_info.is_write]
        return not any(map(self.is_constant, _tensors(written)))

    def add_torch_step(self, func: Any, args: Any, options: Any, results: list[Any]) -> None:
        read = [x.untyped_storage() for x in _tensors(args)]
        is_new = [x is not None and x.untyped_storage() not in read for x in results]
        if any(is_new) or (func._schema.is_mutable and torch.Tag.inplace_view not in func.tags):
            made = {i: self.add_memory(x, False) for i, x in enumerate(results) if is_new[i]}
            self.steps.append(TorchStep(func, self.used(args), options, made))

    def is_constant(self, x: Tensor) -> bool:
        return x.untyped_storage() not in self.places

    def are_fixed(self, tensors: list[Tensor]) -> bool:
        return self.live is None and all(map(self.is_constant, tensors))

    def add_memory(self, x: Tensor, is_blank: bool) -> Memory:
        memory = Memory(Geometry.of(x), x.untyped_storage().nbytes(), is_blank)
        if not is_blank:
            memory.first = memory.last = len(self.steps)
        self.places[x.untyped_storage()] = memory, x.data_ptr()
        self.others.append(memory)
        return memory

    def used(self, values: Sequence[Any]) -> list[Any]:
        """The values as the next step will find them."""
        return [
            self.used(x) if isinstance(x, list) else self.view(x) if isinstance(x, Tensor) else x
            for x in values
        ]

    def view(self, x: Tensor) -> View | Tensor:
        if self.is_constant(x):
            # Any other is derived from them, as a weight in autocast's cache is.
            self.is_complete &= self.live is None or x.untyped_storage() in self.live
            return x.detach()
        memory, start = self.places[x.untyped_storage()]
        self.is_complete &= x.dtype == memory.geometry.dtype and x.numel() > 0
        memory.last = len(self.steps)
        if memory.first < 0:
            memory.first = memory.last
        return View(memory, x.data_ptr() - start, Geometry.of(x))

    def program(self, results: list[Any]) -> Program | None:
        if not self.is_complete or not all(
            [type(x) is Tensor and not (x.requires_grad or self.is_constant(x)) for x in results]
        ):
            return None
        outputs, others = self.used(results), [x for x in self.others if x.first >= 0]
        return Program(self.steps, self.inputs, others, outputs) if self.is_complete else None


def _is_simple(x: Tensor) -> bool:
    return coverage.is_ordinary(x) and x.is_cpu and not (x.is_neg() or x.is_complex())


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
