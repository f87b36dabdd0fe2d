"""A DenseNet block with no concatenation: its layers read and write channel slices of one buffer.

A channel's moments are computed once, by the convolution that produces it. Backward, the layers
add their gradients into one buffer too, and the terms that pass through the statistics into one
table of slopes, which each producer applies as it loads its slice.

Ops that write into a tensor do not advance its version, so autograd could not guard the buffer.
The block is therefore a single Function, and the buffer never reaches other code.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from . import convolution, higher_order, ops, per_channel, reference
from .autograd import Grads, dense, only_wanted
from .specs import Conv, Form, Gate, Gradient, Norm, Operand, Statistics, Window


class Layer(NamedTuple):
    """conv2(relu(norm2(conv1(relu(norm1(features)))))) * dropout_mask, of the same image size."""

    norm1: Norm
    conv1: Conv
    norm2: Norm | None  # None once it is folded into conv1
    conv2: Conv
    dropout_mask: Tensor | None


def dropout_mask(
    x: Form, shape: Sequence[int], layout: torch.memory_format, p: float, inplace: bool = False
) -> Tensor:
    """Drawn in stock's shape and layout, so that one seed gives both the same mask."""
    ones = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout).fill_(1)
    return torch.nn.functional.dropout(ones, p, inplace=inplace)


class _Unit(NamedTuple):
    """A batch norm, its ReLU and the convolution after them, less the tensors that can train."""

    statistics: Statistics
    window: Window


def _new_buffer(x: Tensor, added: int) -> Tensor:
    buffer = ops.new_image(x, x.shape[1] + added, x.shape[2:])
    ops.copy(x, buffer[:, : x.shape[1]])
    return buffer


def _columns(table: Tensor | None, start: int, end: int) -> Tensor | None:
    return None if table is None else table[:, start:end]


def infer(x: Tensor, layers: Sequence[Layer]) -> Tensor:
    """All the features, with running statistics, no dropout and no backward pass."""
    buffer = _new_buffer(x, sum([layer.conv2.weight.shape[0] for layer in layers]))
    start = x.shape[1]
    for norm1, conv1, norm2, conv2, _ in layers:
        end = start + conv2.weight.shape[0]
        features = Operand(buffer[:, :start], ops.running_affine(norm1, None), True)
        bottleneck = convolution.infer(features, conv1, norm2, relu=True)
        convolution.infer(Operand(bottleneck), conv2, None, out=buffer[:, start:end])
        start = end
    return buffer


def apply(x: Tensor, layers: Sequence[Layer], last: Norm | None) -> tuple[Tensor, Tensor]:
    """All the features and the table of the batch norm after them, as a pair (see autograd.py)."""
    units, tensors = [], []
    for norm1, conv1, norm2, conv2, _ in layers:
        assert norm2 is not None
        for norm, conv in ((norm1, conv1), (norm2, conv2)):
            units.append(_Unit(norm.statistics, conv.window))
            tensors += [norm.weight, norm.bias, conv.weight]
    masks = [layer.dropout_mask for layer in layers]
    gamma, beta, statistics = last or (None, None, None)
    if torch.compiler.is_compiling():
        # Layers may share parameters. Dynamo refuses a Function that gets one tensor twice, and
        # in torch 2.11 it loses one of the two gradients.
        tensors = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    return _DenseBlock.apply(units, statistics, x, gamma, beta, *tensors, *masks)


class _DenseBlock(Function):
    """`tensors` has gamma, beta and weight of each unit, two units a layer, and then the masks."""

    @staticmethod
    def forward(
        ctx: Any,
        units: list[_Unit],
        last: Statistics | None,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        *tensors: Any,
    ) -> tuple[Tensor, Tensor]:
        masks, start, count = tensors[3 * len(units) :], x.shape[1], ops.count_of(x)
        buffer = _new_buffer(
            x, sum([weight.shape[0] for weight in tensors[5 : 3 * len(units) : 6]])
        )
        readers, moments = [last, *[unit.statistics for unit in units[::2]]], None
        if any([statistics is not None and statistics.training for statistics in readers]):
            moments = ops.new_table(x, ops.MOMENTS_ROWS, buffer.shape[1])
            ops.moments(x, moments[:, :start])
        saved = []
        for index, mask in enumerate(masks):
            first, second = units[2 * index : 2 * index + 2]
            gamma1, beta1, weight1, gamma2, beta2, weight2 = tensors[6 * index : 6 * index + 6]
            affine1 = per_channel.affine(
                _columns(moments, 0, start), count, Norm(gamma1, beta1, first.statistics), None
            )
            z_moments = (
                ops.new_table(x, ops.MOMENTS_ROWS, weight1.shape[0])
                if second.statistics.training
                else None
            )
            z = convolution.forward(
                Operand(buffer[:, :start], affine1, True), weight1, first.window, z_moments
            )
            affine2 = per_channel.affine(
                z_moments, count, Norm(gamma2, beta2, second.statistics), None
            )

            end = start + weight2.shape[0]
            new, new_moments = buffer[:, start:end], _columns(moments, start, end)
            if mask is None:
                convolution.forward(
                    Operand(z, affine2, True), weight2, second.window, new_moments, out=new
                )
            else:
                new.copy_(
                    convolution.forward(Operand(z, affine2, True), weight2, second.window) * mask
                )
                if new_moments is not None:
                    ops.moments(new, new_moments)
            saved += [affine1, z, affine2]
            start = end

        affine = (
            ops.identity_table(x, start)
            if last is None
            else per_channel.affine(moments, count, Norm(gamma, beta, last), None)
        )
        ctx.units, ctx.last = units, last
        ctx.save_for_backward(x, gamma, beta, buffer, moments, affine, *tensors, *saved)
        return buffer, affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor) -> Grads:
        x, gamma, beta, buffer, moments, affine, *rest = ctx.saved_tensors
        units, last, needs = ctx.units, ctx.last, ctx.needs_input_grad
        layers = len(units) // 2
        parameters, masks, saved = (
            rest[: 6 * layers],
            rest[6 * layers : 7 * layers],
            rest[7 * layers :],
        )
        if higher_order.is_needed(grad):
            grads = _higher_order_grads(
                ctx, (x, gamma, beta, *parameters), masks, saved, affine, grad
            )
            return None, None, *grads, *[None] * layers

        buffer, count = dense(buffer), ops.count_of(grad)
        slopes = ops.new_table(grad, ops.SLOPES_ROWS, grad.shape[1])
        wanted = (*only_wanted((gamma, beta), needs[3:5]), None)
        grads = per_channel.affine_grad(affine, sums, count, last, wanted, slopes)[:2]
        total = ops.norm_grad(Gradient(dense(grad), None, slopes))
        if moments is not None:
            slopes[ops.GAIN].fill_(1)
            if last is None or not last.training or last.group is not None:
                per_channel.move_pivot(slopes, moments[ops.MEAN])  # where the layers have theirs

        def gradient_of(start: int, end: int) -> Gradient:
            if moments is None:
                return Gradient(total[:, start:end])
            return Gradient(total[:, start:end], buffer[:, start:end], slopes[:, start:end])

        def is_wanted_before(position: int) -> bool:
            return needs[2] or any(needs[5 : 5 + position])

        def unit_backward(
            index: int,
            gradient: Gradient,
            operand: Operand,
            out: Tensor,
            out_slopes: Tensor,
            adds: bool,
        ) -> None:
            """Fills in the unit's three gradients. Its input's goes to `out` and `out_slopes`."""
            assert operand.affine is not None
            gamma, beta, weight = parameters[3 * index : 3 * index + 3]
            wanted = only_wanted((gamma, beta, weight), needs[5 + 3 * index : 8 + 3 * index])
            goes_on = is_wanted_before(3 * index + 2)
            sums = torch.empty_like(operand.affine) if goes_on else None
            weight_grad = None if wanted[2] is None else torch.empty_like(weight)
            gate = Gate.before(operand, sums, adds)
            convolution.backward(
                gradient,
                operand,
                weight,
                units[index].window,
                gate,
                out if goes_on else None,
                weight_grad,
            )
            parameter_grads[3 * index + 2] = weight_grad
            if goes_on:
                statistics = units[index].statistics
                parameter_grads[3 * index : 3 * index + 2] = per_channel.affine_grad(
                    operand.affine, sums, count, statistics, (*wanted[:2], None), out_slopes, adds
                )[:2]

        parameter_grads: list[Tensor | None] = [None] * len(parameters)
        end = buffer.shape[1]
        for index in reversed(range(layers)):
            if not is_wanted_before(6 * index + 6):
                break
            affine1, z, affine2 = saved[3 * index : 3 * index + 3]
            z, start = dense(z), affine1.shape[1]
            gradient = gradient_of(start, end)
            if masks[index] is not None:
                gradient = Gradient(dense(ops.norm_grad(gradient) * masks[index]))
            z_grad, z_slopes = torch.empty_like(z), ops.new_table(z, ops.SLOPES_ROWS, z.shape[1])
            unit_backward(
                2 * index + 1, gradient, Operand(z, affine2, True), z_grad, z_slopes, False
            )
            if is_wanted_before(6 * index + 3):
                gradient = Gradient(
                    z_grad, z if units[2 * index + 1].statistics.training else None, z_slopes
                )
                features = Operand(buffer[:, :start], affine1, True)
                unit_backward(
                    2 * index, gradient, features, total[:, :start], slopes[:, :start], True
                )
            end = start
        x_grad = ops.norm_grad(gradient_of(0, x.shape[1])) if needs[2] else None
        return None, None, x_grad, *grads, *parameter_grads, *[None] * layers


def _higher_order_grads(
    ctx: Any, inputs: Grads, masks: list[Any], saved: list[Tensor], affine: Tensor, grad: Tensor
) -> list[Tensor | None]:
    def block(features: Tensor, last_gamma: Any, last_beta: Any, *parameters: Any) -> Tensor:
        for index, mask in enumerate(masks):
            y = features
            for unit, table in (
                (2 * index, saved[3 * index]),
                (2 * index + 1, saved[3 * index + 2]),
            ):
                statistics, window = ctx.units[unit]
                gamma, beta, weight = parameters[3 * unit : 3 * unit + 3]
                y = higher_order.normalize(y, gamma, beta, None, table, statistics).relu()
                y = reference.conv2d(y, weight.to(y.dtype), None, window)
            features = torch.cat((features, y if mask is None else y * mask), 1)
        if ctx.last is None:
            return features
        return higher_order.normalize(features, last_gamma, last_beta, None, affine, ctx.last)

    return higher_order.pull_back(block, inputs, grad)
