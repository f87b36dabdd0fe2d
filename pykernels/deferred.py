"""Fusion across layers: a layer returns what is still to be done, and the next does it on load.

The functions here are the one implementation of each fused pattern. They take and give Deferred
values, which become tensors, in stock PyTorch's layout, only where other code can see them.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from . import (
    autograd,
    convolution,
    coverage,
    journal,
    ops,
    per_channel,
    reference,
    widening,
)
from .specs import Conv, Nonlinearity, Norm, Operand, Window


class Deferred:
    """relu(affine(x) + residual_affine(residual)), with any part absent.

    `layout` is the one that stock PyTorch's tensor would have. It is None for a tensor from
    outside, which is left as it came until a kernel needs it.
    """

    def __init__(
        self,
        x: Tensor,
        affine: Tensor | None = None,
        relu: bool = False,
        layout: torch.memory_format | None = None,
    ) -> None:
        self.x = x
        self.affine = affine
        self.relu = relu
        self.layout = layout
        self.residual: Tensor | None = None
        self.residual_affine: Tensor | None = None
        self.stored = False  # x holds the value already; affine and relu matter only backward
        self.only_shifts = False  # affine is a convolution's bias
        self.visible = x if layout is None else None

    def become(self, y: Tensor) -> None:
        """Takes the computed value, which later consumers then share."""
        self.x, self.affine, self.relu, self.stored = y, None, False, False
        self.residual = self.residual_affine = None

    def compute(self) -> Tensor:
        if self.affine is not None or self.residual is not None or self.relu:
            parts = (self.x, self.affine, self.residual, self.residual_affine, self.relu)
            if is_differentiated(parts[:4]):
                self.become(autograd.Activate.apply(*parts, self.only_shifts))
            else:
                self.become(ops.activate(*parts))
        self.stored = False
        return self.x

    def share(self) -> None:
        """Says that another reader follows the next convolution, which can then add up their
        gradients as it stores its own."""
        if self.layout is not None and self.affine is None and not self.relu:
            self.stored = self.residual is None

    def operand(self) -> Operand:
        """A load can normalise and clamp, but not add."""
        if self.residual is not None:
            self.compute()
        return Operand(self.x, self.affine, self.relu)

    def enter(self) -> torch.memory_format:
        """Makes `x` channels-last, and gives the stock layout."""
        if self.layout is None:
            self.layout = coverage.stock_layout(self.x)
            self.x = _in_layout(self.x, torch.channels_last, self.layout)
        return self.layout

    def tensor(self) -> Tensor:
        """The value for other code. That may write to it, so later consumers start from it too."""
        if self.visible is None:
            assert self.layout is not None
            self.visible = _settled(_in_layout(self.compute(), self.layout, torch.channels_last))
        self.x, self.layout = self.visible, None
        return self.visible


def _in_layout(x: Tensor, layout: torch.memory_format, grad_layout: torch.memory_format) -> Tensor:
    if x.is_contiguous(memory_format=layout):
        return x
    if not x.requires_grad:
        return ops.in_layout(x, layout)
    return autograd.Relayout.apply(x, layout, grad_layout)


def _settled(y: Tensor) -> Tensor:
    """With one channel or one pixel, y is dense in both layouts, and its strides decide which of
    them later layers take. Stock batch norm leaves those of a contiguous tensor."""
    if y.is_contiguous() and y.dim() > 3 and y.stride(1) == 1:
        return y.view(-1).view(y.shape)
    return y


def is_differentiated(tensors: Iterable[Tensor | None]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x is not None and x.requires_grad:
                return True
    return False


def parameters(norm: Norm | None) -> tuple[Tensor | None, Tensor | None]:
    return (None, None) if norm is None else (norm.weight, norm.bias)


def trains(norm: Norm | None) -> bool:
    return norm is not None and norm.statistics.training


def _trains_alone(norm: Norm | None) -> bool:
    return norm is not None and norm.statistics.training and norm.statistics.group is None


def batch_norm(x: Tensor, norm: Norm, relu: bool = False, residual: Tensor | None = None) -> Tensor:
    if not (
        coverage.covers_input(x)
        and coverage.covers_norm(norm, x, x.dtype, x.shape[1], ops.count_of(x))
    ):
        return reference.activate(reference.batch_norm(x, norm), residual, relu)
    if residual is not None and not coverage.covers_residual(residual, x, x.dtype, x.shape):
        return reference.activate(batch_norm(x, norm), residual, relu)
    if journal.books:
        journal.add([norm], {"BN": norm, "add": residual, "ReLU": relu}, x)
    layout = coverage.stock_layout(x)
    if residual is x:
        residual = x.view_as(x)  # Dynamo refuses a Function that gets one tensor twice
    if residual is not None:
        residual = _in_layout(residual, layout, coverage.stock_layout(residual))
    dense = _in_layout(x, layout, layout)
    weight, bias, statistics = norm
    if is_differentiated((dense, weight, bias, residual)):
        y = autograd.BatchNorm.apply(dense, weight, bias, residual, relu, statistics, layout)
    else:
        y = ops.activate(dense, per_channel.affine_of(dense, norm), residual, None, relu)
    return _settled(y) if dense is x else y


def normalize(source: Deferred, norm: Norm) -> Deferred:
    """A covered batch norm of an image, which is left to its consumers to apply."""
    if journal.books:
        journal.add([norm], {"BN": norm}, source.x)
    layout = source.enter()
    x = source.compute()
    if is_differentiated((x, norm.weight, norm.bias)):
        x, affine = autograd.Normalize.apply(x, *norm)
    else:
        affine = per_channel.affine_of(x, norm)
    return Deferred(x, affine, layout=layout)


def relu(source: Deferred) -> Deferred:
    if source.layout is None:
        return Deferred(source.x.relu())
    result = Deferred(source.x, source.affine, True, source.layout)
    result.residual, result.residual_affine = source.residual, source.residual_affine
    result.only_shifts = source.only_shifts
    return result


def nonlinear(source: Deferred, function: Nonlinearity) -> Deferred:
    """Of a covered image."""
    layout = source.enter()
    if source.relu or source.residual is not None:
        source.compute()
    x, affine = source.x, source.affine
    if journal.books:
        journal.add([], {**_on_load(source), function.name: True}, x)
    run = autograd.Nonlinear.apply if is_differentiated((x, affine)) else ops.nonlinear
    return Deferred(run(x, affine, function), layout=layout)


def can_add(first: Deferred, second: Deferred) -> bool:
    x = first.x
    return (
        coverage.covers_input(x)
        and x.dim() == 4
        and coverage.covers_residual(second.x, x, x.dtype, x.shape)
    )


def add(first: Deferred, second: Deferred) -> Deferred:
    layout = first.enter()
    second.enter()
    if first.relu or first.residual is not None:
        first.compute()
    return _with_residual(Deferred(first.x, first.affine, layout=layout), second)


def _with_residual(result: Deferred, residual: Deferred | None) -> Deferred:
    if residual is not None:
        if residual.relu or residual.residual is not None:
            residual.compute()
        result.residual, result.residual_affine = residual.x, residual.affine
    return result


def pool(source: Deferred, window: Window, average: bool) -> Deferred:
    if not (coverage.covers_input(source.x) and coverage.covers_pool(window, source.x, average)):
        return Deferred(reference.pool(source.tensor(), window, average))
    layout = source.enter()
    if journal.books:
        stages = {**_on_load(source), "average pool" if average else "max pool": True}
        journal.add([], stages, source.x)
    operand = source.operand()
    if is_differentiated(operand[:2]):
        return Deferred(autograd.Pool.apply(*operand, window, average), layout=layout)
    return Deferred(ops.pool(operand, window, average, keep_winners=False)[0], layout=layout)


def commutes_with_average_pool(conv: Conv) -> bool:
    """If so the pool can run first, on the way in, and leave the convolution fewer pixels."""
    return conv.window[:3] == Window((1, 1))[:3]


def _on_load(source: Deferred) -> dict[str, object]:
    if source.stored or source.residual is not None:
        return {}
    stages = ["BN"] * (source.affine is not None) + ["ReLU"] * source.relu
    return {f"({' + '.join(stages)} on load)": bool(stages)}


def conv_bn(
    source: Deferred,
    conv: Conv,
    norm: Norm | None,
    relu: bool,
    residual: Deferred | None = None,
    may_widen: bool = False,
    shape: Sequence[int] | None = None,
) -> Deferred:
    """relu(batch_norm(conv(source)) + residual).

    `may_widen` says that another of these patterns will consume the result, so that there is a
    gain in storing it in place of the convolution's output. A caller that has found both layers
    to be covered gives the result's `shape`.
    """
    shape = shape or _covered_output_shape(source.x, conv, norm)
    differentiated = torch.is_grad_enabled() and (
        is_differentiated((conv.weight, source.x, source.residual, conv.bias, *parameters(norm)))
        or (residual is not None and is_differentiated((residual.x, residual.residual)))
    )
    if shape is None or (differentiated and conv.folded is not None):
        return Deferred(_unfused(source.tensor(), conv, norm, relu, residual))
    dtype = coverage.conv_dtype(source.x)
    if residual is not None and not coverage.covers_residual(residual.x, source.x, dtype, shape):
        y = conv_bn(source, conv, norm, False).tensor()
        return Deferred(reference.activate(y, residual.tensor(), relu))

    layout = source.enter()
    if layout != torch.channels_last:
        layout = coverage.stock_layout(conv.weight)
    if residual is not None:
        residual.enter()
    if source.x.dtype != dtype:
        source = Deferred(source.compute().to(dtype), layout=layout)

    # Ranks have no joint covariance of the input, from which a widening takes its statistics.
    widens = may_widen and differentiated and _trains_alone(norm) and widening.pays(source.x, conv)
    if journal.books:
        name = "bias" if norm and norm.is_bias else "BN"
        stages = {**_on_load(source), "conv": conv, name: norm, "add": residual, "ReLU": relu}
        journal.add([conv, norm], stages, source.x, "stores no raw output" if widens else "")
    if not (differentiated or trains(norm)):
        added = None if residual is None else residual.compute()
        y = convolution.infer(source.operand(), conv, norm, added, relu)
        return Deferred(y, None, False, layout)
    if widens:
        assert norm is not None
        result = _widen(source, conv, norm, relu, residual)
    else:
        result = _defer(source, conv, norm, relu, residual)
    result.layout, result.visible = layout, None
    return result


def _covered_output_shape(x: Tensor, conv: Conv, norm: Norm | None) -> tuple[int, ...] | None:
    shape = coverage.conv_shape(conv, x) if coverage.covers_input(x) else None
    if shape is None:
        return None
    batch, channels, height, width = shape
    if norm is None:
        covered = conv.bias is None  # only a batch norm's table adds it
    else:
        covered = (conv.folded is None or conv.folded.bias is None) and coverage.covers_norm(
            norm, x, coverage.conv_dtype(x), channels, batch * height * width
        )
    return shape if covered else None


def _unfused(
    x: Tensor, conv: Conv, norm: Norm | None, relu: bool, residual: Deferred | None
) -> Tensor:
    if conv.folded is None:
        z = reference.visible_conv2d(x, conv.weight, conv.bias, conv.window)
    else:
        z = conv.folded.forward(x)
    added = None if residual is None else residual.tensor()
    return reference.activate(z, added, relu) if norm is None else batch_norm(z, norm, relu, added)


def _defer(
    source: Deferred, conv: Conv, norm: Norm | None, relu: bool, residual: Deferred | None
) -> Deferred:
    z, affine, *stored = autograd.ConvNorm.apply(
        source.x,
        source.affine,
        source.residual,
        source.residual_affine,
        source.relu,
        conv.weight,
        *parameters(norm),
        conv.bias,
        conv.window,
        None if norm is None else norm.statistics,
        source.stored,
    )
    if stored:
        source.become(stored[0])
    result = Deferred(z, None if norm is None else affine, relu)
    result.only_shifts = norm is not None and norm.is_bias
    return _with_residual(result, residual)


def _widen(
    source: Deferred, conv: Conv, norm: Norm, relu: bool, residual: Deferred | None
) -> Deferred:
    x, affine, source_relu = source.operand()
    if residual is not None and (residual.relu or not residual.stored):
        residual.compute()
    y, identity = widening.Widening.apply(
        x,
        affine,
        *((None, None) if residual is None else (residual.x, residual.affine)),
        source_relu,
        conv.weight,
        norm.weight,
        norm.bias,
        conv.bias,
        conv.window,
        norm.statistics,
        relu,
    )
    result = Deferred(y, identity, relu)
    result.stored = True
    return result


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A covered linear layer by itself. We run only one row's inference, as dot products."""
    if (
        not (x.is_cpu and x.shape[0] == 1 and x.is_contiguous() and weight.is_contiguous())
        or coverage.conv_dtype(x) != torch.float32
        or is_differentiated((x, weight, bias))
        or (bias is not None and not bias.is_contiguous())
    ):
        return torch.nn.functional.linear(x, weight, bias)
    added = None if bias is None else _as_image(bias[None])
    layer = Operand(_as_image(x)), _as_image(weight), Window((1, 1))
    return convolution.forward(*layer, residual=added).flatten(1)


def linear_bn(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm, relu: bool, residual: Tensor | None
) -> Tensor:
    """relu(batch_norm(linear(x)) + residual), with a covered linear layer as a 1x1 convolution."""
    conv = Conv(_as_image(weight), bias, Window((1, 1)))
    shortcut = None if residual is None else Deferred(_as_image(residual))
    return conv_bn(Deferred(_as_image(x)), conv, norm, relu, shortcut).compute().flatten(1)


def _as_image(matrix: Tensor) -> Tensor:
    return matrix.view(*matrix.shape, 1, 1)
