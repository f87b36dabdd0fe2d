"""`fuse` and `unfuse`. They work through one attribute, `_call_impl`, on some modules."""

import sys
import weakref
from collections import OrderedDict
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import coverage, higher_order, interception, journal
from ..nn.folded import FoldedConv2d
from ..nn.patterns import Fusable
from . import compiling, escapes, shortcuts
from .replay import LiveReplayer, Replayer
from .scope import Scope, paused
from .snapshot import Snapshot

Model = TypeVar("Model", bound=nn.Module)

# Any torch function mode would put these off their fast paths.
_TRANSFORMERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


def fuse(model: Model) -> Model:
    """Makes `model` run its convolutions and batch norms fused, on our kernels. Returns `model`."""
    return wrap(model, None)


def unfuse(model: Model) -> Model:
    """Undoes `fuse`. Returns `model`."""
    for module in root_of(model).modules():
        if is_wrapped(module):
            del vars(module)["_call_impl"]
            if type(module._modules) is OrderedDict:
                module._modules = dict(module._modules)
    return model


def is_wrapped(module: nn.Module) -> bool:
    return isinstance(vars(module).get("_call_impl"), _Call)


def wrap(model: Model, snapshot: Snapshot | None) -> Model:
    if not _runs_by_itself(root := root_of(model)):
        _visit(root, snapshot)
        _attach(root, _Call(root, snapshot, records=True))
    elif snapshot is not None and type(root).__module__.startswith("pykernels."):
        _attach(root, _Call(root, snapshot, records=False))  # to be replayed
    return model


def _visit(module: nn.Module, snapshot: Snapshot | None) -> bool:
    """Every module with a layer of ours to run gets the attribute: it may be called by itself."""
    if _runs_by_itself(module):
        _attach(module, _Call(module, snapshot, records=False))
        return False
    has_layers = any([_visit(child, snapshot) for child in module.children()])
    if has_layers or isinstance(module, _BatchNorm):
        _attach(module, _Call(module, snapshot, records=True))
    elif _is_like_a_transformer(module):
        _attach(module, _Call(module, snapshot, records=False))
    return has_layers or isinstance(module, (_BatchNorm, nn.Conv2d))


def _attach(module: nn.Module, call: "_Call") -> None:
    # torch.compile does not guard against the attribute, and would reuse the graph of a stock model
    # of the same class. It does guard the type of `_modules`.
    vars(module)["_call_impl"] = call
    if type(module._modules) is dict:
        module._modules = OrderedDict(module._modules)


def root_of(model: Any) -> nn.Module:
    """The model itself, or the one inside torch.compile's wrapper."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, but got {type(model).__name__}")
    return getattr(model, "_orig_mod", model)


def _runs_by_itself(module: nn.Module) -> bool:
    """Ours fuse without help, unless a batch norm of PyTorch's has been put into them."""
    if isinstance(module, Fusable) or type(module).forward.__module__.startswith(
        "pykernels.models"
    ):
        norms = [part for part in module.modules() if isinstance(part, _BatchNorm)]
        return all(type(norm).__module__.startswith("pykernels.") for norm in norms)
    return (
        isinstance(module, (*_TRANSFORMERS, torch.jit.ScriptModule))
        or hasattr(module, "_orig_mod")
        or any(isinstance(child, FoldedConv2d) for child in module.children())
    )


def _is_like_a_transformer(module: nn.Module) -> bool:
    """Such a block makes many calls, which the mode would only slow down."""
    parts = list(module.modules())
    has_norms = any("running_var" in part._buffers for part in parts)
    return sum(isinstance(part, nn.Linear) for part in parts) >= 4 and not has_norms


class Method:
    """An attribute that stands in for one of its module's methods, and is copied with it."""

    def __init__(self, module: nn.Module, *arguments: Any) -> None:
        self.module = weakref.ref(module)  # a cycle would keep a deleted model's memory
        self._arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module(), *self._arguments)


class _Call(Method):
    """Calls a module, hooks and all, inside a scope."""

    def __init__(self, module: nn.Module, snapshot: Snapshot | None, records: bool) -> None:
        super().__init__(module, snapshot, records)
        self.snapshot, self.records = snapshot, records
        self.replayer = Replayer() if snapshot is not None else LiveReplayer() if records else None
        escapes.watch()

    @compiling.begin_no_graph_in
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if self.records:
                compiling.fuse_this_graph()
            module: Any = self.module()
            return nn.Module._call_impl(module, *args, **kwargs)
        # DataParallel's replicas and shallow copies share this object, so see who is calling.
        module = sys._getframe(1).f_locals.get("self")
        if getattr(module, "_call_impl", None) is not self:
            module = self.module()
        call = type(module)._call_impl
        if compiling.frame_callback() is not None:
            return call(module, *args, **kwargs)
        scope = interception.current()
        if (
            self.records
            and isinstance(scope, Scope)
            and scope.snapshot is self.snapshot
            and scope.records()
        ):
            if _has_shortcuts(args, kwargs):
                return shortcuts.visible(shortcuts.call(scope, module, *args))
            return call(module, *args, **kwargs)
        with paused():
            is_original = module is self.module()
            if self.replayer and is_original and not kwargs:
                return self.replayer.call(self._run, module, list(args))
            return self._run(module, *args, **kwargs)

    def _run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = type(module)._call_impl
        if not self.records or coverage.is_traced() or higher_order.is_transformed():
            return call(module, *args, **kwargs)
        scope = Scope(self.snapshot)
        if _has_shortcuts(args, kwargs):
            return scope.call(shortcuts.call, scope, module, *args)
        return scope.call(call, module, *args, **kwargs)


def _has_shortcuts(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) == 1 and not (kwargs or journal.books)  # `explain` names callers
