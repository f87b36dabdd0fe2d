"""Which calls our kernels cover. Every other call, a wrong one included, goes to `reference`.

These tests run at every call of a layer, so they read each property of a tensor only once.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.jit._trace import is_tracing

from . import backends, higher_order, interception, ops
from .specs import Conv, Form, Norm, Pair, Window

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_COMPILERS_TYPES = (FakeTensor, FunctionalTensor)  # what those are once Dynamo has finished
# Before torch 2.14, is_exporting() is true under torch.compile too.
_READS_FLAG = torch.__version__ < "2.14"
# The CUDA kernels number pixels, and chunks of a staged image of few channels, in 31 bits.
_MOST_CUDA_PIXELS = 1 << 29
# On the CPU, a linear layer with fewer multiplications does not repay being reshaped into images.
LEAST_LINEAR_WORK = 1 << 23
_LEAST_ROW_WORK = 1 << 18  # the same for inference on one row, which packs nothing


def is_ordinary(x: Tensor) -> bool:
    return (
        (type(x) in _PLAIN_TYPES or _is_compilers(x))
        and x.layout == torch.strided
        and not x.is_nested
    )


def _is_compilers(x: Tensor) -> bool:
    return type(x) in _COMPILERS_TYPES and torch.compiler.is_compiling()


def is_recorded() -> bool:
    """Whether a tracer, an exporter or `fuse` is at work. torch.compile keeps our ops instead."""
    return is_traced() or interception.is_recording()


def is_traced() -> bool:
    exporting = torch.compiler._is_exporting_flag if _READS_FLAG else torch.compiler.is_exporting()
    return exporting or is_tracing() or is_fx_symbolic_tracing()


def covers_input(x: Tensor) -> bool:
    return why_not(x) is None


def why_not(x: Tensor) -> str | None:
    """The reason, if no kernel of ours takes x."""
    if not is_ordinary(x):
        return "its input is a tensor subclass, or is not strided"
    if x.dtype not in _DTYPES:
        return f"we have no kernels for {x.dtype}"
    if is_recorded() or higher_order.is_transformed():
        return "a tracer or a function transform is at work"
    if x.dim() < 2 or x.numel() == 0:
        return "its input is empty, or has no channels"
    if not (x.is_cpu or backends.covers(x.device)):
        return f"we have no kernels for {x.device}"
    return None


def _are_vectors(vectors: tuple[Tensor | None, ...], channels: int, device: torch.device) -> bool:
    shape = (channels,)
    for vector in vectors:
        if vector is not None and not (
            (type(vector) in _PLAIN_TYPES or _is_compilers(vector))
            and vector.shape == shape
            and vector.device == device
        ):
            return False
    return True


def covers_norm(norm: Norm, x: Form, dtype: torch.dtype, channels: int, count: int) -> bool:
    """For an input of that dtype, channels and values per channel, on x's device."""
    weight, bias, (mean, var, batches, training, momentum, eps, _) = norm
    device = x.device
    if not (
        eps > 0
        and (count > 1 or not training)
        and _are_vectors((weight, bias, mean, var), channels, device)
    ):
        return False
    if batches is None:
        if momentum is None:
            return False
    elif not (batches.dtype == torch.int64 and batches.dim() == 0 and batches.device == device):
        return False
    # Parameters share the input's dtype or float32. Statistics share theirs, or float32.
    if (parameter := bias if weight is None else weight) is not None:
        own = parameter.dtype
        if own not in (dtype, torch.float32) or (bias is not None and bias.dtype != own):
            return False
        dtype = own
    if mean is None or var is None:
        return training and mean is None and var is None
    own = mean.dtype
    is_constant = not (mean.requires_grad or var.requires_grad)
    return is_constant and own == var.dtype and own in (dtype, torch.float32)


def conv_dtype(x: Form) -> torch.dtype:
    return _autocast_dtype(x) or x.dtype if torch._C._is_any_autocast_enabled() else x.dtype


def _autocast_dtype(x: Form) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _output_size(window: Window, shape: Sequence[int], is_cuda: bool) -> Pair | None:
    kernel, stride, padding, dilation, groups = window
    if not (
        len(shape) == 4
        and kernel[0] > 0 < kernel[1]
        and dilation[0] > 0 < dilation[1]
        and groups > 0
        and 0 < stride[0] <= ops.LONGEST_STEP >= stride[1] > 0
        and 0 <= padding[0] <= ops.LONGEST_STEP >= padding[1] >= 0
    ):
        return None
    height, width = size = window.output_size(shape[2], shape[3])
    if is_cuda and shape[0] * max(height * width, shape[2] * shape[3]) > _MOST_CUDA_PIXELS:
        return None
    return size if height > 0 and width > 0 else None


def _weight_shape(weight: Tensor, bias: Tensor | None, x: Form) -> tuple[int, ...]:
    """Empty unless they suit x."""
    if not is_ordinary(weight):
        return ()
    shape, device, dtype = weight.shape, x.device, x.dtype
    if not (len(shape) > 0 and shape[0] > 0 and weight.device == device):
        return ()
    if bias is not None and not _are_vectors((bias,), shape[0], device):
        return ()
    for own in (weight.dtype, dtype if bias is None else bias.dtype):
        if own != dtype and not (own in _DTYPES and _autocast_dtype(x)):
            return ()
    return shape


def conv_shape(conv: Conv, x: Form, channels: int | None = None) -> tuple[int, ...] | None:
    """The output's, if we cover it for x, or for an input like x with that many channels."""
    weight, bias, window, _ = conv
    shape, weights, groups = x.shape, _weight_shape(weight, bias, x), window.groups
    size = _output_size(window, shape, x.is_cuda)
    if size is None or len(weights) != 4 or weights[0] % groups:
        return None
    fits = weights[1] * groups == (shape[1] if channels is None else channels)
    return (shape[0], weights[0], *size) if fits else None


def covers_linear(weight: Tensor, bias: Tensor | None, x: Form) -> bool:
    """Whether to run a linear layer as a 1x1 convolution."""
    shape, weights = x.shape, _weight_shape(weight, bias, x)
    if not (len(weights) == len(shape) == 2 and shape[1] == weights[1]):
        return False
    if x.is_cuda:
        return conv_dtype(x) != torch.float32 or backends.allows_tf32(True)
    work = shape[0] * weights[0] * weights[1]
    return work >= LEAST_LINEAR_WORK or (shape[0] == 1 and work >= _LEAST_ROW_WORK)


def covers_pool(window: Window, x: Form, average: bool) -> bool:
    kernel, _, padding, dilation, _ = window
    return (
        _output_size(window, x.shape, x.is_cuda) is not None
        and dilation == (1, 1)
        and kernel[0] * kernel[1] <= ops.MOST_POOL_TAPS
        and 2 * padding[0] <= kernel[0]
        and 2 * padding[1] <= kernel[1]
        and not (average and padding != (0, 0))
    )


def covers_residual(residual: Tensor, x: Tensor, dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """A residual that would broadcast or promote is added by PyTorch."""
    return (
        is_ordinary(residual)
        and residual.dtype == dtype
        and residual.shape == shape
        and residual.device == x.device
    )


def stock_layout(x: Tensor) -> torch.memory_format:
    """The layout that PyTorch gives to the output of a layer that reads x."""
    strides = x.stride()
    channels_last = ops.CHANNELS_LAST.get(len(strides))
    if channels_last is None:
        return torch.contiguous_format
    # The general rule is slow in Python, so dense tensors that leave no doubt come first.
    if x.is_contiguous():
        if strides[1] > 1 or (strides[-1] == 1 and x.shape[1] > 1):
            return torch.contiguous_format
        if (step := x.shape[1]) > 1 and strides == (step, 1, step, step):  # one pixel
            return channels_last
    elif x.is_contiguous(memory_format=channels_last):
        return channels_last
    return suggest_memory_format(x)
