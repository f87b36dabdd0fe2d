"""Decides whether other people's Python, on the lines that ran, did nothing but call tensor ops.

If so, nobody can tell whether it runs again. It must store nothing, and read only its arguments,
its model, and values that cannot change. Whatever this file does not know counts against it.
"""

import builtins
import collections
import contextlib
import dis
import functools
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .compiling import begin_no_graph_in

Lines = dict[types.CodeType, set[int | None]]
Binding = tuple[Callable[[], Any], Any]  # a way to look something up, and what it gave

_KNOWN_SOURCES = ("pykernels.", "torch.nn.modules.")
_LIBRARIES = ("pykernels.", "torch.")  # their lines are not traced
_CONSTANTS = (
    *(type(None), type(...), bool, int, float, str),
    *(torch.dtype, torch.device, torch.memory_format),
)
_HARMLESS = (
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, iter, len, list, map),
    *(max, min, next, pow, range, reversed, round, slice, sorted, str, sum, super, tuple, zip),
    *(operator.add, operator.mul, collections.OrderedDict, Tensor, torch.Size),
    *(torch._assert, torch.jit.is_scripting, torch.jit.is_tracing),  # type: ignore[attr-defined]
)
_STATISTICS_OF_USE = ("torchvision.utils", "_log_api_usage_once")  # once is long past
# A tensor's attributes that are no ops and yet follow from its form, and the reverse.
_FORM = {"shape", "ndim", "dtype", "device", "is_cuda", "float", "half", "bfloat16", "T"}
_NOT_FORM = {
    *("backward", "data", "is_leaf", "is_inference", "is_pinned", "is_set_to", "output_nr"),
    *("requires_grad_", "retain_grad", "retains_grad", "storage_offset"),
    *("grad", "name", "names", "requires_grad", "tolist"),
}
_LOCAL_WRITES = ("_FAST", "_SUBSCR", "_SLICE")  # every container in reach is new, or watched
_REFUSED = ("STORE_", "DELETE_", "IMPORT_", "MATCH_", "LOAD_NAME", "LOAD_BUILD", "LOAD_FROM")
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class _Impure(Exception):
    pass


def _is_known(kind: type) -> bool:
    return kind.__module__.startswith(_KNOWN_SOURCES)


@contextlib.contextmanager
def lines_that_run() -> Iterator[Lines]:
    """Of this thread, which must have no other tracer. Empty if some may be missing."""
    ran: Lines = {}

    @begin_no_graph_in
    def on_call(frame: types.FrameType, event: str, argument: Any) -> Any:
        ran.setdefault(frame.f_code, {None, frame.f_lineno})
        source = str(frame.f_globals.get("__name__"))
        if source == "torch._dynamo.convert_frame":  # a compiler is slow enough as it is
            sys.settrace(None)
        return None if source.startswith(_LIBRARIES) else on_line

    @begin_no_graph_in
    def on_line(frame: types.FrameType, event: str, argument: Any) -> Any:
        ran.get(frame.f_code, set()).add(frame.f_lineno)
        return on_line

    sys.settrace(on_call)
    try:
        yield ran
    finally:
        if sys.gettrace() is on_call:
            sys.settrace(None)
        else:  # it has given up, or a breakpoint has started a debugger
            ran.clear()


def classes_of(modules: list[nn.Module]) -> set[type]:
    return {base for kind in set(map(type, modules)) for base in kind.__mro__[:-1]}


def bindings_if_pure(
    modules: list[nn.Module], tensors: list[Tensor], lists: list[list[Any]], ran: Lines
) -> list[Binding] | None:
    """All else that those lines depend on, for a caller that watches the modules, their classes,
    and these tensors and lists."""
    reader = _Reader(modules, tensors, lists, ran)
    try:
        reader.read_model()
    except _Impure:
        return None
    return reader.bindings if ran else None


class _Reader:
    """Follows every value that the lines can reach. An attribute's name counts for all modules."""

    def __init__(
        self, modules: list[nn.Module], tensors: list[Tensor], lists: list[list[Any]], ran: Lines
    ) -> None:
        self.modules, self.classes, self.ran = modules, classes_of(modules), ran
        self.lists = set(map(id, lists))
        self.seen: dict[int, Any] = {id(x): x for x in (*modules, *tensors, *self.classes)}
        self.names = ["activation"]  # torch.nn's transformer layers call this attribute
        self.bindings: list[Binding] = []

    def read_model(self) -> None:
        for kind in self.classes:
            if not _is_known(kind) and kind.__module__.startswith(_LIBRARIES):
                raise _Impure
            for member in vars(kind).values():  # any of these may be called without its name
                is_code = callable(member) or hasattr(type(member), "__get__")
                source = getattr(member, "__globals__", {}).get("__name__", "")
                if _is_known(kind) and source.startswith(_LIBRARIES):  # Dynamo patches nn.Module
                    continue
                if is_code and not isinstance(member, (type, types.GetSetDescriptorType)):
                    self.reach(member)
        spaces = [*map(vars, self.modules), *map(vars, self.classes)]
        for name in self.names:  # which grow meanwhile
            for space in spaces:
                if name in space:
                    self.reach(space[name])
        for value in self.seen.values():  # nobody watches the attributes of these
            if isinstance(value, (Tensor, types.FunctionType)) and vars(value).keys() & self.names:
                raise _Impure

    def reach(self, value: Any) -> None:
        if type(value) in _CONSTANTS or id(value) in self.seen or _is_harmless(value):
            return
        self.seen[id(value)] = value
        parts: Any
        if type(value) in (tuple, torch.Size) or id(value) in self.lists:
            parts = value
        elif isinstance(value, (staticmethod, classmethod)):
            parts = [value.__func__]
        elif isinstance(value, property):
            parts = [value.fget]
        elif isinstance(value, types.FunctionType):
            parts = self.read_function(value)
        elif isinstance(value, type) and issubclass(value, nn.Module) and _is_known(value):
            parts = []
        else:
            raise _Impure
        for part in parts:
            self.reach(part)

    def bind(self, look_up: Callable[..., Any], *arguments: Any) -> Any:
        self.bindings.append((functools.partial(look_up, *arguments), look_up(*arguments)))
        return self.bindings[-1][1]

    def read_function(self, function: types.FunctionType) -> list[Any]:
        """Gives the values that it starts from."""
        source = str(function.__globals__.get("__name__"))
        if (
            function.__code__ not in self.ran
            or source.startswith(_KNOWN_SOURCES)
            or (source, function.__name__) == _STATISTICS_OF_USE
        ):
            return []
        if source.startswith(_LIBRARIES):
            raise _Impure
        values = [self.bind(getattr, function, "__defaults__")]
        values += (function.__kwdefaults__ or {}).values()
        values += [self.bind(getattr, x, "cell_contents", None) for x in function.__closure__ or ()]
        return values + self.read_code(self.bind(getattr, function, "__code__"), function)

    def read_code(self, code: types.CodeType, function: types.FunctionType) -> list[Any]:
        lines = self.ran.get(code, set())
        values: list[Any] = []
        after_global = False  # and after nothing but attributes of Python modules since
        instructions = list(dis.get_instructions(code))
        for index, instruction in enumerate(instructions):
            operation, name = instruction.opname, instruction.argval
            if (
                operation == "EXTENDED_ARG"
                or getattr(instruction.positions, "lineno", None) not in lines
            ):
                continue
            after_global &= not instruction.is_jump_target
            if operation in _ATTRIBUTE_LOADS and after_global:
                values[-1] = self.bind(getattr, values[-1], name, None)
            elif operation in _ATTRIBUTE_LOADS:
                self.read_attribute(name)
            elif operation == "LOAD_GLOBAL":
                value = self.bind(function.__globals__.get, name, _Impure)
                values.append(
                    self.bind(getattr, builtins, name, None) if value is _Impure else value
                )
                if (values[-1] is getattr or values[-1] is hasattr) and (
                    name := _named_next(instructions[index:])
                ):
                    self.read_attribute(name)
                    values[-1] = None
            elif operation.startswith(_REFUSED) and not _writes_locally(operation, name, function):
                raise _Impure
            is_load = operation == "LOAD_GLOBAL" or (after_global and operation in _ATTRIBUTE_LOADS)
            after_global = is_load and isinstance(values[-1], types.ModuleType)
        for inner in code.co_consts:
            if isinstance(inner, types.CodeType):
                values += self.read_code(inner, function)
        return values

    def read_attribute(self, name: str) -> None:
        if name.startswith("__") or (hasattr(Tensor, name) and not (_is_op(name) or name in _FORM)):
            raise _Impure
        if name not in self.names:
            self.names.append(name)


def _is_op(name: str) -> bool:
    return not name.startswith("_") and name not in _NOT_FORM and hasattr(torch.ops.aten, name)


def _is_harmless(value: Any) -> bool:
    if any(value is known for known in _HARMLESS):
        return True
    if not isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        return False
    name = value.__name__
    if vars(torch).get(name) is value:
        return hasattr(torch._C._VariableFunctions, name) and _is_op(name)
    return any(vars(space).get(name) is value for space in (F, math))


def _named_next(instructions: list[dis.Instruction]) -> str | None:
    """The name, if these begin `function(variable, "name")`, with or without a plain default."""
    text = " ".join([x.opname for x in instructions[1:5]])
    is_so = re.match(r"LOAD_FAST(_BORROW)? LOAD_CONST (LOAD_CONST )?(PRE)?CALL\b", text)
    return str(instructions[2].argval) if is_so else None


def _writes_locally(operation: str, name: Any, function: types.FunctionType) -> bool:
    if operation.endswith("_DEREF"):
        return name not in function.__code__.co_freevars
    return any(part in operation for part in _LOCAL_WRITES)
