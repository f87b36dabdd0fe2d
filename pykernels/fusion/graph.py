"""Calls that have been recorded but not run, and the tensors that stand in for their results."""

import enum
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function

from .. import coverage
from ..deferred import Deferred
from ..specs import Form


class Kind(enum.Enum):
    """With what `Node.spec` holds for each."""

    INPUT = enum.auto()  # nothing: it has its value from the start
    CONV = enum.auto()  # Conv
    LINEAR = enum.auto()  # weight and bias
    NORM = enum.auto()  # Norm
    RELU = enum.auto()
    NONLINEAR = enum.auto()  # Nonlinearity
    ADD = enum.auto()  # of two tensors of one shape and dtype
    CAT = enum.auto()  # along the channels
    POOL = enum.auto()  # Window, and whether it averages
    DROPOUT = enum.auto()  # the mask, which is drawn at once to keep the random numbers in order
    SCALE = enum.auto()  # a factor for each channel, as [1, channels, 1, 1]
    SHIFT = enum.auto()  # the same, added to a SCALE's result
    OTHER = enum.auto()  # a function of the inputs, which PyTorch runs in either layout


_nobody: Callable[[], None] = type(None)
_CHANNELS_LAST = torch.channels_last
_new_tensor = Tensor._make_wrapper_subclass


class Node:
    """One call. `layout` and `dtype` are those that stock PyTorch's result would have."""

    keeps_its_turn = False  # a batch norm whose order among the others matters
    modules: tuple[nn.Module, ...] = ()  # the one that made the call, if `explain` asks

    def __init__(
        self,
        kind: Kind,
        inputs: Sequence["Node"],
        spec: Any,
        like: Form,
        layout: torch.memory_format,
        requires_grad: bool,
    ) -> None:
        self.kind, self.inputs, self.spec = kind, inputs, spec
        self.shape, self.dtype, self.layout = like.shape, like.dtype, layout
        self.device, self.is_cuda, self.requires_grad = like.device, like.is_cuda, requires_grad
        self.users: list[Node] = []  # filled while patterns are matched; never for an INPUT
        self.value: Deferred | None = None
        # Gives whatever may yet read the result unrecorded: as a rule, a stand-in that is alive.
        self.holder: Callable[[], object] = _nobody

    @staticmethod
    def of_tensor(x: Tensor) -> "Node":
        node = Node(Kind.INPUT, (), None, x, coverage.stock_layout(x), x.requires_grad)
        node.value = Deferred(x)
        return node

    def stand_in(self) -> "Pending":
        pending: Any = self.holder()
        if pending is None:
            pending = _new_tensor(Pending, self.shape, dtype=self.dtype, device=self.device)
            torch._C._set_throw_on_mutable_data_ptr(pending)
            pending.node, self.holder = self, weakref.ref(pending)
        return pending

    def overwrite(self, old: "Node") -> None:
        """An in-place call gives a new meaning to the tensor that it overwrites."""
        pending: Any = old.holder()
        if pending is not None:
            pending.node, self.holder, old.holder = self, old.holder, _nobody

    def is_private(self) -> bool:
        """Whether nothing but one recorded call can ever read the result."""
        return len(self.users) == 1 and self.holder() is None

    def deferred(self) -> Deferred:
        if self.value is None:
            raise RuntimeError(_ESCAPED.format("A layer"))
        return self.value

    def tensor(self) -> Tensor:
        """In any layout. Under autocast, the value may be kept narrower than stock's."""
        x = self.deferred().compute()
        return x if x.dtype == self.dtype else x.to(self.dtype)

    def settle(self, result: Deferred | Tensor) -> None:
        """Takes the result. A stand-in that is still referred to becomes a real tensor."""
        value = result if type(result) is Deferred else Deferred(cast(Tensor, result))
        if len(self.shape) == 4:
            if value.layout is not None or value.x.is_contiguous(memory_format=_CHANNELS_LAST):
                value.layout, value.visible = self.layout, None
            elif self.layout == _CHANNELS_LAST:
                value.enter()
                value.layout, value.visible = self.layout, None
        self.value = value
        if (holder := self.holder()) is not None:
            # Consumers start from the tensor that the model has, so gradients pass through it.
            y = value.tensor()
            if y.dtype != self.dtype:
                y = y.to(self.dtype)
            if self.layout == _CHANNELS_LAST and y.is_contiguous():
                y = _with_channels_last_strides(y)
            self.hand_over(y, holder)

    def hand_over(self, y: Tensor, holder: object) -> None:
        self.value = Deferred(holder.become(y) if type(holder) is Pending else y)


def _with_channels_last_strides(y: Tensor) -> Tensor:
    """With one channel or one pixel, only the strides tell later layers which layout to take."""
    _, channels, height, width = y.shape
    if y.stride() == (height * width * channels, 1, width * channels, channels):
        return y
    pixels = y.movedim(1, -1)
    return pixels.reshape(-1).view(pixels.shape).movedim(-1, 1)


class Pending(Tensor):
    """Has a result's shape, dtype and device. Before any other use it becomes that result."""

    node: Node
    result: Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise RuntimeError(_ESCAPED.format(func))

    def as_subclass(self, cls: Any) -> Any:
        """This method is hidden from modes, and indexing is not."""
        return self[...].as_subclass(cls)

    def become(self, value: Tensor) -> Tensor:
        """The same Python object, wherever the model has stored it, but a plain tensor now."""
        if torch.compiler.is_compiling():  # see compiling.py
            self.result = value
            return value
        if self._use_count() > 1:  # type: ignore[attr-defined]
            raise RuntimeError(_ESCAPED.format("C++ code"))
        # The swap takes its partner apart, and saved-tensor hooks may have kept `value` itself.
        alias: Any = _Alias.apply(value) if value.requires_grad else value.detach()
        self.__dict__.pop("node")
        self.__class__, alias.__class__ = Tensor, Pending  # type: ignore[assignment]
        torch._C._swap_tensor_impl(self, alias)
        return self


_ESCAPED = (
    "{} got a layer's output that pykernels.fuse had not computed: it went to another thread or "
    "straight into C++, or its forward pass was interrupted. Pass `x[:]` instead."
)


class _Alias(Function):
    """Shares its input's memory and version counter, and yet is no view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
