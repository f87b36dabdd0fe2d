"""Small named bundles of arguments, shared by every layer above."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Pair = tuple[int, int]


class Form(Protocol):
    """A tensor, or one that has yet to be computed."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def is_cuda(self) -> bool: ...


class Statistics(NamedTuple):
    """How one call of a batch norm gets its mean and variance, and what it updates."""

    running_mean: Tensor | None
    running_var: Tensor | None
    batches: Tensor | None  # num_batches_tracked, if this call advances it
    training: bool  # normalise with the batch's own statistics
    momentum: float | None  # None: a cumulative average over `batches`
    eps: float
    group: Any = None  # the process group whose ranks share the batch's statistics


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    statistics: Statistics

    @staticmethod
    def fixed(scale: Tensor | None, shift: Tensor) -> "Norm":
        """x * scale + shift."""
        zeros = shift.new_zeros(shift.shape, dtype=torch.float32)
        return Norm(scale, shift, Statistics(zeros, zeros, None, False, 0.0, 1.0))

    @property
    def is_bias(self) -> bool:
        """Whether `fixed` made it, with no scale."""
        mean, var, _, training, *_ = self.statistics
        return self.weight is None and not training and mean is var


class Window(NamedTuple):
    """The geometry of a convolution or a pool."""

    kernel: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def output_size(self, height: int, width: int) -> Pair:
        kernel, stride, padding, dilation, _ = self
        return (
            (height + 2 * padding[0] - dilation[0] * (kernel[0] - 1) - 1) // stride[0] + 1,
            (width + 2 * padding[1] - dilation[1] * (kernel[1] - 1) - 1) // stride[1] + 1,
        )


class Folded(Protocol):
    """A convolution for inference, which keeps its own bias; see nn/folded.py."""

    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor: ...
    def prepared(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]: ...


class Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    window: Window
    folded: Folded | None = None


HARDTANH, LEAKY_RELU, SILU, HARDSWISH = range(4)


class Nonlinearity(NamedTuple):
    """An activation function other than ReLU."""

    kind: int
    low: float = 0.0  # hardtanh's lower bound, or a leaky ReLU's slope
    high: float = 0.0

    @property
    def name(self) -> str:
        return ("hardtanh", "leaky ReLU", "SiLU", "hardswish")[self.kind]


class Operand(NamedTuple):
    """What a kernel computes as it loads: relu((x - center) * scale + shift)."""

    x: Tensor
    affine: Tensor | None = None
    relu: bool = False


class Gradient(NamedTuple):
    """What a kernel computes as it loads: grad * gain + (z - pivot) * slope + offset."""

    grad: Tensor
    z: Tensor | None = None
    slopes: Tensor | None = None


class Gate(NamedTuple):
    """What a kernel does to a gradient as it stores it; csrc/common/tasks.h has the details."""

    addend: Tensor | None = None
    source: Tensor | None = None
    source_affine: Tensor | None = None
    output: Tensor | None = None
    relu: bool = False
    accumulate: bool = False
    affine_grad: Tensor | None = None  # receives the sums

    @staticmethod
    def before(
        operand: Operand,
        sums: Tensor | None,
        accumulate: bool = False,
        addend: Tensor | None = None,
        output: Tensor | None = None,
    ) -> "Gate":
        """Takes a gradient back through what a kernel did as it loaded `operand`."""
        x, affine, relu = operand
        source = x if affine is not None or relu else None
        return Gate(addend, source, affine, output, relu, accumulate, sums)
