"""Turns the calls that a pattern can contain into nodes.

Each rule has the signature of the PyTorch function that it stands for, with nodes in place of
stand-ins. It gives None for any call that is not sure to succeed on our kernels, and PyTorch then
runs that call or raises its own error.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import coverage, dense_block, functional, reference
from ..specs import (
    HARDSWISH,
    HARDTANH,
    LEAKY_RELU,
    SILU,
    Conv,
    Nonlinearity,
    Norm,
    Statistics,
    Window,
)
from .graph import Kind, Node, Pending
from .tape import Tape, Value

Result = Node | None
_CONTIGUOUS, _CHANNELS_LAST = torch.contiguous_format, torch.channels_last


def _is_covered(x: Any) -> bool:
    return type(x) is Node or (isinstance(x, Tensor) and coverage.covers_input(x))


def _is_image(x: Any) -> bool:
    return type(x) is Node and len(x.shape) == 4


def _is_dense(x: Any) -> bool:
    """PyTorch would pass any other arrangement on to the result."""
    return type(x) is Node or (
        _is_covered(x) and (x.is_contiguous() or x.is_contiguous(memory_format=_CHANNELS_LAST))
    )


def _are_sizes(*values: Any) -> bool:
    for value in values:
        if type(value) is not int and not (
            isinstance(value, (tuple, list))
            and 0 < len(value) <= 2
            and type(value[0]) is type(value[-1]) is int
        ):
            return False
    return True


def _conv2d(
    tape: Tape,
    input: Value,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Result:
    window = None
    if _are_sizes(stride, dilation, groups, 0 if isinstance(padding, str) else padding):
        window = functional.conv_window(weight, stride, padding, dilation, groups)
    return None if window is None else _conv(tape, input, weight, bias, window)


def _conv(tape: Tape, x: Value, weight: Tensor, bias: Tensor | None, window: Window) -> Result:
    conv = Conv(weight, bias, window)
    if not (_is_covered(x) and (shape := coverage.conv_shape(conv, x))):
        return None
    source = tape.node_of(x)
    y = tape.add(Kind.CONV, [source], conv, source, (weight, bias))
    y.shape, y.dtype = shape, coverage.conv_dtype(source)
    y.layout = _CHANNELS_LAST if source.layout == _CHANNELS_LAST else coverage.stock_layout(weight)
    return y


def _linear(tape: Tape, input: Value, weight: Tensor, bias: Tensor | None = None) -> Result:
    if not (_is_covered(input) and coverage.covers_linear(weight, bias, input)):
        return None
    source = tape.node_of(input)
    y = tape.add(Kind.LINEAR, [source], (weight, bias), source, (weight, bias))
    y.shape, y.dtype = (source.shape[0], weight.shape[0]), coverage.conv_dtype(source)
    return y


def _batch_norm(
    tape: Tape,
    input: Value,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Result:
    if running_mean is None and _is_covered(input) and (len(input.shape), input.shape[0]) == (3, 1):
        return None  # how filters are standardised. Their use would end every pattern before it
    statistics = Statistics(running_mean, running_var, None, training, momentum, eps)
    return record_norm(tape, input, Norm(weight, bias, statistics))


def record_norm(tape: Tape, x: Value, norm: Norm) -> Result:
    if not _is_covered(x):
        return None
    shape = x.shape
    if not coverage.covers_norm(norm, x, x.dtype, shape[1], math.prod(shape) // shape[1]):
        return None
    source = tape.node_of(x)
    y = tape.add(Kind.NORM, [source], norm, source, norm[:2] + norm.statistics[:3])
    tape.order(y)
    return y


def _relu(tape: Tape, input: Any, inplace: bool = False) -> Result:
    return tape.add(Kind.RELU, [input], None, input, (), inplace) if type(input) is Node else None


def _activation(function: Callable[..., Tensor], tape: Tape, input: Any, **options: Any) -> Result:
    if not _is_image(input):
        return None
    for value in options.values():
        if isinstance(value, (Tensor, Node)):
            return None
    inplace = options.pop("inplace", False)
    if function in _NONLINEARITIES:
        spec = _NONLINEARITIES[function](**options)
        if spec.kind == HARDTANH and not spec.low <= spec.high:
            return None
        return tape.add(Kind.NONLINEAR, [input], spec, input, (), inplace)
    return tape.add(Kind.OTHER, [input], functools.partial(function, **options), input, (), inplace)


def _is_channel_vector(vector: Any, x: Any) -> bool:
    return (
        isinstance(vector, Tensor)
        and _is_image(x)
        and _is_covered(vector)
        and vector.shape in ((1, x.shape[1], 1, 1), (x.shape[1], 1, 1))
        and vector.device == x.device
        and vector.dtype in (x.dtype, torch.float32)
    )


def _mul(tape: Tape, input: Any, other: Any, inplace: bool = False) -> Result:
    if _is_channel_vector(other, input) and not (inplace and other.dtype != input.dtype):
        y = tape.add(Kind.SCALE, [input], other, input, [other], inplace)
        y.dtype = other.dtype
        return y
    return _arithmetic(tape, operator.mul, input, other, inplace)


def _add(tape: Tape, input: Any, other: Any, inplace: bool = False) -> Result:
    if _is_channel_vector(other, input) and input.kind is Kind.SCALE and other.dtype == input.dtype:
        return tape.add(Kind.SHIFT, [input], other, input, [other], inplace)
    return _arithmetic(tape, operator.add, input, other, inplace)


def _arithmetic(
    tape: Tape, function: Callable[..., Tensor], first: Any, second: Any, inplace: bool
) -> Result:
    if type(second) in (int, float) and _is_image(first):
        return tape.add(Kind.OTHER, [first], lambda x: function(x, second), first, (), inplace)
    if not (
        (type(first) is Node or (type(second) is Node and not inplace))
        and _is_dense(first)
        and _is_dense(second)
        and len(first.shape) == len(second.shape)
        and (first.dtype, first.device) == (second.dtype, second.device)
    ):
        return None
    if first.shape == second.shape and function is operator.add:
        terms = [tape.node_of(first), tape.node_of(second)]
        return tape.add(Kind.ADD, terms, None, terms[0], (), inplace)
    for full, other in ((first, second), (second, first))[: 1 if inplace else 2]:
        sizes = zip(other.shape, full.shape, strict=True)
        # The result has the first operand's layout, wherever that has one.
        sets_layout = full is first or first.shape[2:] == (1, 1)
        if _is_image(full) and sets_layout and all([m in (1, n) for m, n in sizes]):
            terms = [tape.node_of(first), tape.node_of(second)]
            return tape.add(Kind.OTHER, terms, function, full, (), inplace)
    return None


def _cat(tape: Tape, tensors: Sequence[Any], dim: int = 0) -> Result:
    if not (type(dim) is int and dim in (1, -3) and isinstance(tensors, (list, tuple)) and tensors):
        return None
    values = nodes_for(tensors)
    # A dense block's first layer concatenates its one input, which may be real.
    if not all(map(_is_dense, values)) or (len(values) > 1 and Node not in map(type, values)):
        return None
    kinds = [(x.shape[0], x.shape[2:], x.dtype, x.device) for x in values]
    first = values[0]
    if kinds.count(kinds[0]) < len(kinds) or len(first.shape) != 4:
        return None
    if first.dtype not in (torch.float32, coverage.conv_dtype(first)):
        return None
    nodes = list(map(tape.node_of, values))
    y = tape.add(Kind.CAT, nodes, None, nodes[0])
    y.shape = (first.shape[0], sum([node.shape[1] for node in nodes]), *first.shape[2:])
    y.layout = (
        _CHANNELS_LAST if {node.layout for node in nodes} == {_CHANNELS_LAST} else _CONTIGUOUS
    )
    return y


def nodes_for(values: Iterable[Any]) -> list[Any]:
    return [x.node if type(x) is Pending else x for x in values]


def _max_pool2d(
    tape: Tape,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Result:
    if return_indices or dilation not in (1, (1, 1), [1, 1]):
        return None
    return _pool(tape, input, (kernel_size, stride or kernel_size, padding), ceil_mode, False)


def _avg_pool2d(
    tape: Tape,
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Result:
    if divisor_override is not None:
        return None
    return _pool(tape, input, (kernel_size, stride or kernel_size, padding), ceil_mode, True)


def _pool(tape: Tape, x: Node, sizes: tuple[Any, ...], ceil_mode: bool, average: bool) -> Result:
    if not (_is_image(x) and _are_sizes(*sizes)):
        return None
    kernel, stride, padding = map(functional.as_pair, sizes)
    window = Window(kernel, stride, padding)
    if not coverage.covers_pool(window, x, average):
        return None
    if ceil_mode and any((x.shape[2 + i] + 2 * padding[i] - kernel[i]) % stride[i] for i in (0, 1)):
        return None
    y = tape.add(Kind.POOL, [x], (window, average), x)
    y.shape, y.layout = (*x.shape[:2], *window.output_size(x.shape[2], x.shape[3])), x.layout
    return y


def _adaptive_avg_pool2d(tape: Tape, input: Any, output_size: Any) -> Result:
    y = _mean(tape, input, (2, 3), True) if output_size in (1, (1, 1), [1, 1]) else None
    if y is not None:
        y.layout = input.layout
    return y


def _mean(tape: Tape, input: Any, dim: Any = None, keepdim: bool = False) -> Result:
    if not (_is_image(input) and keepdim and dim in ((2, 3), [2, 3], (-2, -1), [-2, -1])):
        return None
    y = tape.add(Kind.OTHER, [input], _global_pool, input)
    y.shape, y.layout = (*input.shape[:2], 1, 1), _CONTIGUOUS
    return y


def _global_pool(x: Tensor) -> Tensor:
    return F.adaptive_avg_pool2d(x, 1)


def _dropout(
    tape: Tape, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Result:
    if not (type(input) is Node and 0 <= p <= 1):
        return None
    if p == 0 or not training:
        return input
    if input.kind is not Kind.CONV:  # only a dense block gains from a mask of its own
        return None
    mask = dense_block.dropout_mask(input, input.shape, input.layout, p, inplace)
    return tape.add(Kind.DROPOUT, [input], mask, input, (), inplace)


def _to(tape: Tape, input: Any, dtype: Any) -> Result:
    return input if type(input) is Node and dtype is input.dtype else None


def _contiguous(tape: Tape, input: Any, memory_format: Any = _CONTIGUOUS) -> Result:
    return input if type(input) is Node and input.layout == memory_format else None


def _in_place(rule: Callable[..., Result]) -> Callable[..., Result]:
    return functools.partial(rule, inplace=True)


_NONLINEARITIES: dict[Any, Callable[..., Nonlinearity]] = {
    F.relu6: lambda: Nonlinearity(HARDTANH, 0, 6),
    F.hardtanh: lambda min_val, max_val: Nonlinearity(HARDTANH, float(min_val), float(max_val)),
    F.leaky_relu: lambda negative_slope: Nonlinearity(LEAKY_RELU, float(negative_slope)),
    F.silu: lambda: Nonlinearity(SILU),
    F.hardswish: lambda: Nonlinearity(HARDSWISH),
}
_ACTIVATIONS: tuple[Any, ...] = (
    *_NONLINEARITIES,
    *(F.elu, F.gelu, F.mish, F.hardsigmoid, torch.sigmoid, Tensor.sigmoid, torch.tanh, Tensor.tanh),
)
RULES: dict[Any, Callable[..., Result]] = {
    F.conv2d: _conv2d,
    reference.visible_conv2d: _conv,
    F.linear: _linear,
    F.batch_norm: _batch_norm,
    reference.batch_norm: record_norm,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu), _relu),
    **dict.fromkeys((torch.relu_, Tensor.relu_), _in_place(_relu)),
    **{function: functools.partial(_activation, function) for function in _ACTIVATIONS},
    **dict.fromkeys((torch.add, Tensor.add), _add),
    Tensor.add_: _in_place(_add),
    **dict.fromkeys((torch.mul, Tensor.mul), _mul),
    Tensor.mul_: _in_place(_mul),
    **dict.fromkeys((torch.cat, torch.concat), _cat),
    F.max_pool2d: _max_pool2d,
    F.avg_pool2d: _avg_pool2d,
    F.adaptive_avg_pool2d: _adaptive_avg_pool2d,
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    F.dropout: _dropout,
    Tensor.to: _to,
    Tensor.contiguous: _contiguous,
}
