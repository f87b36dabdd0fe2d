"""The autograd Functions.

ConvNorm does not apply its batch norm. It returns the raw convolution `z` and the `affine` table,
and the next Function applies the table as it loads. To autograd, that pair stands for the
normalised tensor y, so by convention:

- the gradient of `z` is the gradient at y;
- the gradient of `affine` holds the two sums of it that batch norm's backward pass needs.

Both are linear in the gradient, so a pair may have several consumers. But they must all be
Functions of ours: a pair never reaches other code (see deferred.py).
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Function

from . import convolution, higher_order, ops, per_channel, reference
from .specs import Gate, Gradient, Nonlinearity, Norm, Operand, Statistics, Window

Grads = tuple[Tensor | None, ...]


def only_wanted(tensors: Grads, wanted: tuple[bool, ...]) -> Grads:
    return tuple([tensor if want else None for tensor, want in zip(tensors, wanted, strict=True)])


def dense(x: Tensor | None, layout: torch.memory_format = torch.channels_last) -> Any:
    """Gradients come in any layout, and a saved-tensor hook may have changed a saved one's."""
    if x is None:
        return None
    if torch.compiler.is_compiling():
        # Dynamo traces backward with a guess at the gradient's strides, so none may be tested.
        # For backward only: in torch 2.11, a forward that returns such a no-op loses its gradient.
        return x.contiguous(memory_format=layout)
    return ops.in_layout(x, layout)


def sums_for(affine: Tensor | None, wanted: bool) -> Tensor | None:
    return torch.empty_like(affine) if wanted and affine is not None else None


def _sum_up(grad: Tensor, x: Tensor | None, affine: Tensor | None, wanted: bool) -> Tensor | None:
    """The gradient of `affine`, in a pass of its own."""
    sums = sums_for(affine, wanted)
    if sums is not None:
        ops.gate(grad, Gate(source=dense(x), source_affine=affine, affine_grad=sums), None)
    return sums


def computed(x: Tensor, affine: Tensor | None, relu: bool) -> Tensor:
    if affine is None and not relu:
        return x
    # Saved tensors belong to no transform, and a Function of this kind refuses to run inside one.
    with torch.enable_grad(), temporarily_clear_interpreter_stack():
        x = x.contiguous(memory_format=torch.channels_last)
        return Activate.apply(x, affine, None, None, relu, False)


class Activate(Function):
    """relu(affine(x) + residual_affine(residual)), stored.

    With `only_shifts`, the table is a bias. Its gradient needs only the sum that x is not in.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor | None,
        residual: Tensor | None,
        residual_affine: Tensor | None,
        relu: bool,
        only_shifts: bool,
    ) -> Tensor:
        y = ops.activate(x, affine, residual, residual_affine, relu)
        _, sums, _, residual_sums, _, _ = ctx.needs_input_grad
        masks_by_output = relu and residual is not None
        masks_by_input = relu and not masks_by_output
        ctx.relu = relu
        ctx.save_for_backward(
            x if (sums and not only_shifts) or masks_by_input else None,
            affine if sums or masks_by_input else None,
            residual if residual_sums else None,
            residual_affine if residual_sums else None,
            y if masks_by_output else None,
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, affine, residual, residual_affine, y = ctx.saved_tensors
        needs = ctx.needs_input_grad
        if higher_order.is_needed(grad):
            if ctx.relu:
                grad = higher_order.through_relu(
                    grad, computed(x, affine, True) if y is None else y
                )
            return only_wanted((grad, None, grad, None, None, None), needs)

        grad = dense(grad)
        x = grad if x is None and needs[1] else x
        if ctx.relu:
            sums, gated = sums_for(affine, needs[1]), torch.empty_like(grad)
            ops.gate(grad, Gate(None, dense(x), affine, dense(y), True, False, sums), gated)
            grad = gated
        else:
            sums = _sum_up(grad, x, affine, needs[1])
        residual_sums = _sum_up(grad, residual, residual_affine, needs[3])
        return only_wanted((grad, sums, grad, residual_sums, None, None), needs)


class Nonlinear(Function):
    """function(affine(x)), stored. What enters the function is not."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, affine: Tensor | None, function: Nonlinearity) -> Tensor:
        ctx.function = function
        ctx.save_for_backward(x, affine)
        return ops.nonlinear(x, affine, function)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, affine = ctx.saved_tensors
        if higher_order.is_needed(grad):
            function = functools.partial(reference.nonlinear, function=ctx.function)
            (y_grad,) = higher_order.pull_back(function, (computed(x, affine, False),), grad)
            return y_grad, None, None
        sums = sums_for(affine, ctx.needs_input_grad[1])
        return ops.nonlinear_grad(dense(grad), dense(x), affine, ctx.function, sums), sums, None


class ConvNorm(Function):
    """Activate's arguments, then a convolution and its batch norm's statistics, if it has one.

    At a block's end the next block's shortcut reads the activation too, so it is a third output:
    computed if there is a residual, or x itself if that is `stored` already. Its gradient comes
    back here, and is added in the store that takes the convolution's gradient through the ReLU.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor | None,
        residual: Tensor | None,
        residual_affine: Tensor | None,
        relu: bool,
        weight: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        conv_bias: Tensor | None,
        window: Window,
        statistics: Statistics | None,
        stored: bool,
    ) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        y = None if residual is None else ops.activate(x, affine, residual, residual_affine, relu)
        operand = _operand(x, affine, relu, stored, y)
        training = statistics is not None and statistics.training
        moments = ops.new_table(x, ops.MOMENTS_ROWS, weight.shape[0]) if training else None
        z, z_affine = convolution.forward(operand, weight, window, moments), None
        if statistics is not None:
            z_affine = per_channel.affine(
                moments, ops.count_of(z), Norm(gamma, beta, statistics), conv_bias
            )
            if not (training or any(needs[6:9])):
                ctx.mark_non_differentiable(z_affine)  # so that no consumer sums for it

        ctx.relu, ctx.window, ctx.statistics, ctx.stored = relu, window, statistics, stored
        ctx.save_for_backward(
            *((x, affine) if y is None or needs[1] else (None, None)),
            *((residual, residual_affine) if needs[3] else (None, None)),
            y,
            z if training else None,
            z_affine,
            weight,
            gamma,
            beta,
            conv_bias,
        )
        if stored:
            return z, z_affine, x.view_as(x)
        return (z, z_affine) if y is None else (z, z_affine, y)

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor, sums: Tensor | None, y_grad: Tensor | None = None
    ) -> Grads:
        if higher_order.is_needed(grad) or (y_grad is not None and higher_order.is_needed(y_grad)):
            return ConvNorm.higher_order_backward(ctx, grad, y_grad)
        x, affine, residual, residual_affine, y, z, z_affine, weight, *parameters = (
            ctx.saved_tensors
        )
        x, y, needs = dense(x), dense(y), ctx.needs_input_grad

        slopes = None
        norm_grads: list[Tensor | None] = [None] * 3
        if z_affine is not None:
            slopes = ops.new_table(grad, ops.SLOPES_ROWS, grad.shape[1])
            wanted = only_wanted(tuple(parameters), needs[6:9])
            norm_grads = per_channel.affine_grad(
                z_affine, sums, ops.count_of(grad), ctx.statistics, wanted, slopes
            )

        gradient = Gradient(dense(grad), dense(z), slopes)
        if norm_grads[2] is not None and ctx.statistics.group is not None:
            # Only its sum over the ranks is zero, and a rank on PyTorch's path adds its true share.
            norm_grads[2].copy_(ops.norm_grad(gradient).sum((0, 2, 3), dtype=torch.float32))

        operand = _operand(x, affine, ctx.relu, ctx.stored, y)
        x_grad = torch.empty_like(operand.x) if any(needs[:4]) else None
        weight_grad = torch.empty_like(weight) if needs[5] else None
        x_sums = sums_for(affine, needs[1])
        if x_grad is not None or weight_grad is not None:
            gate = Gate.before(Operand(x, affine, ctx.relu), x_sums, False, dense(y_grad), y)
            convolution.backward(gradient, operand, weight, ctx.window, gate, x_grad, weight_grad)
        residual_sums = (
            None if x_grad is None else _sum_up(x_grad, residual, residual_affine, needs[3])
        )
        grads = (x_grad, x_sums, x_grad, residual_sums, None, weight_grad, *norm_grads)
        return only_wanted((*grads, None, None, None), needs)

    @staticmethod
    def higher_order_backward(ctx: Any, grad: Tensor, y_grad: Tensor | None) -> Grads:
        x, affine, _, _, y, _, z_affine, *parameters = ctx.saved_tensors
        a = computed(x, affine, ctx.relu) if y is None else y
        a_grad, *parameter_grads = higher_order.conv_norm(
            a, parameters, ctx.window, z_affine, ctx.statistics, grad
        )
        if a_grad is not None and y_grad is not None:
            a_grad = a_grad + y_grad
        if a_grad is not None and ctx.relu:
            a_grad = higher_order.through_relu(a_grad, a)
        grads = (a_grad, None, a_grad, None, None, *parameter_grads, None, None, None)
        return only_wanted(grads, ctx.needs_input_grad)


def _operand(
    x: Tensor, affine: Tensor | None, relu: bool, stored: bool, y: Tensor | None
) -> Operand:
    if y is not None:
        return Operand(y)
    return Operand(x) if stored else Operand(x, affine, relu)


class Pool(Function):
    """A max or average pool of relu(affine(x))."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, affine: Tensor | None, relu: bool, window: Window, average: bool
    ) -> Tensor:
        keep_winners = not average and any(ctx.needs_input_grad)
        out, winners = ops.pool(Operand(x, affine, relu), window, average, keep_winners)
        ctx.relu, ctx.window = relu, window
        ctx.save_for_backward(x, affine, winners)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, affine, winners = ctx.saved_tensors
        if higher_order.is_needed(grad):
            a = computed(x, affine, ctx.relu)
            (a_grad,) = higher_order.pull_back(
                lambda a: reference.pool(a, ctx.window, winners is None), (a,), grad
            )
            assert a_grad is not None
            return higher_order.through_relu(a_grad, a) if ctx.relu else a_grad, *[None] * 4

        x, winners = dense(x), None if winners is None else winners.contiguous()
        sums, x_grad = sums_for(affine, ctx.needs_input_grad[1]), torch.empty_like(x)
        gate = Gate.before(Operand(x, affine, ctx.relu), sums)
        ops.pool_grad(dense(grad), winners, ctx.window, gate, x_grad)
        return x_grad, sums, None, None, None


class BatchNorm(Function):
    """relu(batch_norm(x) + residual), on tensors that are dense in `layout`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        statistics: Statistics,
        layout: torch.memory_format,
    ) -> Tensor:
        affine = per_channel.affine_of(x, Norm(gamma, beta, statistics))
        y = ops.activate(x, affine, residual, None, relu)
        ctx.relu, ctx.statistics, ctx.layout = relu, statistics, layout
        ctx.save_for_backward(x, affine, y if relu and residual is not None else None, gamma, beta)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        if higher_order.is_needed(grad):
            return BatchNorm.higher_order_backward(ctx, grad)
        x, affine, y, gamma, beta = ctx.saved_tensors
        needs, training, layout = ctx.needs_input_grad, ctx.statistics.training, ctx.layout
        x, grad = dense(x, layout), dense(grad, layout)

        # The residual needs the masked gradient stored. Without one, both passes rebuild the mask.
        rebuilds_mask = ctx.relu and y is None
        sums = sums_for(affine, (training and needs[0]) or needs[1] or needs[2])
        gated = None if y is None else torch.empty_like(x)
        if sums is not None or gated is not None:
            ops.gate(grad, Gate(None, x, affine, dense(y, layout), ctx.relu, False, sums), gated)
        grad = grad if gated is None else gated

        grads = _norm_grads(ctx, x, affine, gamma, beta, grad, sums, rebuilds_mask)
        return *grads, grad if needs[3] else None, None, None, None

    @staticmethod
    def higher_order_backward(ctx: Any, grad: Tensor) -> Grads:
        x, affine, y, gamma, beta = ctx.saved_tensors
        if ctx.relu:
            output = ops.activate(dense(x.detach(), ctx.layout), affine) if y is None else y
            grad = higher_order.through_relu(grad, output)
        grads = higher_order.norm(x, gamma, beta, affine, ctx.statistics, grad)
        return only_wanted((*grads, grad, None, None, None), ctx.needs_input_grad)


class Normalize(Function):
    """The pair for the batch norm of a tensor that no convolution of ours has just produced."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor | None, beta: Tensor | None, statistics: Statistics
    ) -> tuple[Tensor, Tensor]:
        affine = per_channel.affine_of(x, Norm(gamma, beta, statistics))
        ctx.statistics = statistics
        ctx.save_for_backward(x, affine, gamma, beta)
        return x.view_as(x), affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor) -> Grads:
        x, affine, gamma, beta = ctx.saved_tensors
        if higher_order.is_needed(grad):
            return *higher_order.norm(x, gamma, beta, affine, ctx.statistics, grad), None
        return *_norm_grads(ctx, dense(x), affine, gamma, beta, dense(grad), sums, False), None


def _norm_grads(
    ctx: Any,
    x: Tensor,
    affine: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    grad: Tensor,
    sums: Tensor | None,
    rebuilds_mask: bool,
) -> Grads:
    """The gradients of a Function's first three inputs, which are x, gamma and beta."""
    needs, statistics = ctx.needs_input_grad, ctx.statistics
    slopes = ops.new_table(x, ops.SLOPES_ROWS, x.shape[1])
    wanted = (gamma if needs[1] else None, beta if needs[2] else None, None)
    gamma_grad, beta_grad, _ = per_channel.affine_grad(
        affine, sums, ops.count_of(x), statistics, wanted, slopes
    )
    if not needs[0]:
        return None, gamma_grad, beta_grad
    gradient = Gradient(grad, x if statistics.training or rebuilds_mask else None, slopes)
    return ops.norm_grad(gradient, affine if rebuilds_mask else None), gamma_grad, beta_grad


class Relayout(Function):
    """A dense copy in `layout`, whose gradient goes back in `grad_layout`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layout: torch.memory_format, grad_layout: torch.memory_format
    ) -> Tensor:
        ctx.grad_layout = grad_layout
        return ops.in_layout(x, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return grad if higher_order.is_needed(grad) else dense(grad, ctx.grad_layout), None, None
