"""A convolution or its gradients with all their arguments, and the plans that can run them.

Besides our kernels' candidates there is the library plan: PyTorch's convolution between our batch
norm kernels, which reads and writes the same tensors.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import ops, reference
from .specs import Gate, Gradient, Operand, Window

LIBRARY = -1  # other plans are positions in candidates()
LIBRARY_NAME = "library"


def _stored(operand: Operand) -> Tensor:
    x, affine, relu = operand
    return x if affine is None and not relu else ops.activate(x, affine, relu=relu)


class Forward(NamedTuple):
    """See ops.conv."""

    operand: Operand
    weight: Tensor
    window: Window
    moments: Tensor | None
    affine: Tensor | None
    residual: Tensor | None
    relu: bool
    packed: Tensor | None
    out: Tensor | None

    def candidates(self) -> list[str]:
        return ops.conv_plans(self.operand.x, self.weight, self.window)

    def form(self) -> tuple[bool, ...]:
        """The parts that are switched on, which change what each plan costs."""
        operand, _, _, moments, affine, residual, relu, packed, out = self
        parts = (operand.affine, moments, affine, residual, packed, out)
        return operand.relu, relu, *[part is not None for part in parts]

    def output(self) -> Tensor:
        if self.out is not None:
            return self.out
        x = self.operand.x
        _, _, height, width = x.shape
        return ops.new_image(x, self.weight.shape[0], self.window.output_size(height, width))

    def run(self, plan: int) -> Tensor:
        operand, weight, window, moments, affine, residual, relu, packed, out = self
        if plan != LIBRARY:
            out = self.output()
            ops.conv(operand, weight, window, out, moments, affine, residual, relu, packed, plan)
            return out
        weight = weight.to(operand.x.dtype)
        z = ops.in_layout(reference.conv2d(_stored(operand), weight, None, window))
        if moments is not None:
            ops.moments(z, moments)
        if affine is not None or residual is not None or relu:
            z = ops.activate(z, affine, residual, None, relu)
        return z if out is None else out.copy_(z)


class Backward(NamedTuple):
    """See ops.conv_grad."""

    gradient: Gradient
    operand: Operand
    weight: Tensor
    window: Window
    gate: Gate
    input_grad: Tensor | None
    weight_grad: Tensor | None

    def wanted(self) -> tuple[bool, bool]:
        return self.input_grad is not None, self.weight_grad is not None

    def candidates(self) -> list[str]:
        return ops.conv_plans(self.operand.x, self.weight, self.window, *self.wanted())

    def form(self) -> tuple[bool, ...]:
        (_, z, slopes), operand, _, _, gate, input_grad, weight_grad = self
        parts = (z, slopes, operand.affine, *gate[:4], gate.affine_grad, input_grad, weight_grad)
        return operand.relu, gate.relu, gate.accumulate, *[part is not None for part in parts]

    def run(self, plan: int) -> None:
        gradient, operand, weight, window, gate, input_grad, weight_grad = self
        if plan != LIBRARY:
            ops.conv_grad(gradient, operand, weight, window, gate, input_grad, weight_grad, plan)
            return
        x = operand.x if weight_grad is None else _stored(operand)
        x, weight = reference.safe_operands(x, weight.to(x.dtype), window)
        _, stride, padding, dilation, groups = window
        geometry = (stride, padding, dilation, False, (0, 0), groups)
        raw_input_grad, raw_weight_grad, _ = torch.ops.aten.convolution_backward(
            ops.norm_grad(gradient), x, weight, None, *geometry, (*self.wanted(), False)
        )
        if input_grad is not None:
            ops.gate(ops.in_layout(raw_input_grad), gate, input_grad)
        if weight_grad is not None:
            weight_grad.copy_(raw_weight_grad)


Call = Forward | Backward
