"""Records torch.nn's commonest modules without calling them, where nobody could tell.

A call passes through several Python frames and the mode. For a batch norm in training it also
launches a kernel, to count the batch.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _pop_torch_function_stack, _push_on_torch_function_stack

from .. import interception
from ..nn.batch_norm import norm_of, tensors_of
from ..nn.patterns import has_hooks
from .graph import Node, Pending
from .recording import RULES, record_norm
from .scope import Scope
from .tape import Tape, Value

Recorder = Callable[[Tape, Any, Value], Node | None]


def _conv(tape: Tape, conv: Any, x: Value) -> Node | None:
    if conv.padding_mode != "zeros":
        return None
    weight, bias = tensors_of(conv, conv._parameters, "weight", "bias")
    geometry = (conv.stride, conv.padding, conv.dilation, conv.groups)
    return RULES[F.conv2d](tape, x, weight, bias, *geometry)


def _norm(*dimensions: int) -> Recorder:
    def record(tape: Tape, norm: Any, x: Value) -> Node | None:
        rank = len(x.shape) if isinstance(x, Node) else x.dim()
        return record_norm(tape, x, norm_of(norm)) if rank in dimensions else None

    return record


def _function(function: Any, *names: str) -> Recorder:
    """For a module that passes these attributes on."""
    rule = RULES[function]
    return lambda tape, module, x: rule(tape, x, **{name: getattr(module, name) for name in names})


_BY_CLASS: dict[type[nn.Module], Recorder] = {
    nn.Conv2d: _conv,
    nn.Identity: lambda tape, identity, x: x if isinstance(x, Node) else None,
    nn.BatchNorm1d: _norm(2, 3),
    nn.BatchNorm2d: _norm(4),
    nn.BatchNorm3d: _norm(5),
    nn.ReLU: lambda tape, relu, x: RULES[F.relu](tape, x, relu.inplace),
    nn.ReLU6: _function(F.hardtanh, "min_val", "max_val", "inplace"),
    nn.SiLU: _function(F.silu, "inplace"),
    nn.Hardswish: _function(F.hardswish, "inplace"),
}
# Some libraries replace a class's `forward`.
_RECORDERS = {kind: (kind.forward, recorder) for kind, recorder in _BY_CLASS.items()}
_IN_A_ROW = nn.Sequential.forward


def call(scope: Scope, module: Any, x: Any) -> Any:
    """module(x), where the scope is the current mode and is recording. The result may be a node."""
    kind = type(module)
    if kind.forward is not _IN_A_ROW or has_hooks(module):
        y = _record(scope, module, x)
        return kind._call_impl(module, x) if y is None else y
    is_recording = True
    for child in module:
        y = _record(scope, child, x) if is_recording else None
        if y is None:
            y = child(visible(x))
            is_recording = interception.current() is scope and scope.records()
        x = y
    return x


def visible(result: Any) -> Any:
    return result.stand_in() if type(result) is Node else result


def _record(scope: Scope, module: Any, x: Any) -> Node | None:
    forward, recorder = _RECORDERS.get(kind := type(module), (None, None))
    if recorder is None or forward is not kind.forward or has_hooks(module):
        return None
    if type(x) is Pending:
        x = x.node
    elif type(x) is not Node and type(x) is not Tensor:
        return None
    _pop_torch_function_stack()  # as for any call that the mode takes
    try:
        return recorder(scope.tape, module, x)
    finally:
        _push_on_torch_function_stack(scope)
