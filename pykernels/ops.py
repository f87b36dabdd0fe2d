"""Each primitive as a function that allocates its outputs and calls its op. No autograd here.

Activations must be dense, or channel slices of dense tensors. Convolutions and pools need them
channels-last. csrc/common/tasks.h defines the primitives and the rows of the per-channel tables.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.checkpoint import SAC_IGNORED_OPS

from . import _C, backends  # noqa: F401  (backends loads the kernels)
from .specs import Gate, Gradient, Nonlinearity, Norm, Operand, Pair, Window

MEAN, VARIANCE, MOMENTS_ROWS = range(3)
CENTER, SCALE, SHIFT, INVERSE_STD, AFFINE_ROWS = range(5)
PIVOT, SLOPE, OFFSET, GAIN, SLOPES_ROWS = range(5)

LONGEST_STEP = _C.longest_step  # of a stride, a padding or a dilation
MOST_POOL_TAPS = _C.most_pool_taps

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by number of dimensions

_DTYPES = {
    torch.float32: _C.DType.float32,
    torch.bfloat16: _C.DType.bfloat16,
    torch.float16: _C.DType.float16,
}

_ops = torch.ops.pykernels
_moments = _ops.moments.default
_batch_affine = _ops.batch_affine.default
_running_affine = _ops.running_affine.default
_affine_grad = _ops.affine_grad.default
_activate = _ops.activate.default
_gate = _ops.gate.default
_norm_grad = _ops.norm_grad.default
_nonlinear = _ops.nonlinear.default
_nonlinear_grad = _ops.nonlinear_grad.default
_transpose = _ops.transpose.default
_pool = _ops.pool.default
_pool_grad = _ops.pool_grad.default
_pack = _ops.pack.default
_conv = _ops.conv.default
_conv_grad = _ops.conv_grad.default
_center = _ops.center.default
_widening = _ops.widening.default
_widening_grad = _ops.widening_grad.default

# Selective checkpointing keeps what an op returns and then skips it, but ours return nothing.
SAC_IGNORED_OPS.update(op for op in list(globals().values()) if isinstance(op, OpOverload))


def new_table(x: Tensor, rows: int, channels: int) -> Tensor:
    return torch.empty(rows, channels, dtype=torch.float32, device=x.device)


def identity_table(x: Tensor, channels: int) -> Tensor:
    table = x.new_zeros((AFFINE_ROWS, channels), dtype=torch.float32)
    table[SCALE].fill_(1)
    return table


def new_image(x: Tensor, channels: int, size: tuple[int, ...]) -> Tensor:
    """Channels-last."""
    height, width = size
    row = width * channels
    return x.new_empty_strided((x.shape[0], channels, *size), (height * row, 1, row, channels))


def count_of(x: Tensor) -> int:
    """Values per channel."""
    return x.numel() // x.shape[1]


def in_layout(x: Tensor, layout: torch.memory_format = torch.channels_last) -> Tensor:
    """x itself if it is dense in that layout, and otherwise a copy that is."""
    if x.is_contiguous(memory_format=layout):
        return x
    if x.dim() in CHANNELS_LAST and (
        x.is_contiguous() or x.is_contiguous(memory_format=CHANNELS_LAST[x.dim()])
    ):
        out = torch.empty_like(x, memory_format=layout)
        _transpose(x, out)
        return out
    return x.contiguous(memory_format=layout)


def moments(x: Tensor, out: Tensor) -> None:
    _moments(x, out)


def affine(moments: Tensor | None, count: int, norm: Norm, conv_bias: Tensor | None) -> Tensor:
    """The norm's table. In training it comes from `moments`, and the running statistics advance."""
    weight, bias, (mean, var, batches, training, momentum, eps, _) = norm
    if not training:
        return running_affine(norm, conv_bias)
    assert moments is not None
    out = new_table(moments, AFFINE_ROWS, moments.shape[1])
    _batch_affine(moments, count, weight, bias, conv_bias, mean, var, batches, momentum, eps, out)
    return out


def running_affine(norm: Norm, conv_bias: Tensor | None) -> Tensor:
    """The table that normalises with the running statistics."""
    weight, bias, (mean, var, _, _, _, eps, _) = norm
    assert mean is not None
    out = new_table(mean, AFFINE_ROWS, mean.shape[0])
    _running_affine(weight, bias, conv_bias, mean, var, eps, out)
    return out


def affine_grad(
    affine: Tensor,
    sums: Tensor | None,
    count: int,
    training: bool,
    parameters: tuple[Tensor | None, ...],
    slopes: Tensor,
    accumulate: bool = False,
) -> list[Tensor | None]:
    """Fills `slopes`, and returns the gradients of those of (weight, bias, conv bias) given."""
    grads = [None if parameter is None else torch.empty_like(parameter) for parameter in parameters]
    _affine_grad(affine, sums, count, training, accumulate, slopes, *grads)
    return grads


def activate(
    x: Tensor,
    affine: Tensor | None,
    residual: Tensor | None = None,
    residual_affine: Tensor | None = None,
    relu: bool = False,
) -> Tensor:
    out = torch.empty_like(x)
    _activate(x, affine, residual, residual_affine, relu, out)
    return out


def copy(x: Tensor, out: Tensor) -> None:
    """For channels-last tensors. Unlike `copy_`, it needs no Python in a replay."""
    if x.shape[1] == 1:  # the op would take it for planar
        out.copy_(x)
    else:
        _activate(x, None, None, None, False, out)


def gate(grad: Tensor, gate: Gate, out: Tensor | None) -> None:
    _gate(grad, *gate, out)


def norm_grad(gradient: Gradient, relu_affine: Tensor | None = None) -> Tensor:
    if gradient.slopes is None:  # no batch norm lies in between
        return gradient.grad
    out = torch.empty_like(gradient.grad)
    _norm_grad(*gradient, relu_affine, out)
    return out


def nonlinear(x: Tensor, affine: Tensor | None, function: Nonlinearity) -> Tensor:
    out = torch.empty_like(x)
    _nonlinear(x, affine, *function, out)
    return out


def nonlinear_grad(
    grad: Tensor, x: Tensor, affine: Tensor | None, function: Nonlinearity, sums: Tensor | None
) -> Tensor:
    out = torch.empty_like(grad)
    _nonlinear_grad(grad, x, affine, *function, sums, out)
    return out


def pool(
    operand: Operand, window: Window, average: bool, keep_winners: bool
) -> tuple[Tensor, Tensor | None]:
    batch, channels, height, width = operand.x.shape
    size = window.output_size(height, width)
    out = new_image(operand.x, channels, size)
    winners = out.new_empty((batch, *size, channels), dtype=torch.uint8) if keep_winners else None
    _pool(*operand, window.kernel, window.stride, window.padding, average, winners, out)
    return out, winners


def pool_grad(
    grad: Tensor, winners: Tensor | None, window: Window, gate: Gate, out: Tensor
) -> None:
    _pool_grad(grad, winners, window.kernel, window.stride, window.padding, *gate, out)


def _grouping(window: Window) -> tuple[Pair | None, int]:
    return None if window.dilation == (1, 1) else window.dilation, window.groups


def pack(x: Tensor, weight: Tensor, window: Window) -> Tensor:
    """The weights as the current backend reads them, for inputs of x's dtype and any size."""
    return _pack(x, weight, window.stride, window.padding, *_grouping(window))


def _pack_shape(x: Tensor, *problem: object) -> Tensor:
    return x.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.uint8)


torch.library.register_fake("pykernels::pack", _pack_shape)


def conv_plans(
    x: Tensor, weight: Tensor, window: Window, input_grad: bool = False, weight_grad: bool = False
) -> list[str]:
    """Names the candidates for `plan` in `conv_grad` with these gradients or, with neither, `conv`.

    There are one to five, best first by the backend's cost model. Nothing is launched or allocated.
    The list depends on x's device and dtype, the two shapes, the window and the two flags alone.
    The CPU has one candidate; its name also depends on the instruction set and the thread count,
    and is for weights that are not packed.
    """
    problem = (_DTYPES[x.dtype], x.shape, weight.shape, window.stride, window.padding)
    return _C.conv_plans(x.get_device(), *problem, *_grouping(window), input_grad, weight_grad)


def _with_scratch(op: Callable[..., None], *arguments: object) -> None:
    """Convolutions may allocate much, and the stable ABI reports a failure as a RuntimeError."""
    try:
        op(*arguments)
    except RuntimeError as error:
        if str(error).startswith("CUDA out of memory"):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


def conv(
    operand: Operand,
    weight: Tensor,
    window: Window,
    out: Tensor,
    moments: Tensor | None = None,
    affine: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    packed: Tensor | None = None,
    plan: int = 0,
) -> None:
    """Ends either in the moments of `out`, or in relu(affine(z) + residual)."""
    problem = (*operand, weight, packed, window.stride, window.padding)
    _with_scratch(_conv, *problem, affine, residual, relu, moments, out, plan, *_grouping(window))


def conv_grad(
    gradient: Gradient,
    operand: Operand,
    weight: Tensor,
    window: Window,
    gate: Gate,
    input_grad: Tensor | None,
    weight_grad: Tensor | None,
    plan: int = 0,
) -> None:
    problem = (*gradient, *operand, weight, window.stride, window.padding)
    _with_scratch(_conv_grad, *problem, *gate, input_grad, weight_grad, plan, *_grouping(window))


def center(operand: Operand) -> Operand:
    """The operand, stored, with a table that takes its mean off, read as affine or as slopes."""
    x, affine, relu = operand
    out = torch.empty_like(x) if affine is not None or relu else None
    centering = new_table(x, AFFINE_ROWS, x.shape[1])
    _center(x, affine, relu, out, centering)
    return Operand(x if out is None else out, centering)


def widening(
    centered: Operand, gram: Tensor, weight: Tensor, norm: Norm, conv_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The norm's table, the weight in x's dtype, its product with `gram`, and an identity table.

    The running statistics advance.
    """
    gamma, beta, (mean, var, batches, _, momentum, eps, _) = norm
    x, (rows, columns, _, _) = centered.x, weight.shape
    affine, identity = new_table(x, AFFINE_ROWS, rows), new_table(x, AFFINE_ROWS, rows)
    outputs = (affine, x.new_empty(weight.shape), new_table(x, rows, columns), identity)
    step = (count_of(x), gamma, beta, conv_bias, mean, var, batches, momentum, eps)
    _widening(weight, gram, centered.affine, *step, *outputs)
    return outputs


def widening_grad(
    rounded: Tensor,
    tables: tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
    count: int,
    parameters: tuple[Tensor | None, ...],
    feeds_back: bool,
) -> tuple[Tensor, list[Tensor | None], Tensor | None, Tensor | None]:
    """From the products, spread, centering, sums and affine table, in that order.

    Returns the slopes, the gradients of those of (weight, gamma, beta, conv bias) given, and with
    `feeds_back` the filter and table that give the input's gradient through the statistics.
    """
    rows, columns, _, _ = rounded.shape
    slopes = new_table(rounded, SLOPES_ROWS, rows)
    grads = [None if parameter is None else torch.empty_like(parameter) for parameter in parameters]
    feedback = rounded.new_empty((columns, columns, 1, 1)) if feeds_back else None
    affine = new_table(rounded, AFFINE_ROWS, columns) if feeds_back else None
    _widening_grad(rounded, *tables, count, slopes, *grads[1:], grads[0], feedback, affine)
    return slopes, grads, feedback, affine
