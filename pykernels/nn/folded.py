"""A convolution for inference, with its batch norm folded in and its weights packed once."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, convolution, ops, reference
from ..specs import Conv, Norm

# Whatever holds on to folded weights, each with a method `forget`.
holders: weakref.WeakSet[Any] = weakref.WeakSet()


class FoldedConv2d(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, conv: Conv, norm: Norm | None) -> None:
        super().__init__()
        weight = conv.weight.detach().double()
        bias = None if conv.bias is None else conv.bias.detach().double()
        if norm is not None:
            mean, variance = norm.statistics[:2]
            assert mean is not None and variance is not None
            scale = (variance.double() + norm.statistics.eps).rsqrt()
            if norm.weight is not None:
                scale = scale * norm.weight.detach()
            weight = weight * scale[:, None, None, None]
            bias = ((0 if bias is None else bias) - mean.double()) * scale
            if norm.bias is not None:
                bias = bias + norm.bias.detach()
        # The epilogue adds the bias in fp32, so a 16-bit model need not round it further.
        wide = torch.promote_types(conv.weight.dtype, torch.float32)
        self.register_buffer("weight", torch.empty_like(conv.weight).copy_(weight))
        self.register_buffer("bias", None if bias is None else bias.to(wide))
        self.window, self.training = conv.window, False
        self._prepared: dict[tuple[Any, ...], tuple[Tensor, Tensor | None, Tensor | None]] = {}

    def spec(self) -> Conv:
        return Conv(self.weight, None, self.window, self)

    def forward(self, input: Tensor) -> Tensor:
        """In plain PyTorch. Inside our models, the kernels read prepared() instead."""
        bias = None if self.bias is None else self.bias.to(self.weight.dtype)
        return reference.visible_conv2d(input, self.weight, bias, self.window)

    def prepared(self, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """The packed weights and the epilogue's table, made once for each device and dtype."""
        if torch.compiler.is_compiling():
            return None, self._table()
        is_depthwise = convolution.is_depthwise(self.weight, self.window)
        native = not is_depthwise and convolution.is_native(x, self.weight, self.window)
        # Every entry stays: a CUDA graph may go on reading it.
        weight, key = self.weight, (x.device, x.dtype, native, backends.instruction_set())
        known = self._prepared.get(key)
        if known is None or known[0] is not weight:
            known = (weight, ops.pack(x, weight, self.window) if native else None, self._table())
            if x.is_cuda:
                if torch.cuda.is_current_stream_capturing():
                    return known[1], known[2]  # these are filled only when the graph runs
                torch.cuda.current_stream(x.device).synchronize()  # other streams may read them
            self._prepared[key] = known
        return known[1], known[2]

    def _table(self) -> Tensor | None:
        if self.bias is None:
            return None
        table = ops.identity_table(self.bias, len(self.bias))
        table[ops.SHIFT].copy_(self.bias)
        return table

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1] * self.window.groups}, {self.weight.shape[0]}, {self.window}"

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prepared": {}}  # it suits only this machine

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        self._prepared = {}  # or `.cpu()` would leave the weights on the GPU too
        for holder in list(holders):
            holder.forget()
        return super()._apply(*arguments, **options)

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        self._prepared = {}
        super()._load_from_state_dict(*arguments, **options)
