"""Runs a call by its chosen plan.

A compiled graph has no real tensors until it runs, so it gets an op that chooses then. These ops
take the arguments of ours, with `unrounded` in the place of `plan` and what follows it.
"""

from typing import Any

import torch
from torch import Tensor

from .. import backends
from ..calls import LIBRARY, Backward, Call, Forward
from ..specs import Gate, Gradient, Operand, Window
from .choice import plan_for


def _is_real(x: Tensor) -> bool:
    """In torch 2.11, is_compiling() is false while a fused model's backward pass is traced."""
    return not torch.compiler.is_compiling() and type(x) in (Tensor, torch.nn.Parameter)


def forward(call: Forward, unrounded: bool) -> Tensor:
    if _is_real(call.operand.x):
        return call.run(plan_for(call, unrounded))
    operand, weight, window, moments, affine, residual, relu, packed, _ = call
    out, problem = call.output(), (*operand, weight, packed, window.stride, window.padding)
    torch.ops.selected_pykernels.conv(*problem, affine, residual, relu, moments, out, unrounded)
    return out


def backward(call: Backward, unrounded: bool) -> None:
    if _is_real(call.operand.x):
        call.run(plan_for(call, unrounded))
        return
    gradient, operand, weight, window, gate, input_grad, weight_grad = call
    problem = (*gradient, *operand, weight, window.stride, window.padding)
    torch.ops.selected_pykernels.conv_grad(*problem, *gate, input_grad, weight_grad, unrounded)


def _window(weight: Tensor, stride: list[int], padding: list[int]) -> Window:
    pairs = (weight.shape[2:], stride, padding)
    return Window(*[(height, width) for height, width in pairs])  # type: ignore[arg-type]


def _run(call: Call, unrounded: bool) -> None:
    """Dynamo does not compile again when cuDNN's flag for TF32 changes."""
    is_strict = call.operand.x.dtype == torch.float32 and not backends.allows_tf32(False)
    call.run(LIBRARY if is_strict else plan_for(call, unrounded))


def _conv(*arguments: Any) -> None:
    weight, packed, stride, padding, affine, residual, relu, moments, out, unrounded = arguments[3:]
    operand, window = Operand(*arguments[:3]), _window(weight, stride, padding)
    call = Forward(operand, weight, window, moments, affine, residual, relu, packed, out)
    _run(call, unrounded)


def _conv_grad(*arguments: Any) -> None:
    weight, stride, padding, *gate, input_grad, weight_grad, unrounded = arguments[6:]
    operands = (Gradient(*arguments[:3]), Operand(*arguments[3:6]), weight)
    window = _window(weight, stride, padding)
    call = Backward(*operands, window, Gate(*gate), input_grad, weight_grad)
    _run(call, unrounded)


_library = torch.library.Library("selected_pykernels", "DEF")
for _name, _kernel in {"conv": _conv, "conv_grad": _conv_grad}.items():
    _schema = str(getattr(torch.ops.pykernels, _name).default._schema)
    _shared = _schema.removeprefix("pykernels::").partition("int plan=0")[0]
    _library.define(_shared + "bool unrounded) -> ()")
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"selected_pykernels::{_name}", lambda *_: None, lib=_library)
