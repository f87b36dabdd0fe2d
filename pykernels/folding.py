"""`fold`: an inference-only copy of a model."""

import copy
import itertools
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from .fusion import wrapping
from .fusion.snapshot import Snapshot
from .models import BasicBlock, Bottleneck, ResNet
from .nn import BatchNorm2d, ConvBNReLU2d, SyncBatchNorm
from .nn.batch_norm import norm_of
from .nn.dense import DenseLayer
from .nn.folded import FoldedConv2d
from .nn.patterns import Chain, conv_of, is_plain

Model = TypeVar("Model", bound=nn.Module)

_REFUSAL = "a folded model is for inference only: train the original model, and fold it again"
_NORMS = (BatchNorm2d, nn.BatchNorm2d, SyncBatchNorm, nn.SyncBatchNorm)
# Each convolution's consumer, by name: the order of registration need not be that of `forward`.
_CONSUMERS: dict[type, dict[str, str]] = {
    ResNet: {"conv1": "bn1"},
    BasicBlock: {"conv1": "bn1", "conv2": "bn2", "downsample": ""},
    Bottleneck: {"conv1": "bn1", "conv2": "bn2", "conv3": "bn3", "downsample": ""},
    DenseLayer: {"conv1": "norm2", "conv2": ""},
}


def fold(model: Model) -> Model:
    """A copy for inference: batch norms folded into the convolutions, and weights packed once.

    pykernels' own modules are rewritten here. In any others, the flow of data decides, at the first
    call. The copy is a snapshot: later changes to `model` do not reach it.
    """
    folded = _copy(model).requires_grad_(False)
    folded.eval()  # not chained: overrides of train() often return nothing
    for module in list(folded.modules()):
        if type(module) in (Chain, ConvBNReLU2d):
            _fold_row(module)
        for name, next_name in _CONSUMERS.get(type(module), {}).items():
            _fold_pair(module, name, next_name)
    wrapping.wrap(folded, Snapshot())
    # Refuse from above, before nn.Module.train has switched the modules that come first.
    for module in folded.modules():
        has_folded = any(isinstance(part, FoldedConv2d) for part in module.modules())
        if module is folded or has_folded or wrapping.is_wrapped(module):
            # torch.compile's wrapper would pass a plain assignment on to the module inside it.
            vars(module)["train"] = _StayInEval(module)
    return folded


class _StayInEval(wrapping.Method):
    def __call__(self, mode: bool = True) -> Any:
        if mode:
            raise RuntimeError(_REFUSAL)
        module: Any = self.module()
        return type(module).train(module, False)


def _copy(model: Model) -> Model:
    """deepcopy alone refuses the computed tensors that pruning, say, leaves on a module."""
    values = tree_leaves([vars(module) for module in model.modules()])
    computed = [value for value in values if isinstance(value, Tensor) and not value.is_leaf]
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


def _fold_row(row: nn.Module) -> None:
    for name, next_name in itertools.pairwise([*row._modules, ""]):
        _fold_pair(row, name, next_name)


def _fold_pair(parent: nn.Module, name: str, next_name: str) -> None:
    """Folds a child whose only consumer is the child `next_name`, if there is one."""
    conv: Any = parent._modules.get(name)
    norm = parent._modules.get(next_name)
    if is_plain(conv, nn.Sequential):  # a projection
        _fold_row(conv)
    spec = conv_of(conv)
    if spec is None or spec.folded is not None:
        return
    if not isinstance(norm, _BatchNorm):
        setattr(parent, name, FoldedConv2d(spec, None))
    elif is_plain(norm, *_NORMS) and norm.running_var is not None:
        setattr(parent, name, FoldedConv2d(spec, norm_of(norm)))
        setattr(parent, next_name, nn.Identity().eval())
