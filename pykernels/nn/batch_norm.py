"""torch.nn's batch norms on our kernels."""

from types import FunctionType, SimpleNamespace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from .. import deferred
from ..specs import Norm, Statistics


def tensors_of(module: Any, registered: dict[str, Any], first: str, second: str) -> tuple[Any, Any]:
    """Two attributes. nn.Module takes ten times as long to find them in `registered`."""
    if first in registered and second in registered:
        return registered[first], registered[second]
    return getattr(module, first), getattr(module, second)


def norm_of(module: _BatchNorm) -> Norm:
    """What the module's flags, as they are now, mean for one call."""
    mean, var = tensors_of(module, module._buffers, "running_mean", "running_var")
    weight, bias = tensors_of(module, module._parameters, "weight", "bias")
    batches = None
    training = module.training or (mean is None and var is None)
    if module.training:
        if module.track_running_stats:
            batches = module.num_batches_tracked
        else:
            mean = var = None
    momentum = 0.0 if module.momentum is None and batches is None else module.momentum
    group = module._shared_with() if isinstance(module, SyncBatchNorm) else None
    statistics = Statistics(mean, var, batches, training, momentum, module.eps, group)
    return Norm(weight, bias, statistics)


class _OnOurKernels(_BatchNorm):
    # For TorchScript, which has no super() and files each method under its function's name.
    _stock_forward = FunctionType(
        _BatchNorm.forward.__code__, _BatchNorm.forward.__globals__, "_stock_forward"
    )

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if isinstance(input, Proxy):
                return _as_leaf(self, input)
            self._check_input_dim(input)
            return deferred.batch_norm(input, norm_of(self))
        return self._stock_forward(input)


def _as_leaf(module: _BatchNorm, input: Any) -> Any:
    """torch.fx records torch.nn's own modules as calls, which keeps their mode live."""
    tracer = input.tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(module), (input,), {})


class BatchNorm1d(_OnOurKernels, torch.nn.BatchNorm1d):
    """torch.nn.BatchNorm1d."""


class BatchNorm2d(_OnOurKernels, torch.nn.BatchNorm2d):
    """torch.nn.BatchNorm2d."""


class BatchNorm3d(_OnOurKernels, torch.nn.BatchNorm3d):
    """torch.nn.BatchNorm3d."""


class SyncBatchNorm(_OnOurKernels, torch.nn.SyncBatchNorm):
    """torch.nn.SyncBatchNorm, which also runs on the CPU."""

    def __new__(cls, *_: Any, **__: Any) -> Self:
        DistributedDataParallel._passing_sync_batchnorm_handle = _check_stock_layers  # type: ignore[method-assign]
        return super().__new__(cls)

    def _check_input_dim(self, input: Tensor) -> None:
        super()._check_input_dim(input)
        self._check_non_zero_input_channels(input)

    def _shared_with(self) -> Any:
        """The process group, if this call has other ranks to share its statistics with."""
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        group = self.process_group or dist.group.WORLD
        return group if dist.get_world_size(group) > 1 else None

    @classmethod
    def convert_sync_batchnorm(cls, module: Any, process_group: Any = None) -> Any:
        """Replaces every batch norm in `module`, and keeps its parameters and buffers."""
        if not isinstance(module, _BatchNorm):
            for name, child in list(module._modules.items()):
                if child is not None:
                    module.add_module(name, cls.convert_sync_batchnorm(child, process_group))
            return module
        if type(module).forward not in _PLAIN_FORWARDS:
            raise TypeError(
                f"{type(module).__name__} has a forward of its own, which SyncBatchNorm would drop"
            )
        converted = cls.__new__(cls)
        vars(converted).update(
            vars(torch.nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group))
        )
        return converted


_PLAIN_FORWARDS = (_BatchNorm.forward, torch.nn.SyncBatchNorm.forward, _OnOurKernels.forward)
_check_layers = DistributedDataParallel._passing_sync_batchnorm_handle


def _check_stock_layers(ddp: DistributedDataParallel, model: torch.nn.Module) -> None:
    """DDP refuses any subclass of torch's SyncBatchNorm on the CPU, so it is not shown ours."""
    others = [module for module in model.modules() if not isinstance(module, SyncBatchNorm)]
    _check_layers(ddp, SimpleNamespace(modules=lambda: others))
