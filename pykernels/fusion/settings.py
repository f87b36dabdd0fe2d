"""The thread's state that decides what a call does. A scope records under one such state only."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import _C
from torch._C import _autograd

from .. import backends, higher_order

_DEVICES = ("cpu", "cuda")


def state() -> tuple[Any, ...]:
    """Read at every recorded call, so it is a plain tuple and skips what cannot be on."""
    return (
        _C.is_grad_enabled(),
        _C.is_inference_mode_enabled(),
        _autograd._top_saved_tensors_default_hooks(True),
        _C._is_any_autocast_enabled() and _autocast_dtypes(),
        _C._is_fwd_grad_enabled(),  # off inside an autograd Function
        higher_order.is_transformed(),
        torch.cuda._initialized
        and (_C._cuda_getCurrentRawStream(_C._cuda_getDevice()), backends.allows_tf32(False)),
    )


def _autocast_dtypes() -> list[torch.dtype | None]:
    return [torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in _DEVICES]


class Settings:
    """The state as it is now, and the way back to it."""

    def __init__(self) -> None:
        self.state = state()
        self.stream = torch.cuda.current_stream() if torch.cuda._initialized else None

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        grad, inference, hooks, autocast = self.state[:4]
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(inference))
            stack.enter_context(torch.set_grad_enabled(grad))
            for device, dtype in zip(_DEVICES, autocast or (None, None), strict=True):
                if dtype is not None or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, dtype is not None))
            while (top := _autograd._top_saved_tensors_default_hooks(True)) not in (None, hooks):
                _autograd._pop_saved_tensors_default_hooks()
                stack.callback(_autograd._push_saved_tensors_default_hooks, *top)
            if self.stream is not None and self.stream != (stream := torch.cuda.current_stream()):
                stack.callback(stream.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield
