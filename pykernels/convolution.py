"""Runs a convolution: by the library plan where our kernels do not cover it, by the selected plan
on a GPU, and otherwise by the backend's first."""

import torch
from torch import Tensor

from . import backends, ops, selection
from .calls import LIBRARY, LIBRARY_NAME, Backward, Forward
from .specs import Conv, Gate, Gradient, Norm, Operand, Window

_LONGEST_DEPTHWISE_STRIDE = 4  # a patch holds the pixels in between too
_FEWEST_GROUP_CHANNELS = 4  # smaller groups would leave nearly all lanes empty


def is_depthwise(weight: Tensor, window: Window) -> bool:
    return window.groups > 1 and weight.shape[:2] == (window.groups, 1)


def is_native(x: Tensor, weight: Tensor, window: Window) -> bool:
    kernel, stride, padding, dilation, groups = window
    if groups != 1 or dilation != (1, 1):
        if not x.is_cpu or max(dilation) > ops.LONGEST_STEP:
            return False
        if is_depthwise(weight, window):
            return (
                dilation == (1, 1)
                and max(stride) <= _LONGEST_DEPTHWISE_STRIDE
                and padding[0] < kernel[0]
                and padding[1] < kernel[1]
            )
        if groups != 1 and min(weight.shape[0] // groups, weight.shape[1]) < _FEWEST_GROUP_CHANNELS:
            return False
    if not x.is_cuda:
        return not backends.has_matrix_unit(x.dtype)
    # Our CUDA convolutions multiply fp32 as TF32.
    return x.dtype != torch.float32 or backends.allows_tf32(False)


def plan_name(x: Tensor, weight: Tensor, window: Window) -> str:
    """The plan of the latest forward convolution of this kind, for people to read."""
    if not is_native(x, weight, window):
        return LIBRARY_NAME
    if is_depthwise(weight, window):
        return "depthwise"
    return selection.latest(x, weight, window) or ops.conv_plans(x, weight, window)[0]


def forward(
    operand: Operand,
    weight: Tensor,
    window: Window,
    moments: Tensor | None = None,
    affine: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    packed: Tensor | None = None,
    out: Tensor | None = None,
    unrounded: bool = False,
) -> Tensor:
    """See ops.conv.

    The library plan rounds the products' sums to x's dtype before it goes on. With `unrounded`, it
    is selected only if all our candidates are wrong.
    """
    call = Forward(operand, weight, window, moments, affine, residual, relu, packed, out)
    if not is_native(operand.x, weight, window):
        return call.run(LIBRARY)
    return selection.forward(call, unrounded) if selection.applies(operand.x) else call.run(0)


def infer(
    operand: Operand,
    conv: Conv,
    norm: Norm | None,
    residual: Tensor | None = None,
    relu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """With known statistics and no backward pass, the epilogue does everything."""
    packed, affine = (None, None) if conv.folded is None else conv.folded.prepared(operand.x)
    if norm is not None:
        affine = ops.running_affine(norm, conv.bias)
    return forward(operand, conv.weight, conv.window, None, affine, residual, relu, packed, out)


def backward(
    gradient: Gradient,
    operand: Operand,
    weight: Tensor,
    window: Window,
    gate: Gate,
    input_grad: Tensor | None,
    weight_grad: Tensor | None,
    unrounded: bool = False,
) -> None:
    """See ops.conv_grad, and `forward`."""
    call = Backward(gradient, operand, weight, window, gate, input_grad, weight_grad)
    if not is_native(operand.x, weight, window):
        call.run(LIBRARY)
    elif selection.applies(operand.x):
        selection.backward(call, unrounded)
    else:
        call.run(0)
