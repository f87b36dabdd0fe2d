"""The fused layers as functions."""

import torch.nn.functional as F
from torch import Tensor

from . import deferred
from .deferred import Deferred
from .specs import Conv, Norm, Pair, Statistics, Window

__all__ = ["batch_norm", "conv_bn_relu"]

Size = int | tuple[int, ...] | list[int]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, then `+ residual`, then a ReLU if asked for."""
    statistics = Statistics(running_mean, running_var, None, training, momentum, eps)
    return deferred.batch_norm(input, Norm(weight, bias, statistics), relu, residual)


def conv_bn_relu(
    input: Tensor,
    conv_weight: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    conv_bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    relu: bool = True,
    residual: Tensor | None = None,
) -> Tensor:
    """`batch_norm` of `torch.nn.functional.conv2d(input, conv_weight, conv_bias, ...)`."""
    norm = Norm(weight, bias, Statistics(running_mean, running_var, None, training, momentum, eps))
    window = conv_window(conv_weight, stride, padding, dilation, groups)
    if window is None:
        z = F.conv2d(input, conv_weight, conv_bias, stride, padding, dilation, groups)
        return deferred.batch_norm(z, norm, relu, residual)
    shortcut = None if residual is None else Deferred(residual)
    conv = Conv(conv_weight, conv_bias, window)
    return deferred.conv_bn(Deferred(input), conv, norm, relu, shortcut).tensor()


def as_pair(size: Size) -> Pair:
    if type(size) is tuple and len(size) == 2:
        return size
    values = size if isinstance(size, (tuple, list)) else (size,)
    if len(values) not in (1, 2):
        raise RuntimeError(f"expected one or two values for height and width, but got {size}")
    return values[0], values[-1]


def conv_window(
    weight: Tensor, stride: Size, padding: Size | str, dilation: Size, groups: int
) -> Window | None:
    """None unless this is a 2-D convolution with equal padding on both sides."""
    shape = weight.shape
    if len(shape) != 4:
        return None
    kernel, stride, dilation = (shape[2], shape[3]), as_pair(stride), as_pair(dilation)
    if isinstance(padding, str):
        reach = [step * (taps - 1) for step, taps in zip(dilation, kernel, strict=True)]
        if padding == "valid":
            padding = 0
        elif padding == "same" and stride == (1, 1) and reach[0] % 2 == reach[1] % 2 == 0:
            padding = (reach[0] // 2, reach[1] // 2)
        else:
            return None
    return Window(kernel, stride, as_pair(padding), dilation, groups)
