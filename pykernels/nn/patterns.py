"""Fused patterns over ordinary modules, decided anew at each call.

A module is fused only while nobody could tell: it is of a known class and has no hooks. Otherwise
it is called, with the tensor that stock PyTorch would have given it.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from .. import coverage, deferred, reference
from ..deferred import Deferred
from ..functional import as_pair, conv_window
from ..specs import Conv, Window
from .batch_norm import BatchNorm1d, BatchNorm2d, SyncBatchNorm, norm_of, tensors_of
from .folded import FoldedConv2d

_NORMS = (BatchNorm2d, nn.BatchNorm2d, SyncBatchNorm)


class Fusable(nn.Module):
    """A module whose work can begin in its predecessor's kernels and end in its successor's."""

    def forward(self, x: Tensor) -> Tensor:
        return self.forward_deferred(Deferred(x)).tensor()

    def forward_deferred(self, x: Deferred) -> Deferred:
        raise NotImplementedError

    def forward_in_chain(self, x: Deferred, pending: list[Any]) -> Deferred:
        """May also do the work of the first `pending` modules, and then removes them."""
        return self.forward_deferred(x)


class Chain(Fusable, nn.Sequential):
    """nn.Sequential, fused from each member to the next."""

    def forward_deferred(self, x: Deferred) -> Deferred:
        return run(self, x)


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward, unseen, and nothing else."""
    return not (has_hooks(module) or coverage.is_recorded())


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_forward_pre_hooks
        or global_hooks._global_backward_hooks
        or global_hooks._global_backward_pre_hooks
        or "forward" in module.__dict__
        or module._compiled_call_impl is not None
    )


def is_plain(module: Any, *classes: type) -> bool:
    return type(module) in classes and is_unobserved(module)


def is_plain_norm(module: nn.Module | None) -> bool:
    return is_plain(module, *_NORMS)


def _is_fusable(module: nn.Module) -> bool:
    return type(module).forward is Fusable.forward and is_unobserved(module)


def conv_of(module: Any) -> Conv | None:
    """What a plain convolution with zero padding computes."""
    return _spec_of(module) if is_plain(module, FoldedConv2d, nn.Conv2d) else None


def _spec_of(module: Any) -> Conv | None:
    if type(module) is FoldedConv2d:
        return module.spec()
    if type(module) is nn.Conv2d and module.padding_mode == "zeros":
        return _conv_with_padding(module, module.padding)
    return None


def _conv_with_padding(conv: Any, padding: Any) -> Conv | None:
    weight, bias = tensors_of(conv, conv._parameters, "weight", "bias")
    window = conv_window(weight, conv.stride, padding, conv.dilation, conv.groups)
    return None if window is None else Conv(weight, bias, window)


def _flattened(modules: Iterable[nn.Module]) -> list[Any]:
    flat = []
    for module in modules:
        if isinstance(module, nn.Sequential) and is_plain(module, nn.Sequential, Chain):
            flat += _flattened(module)
        elif not is_plain(module, nn.Identity):
            flat.append(module)
    return flat


def run(modules: Iterable[nn.Module], x: Deferred, may_widen: bool = False) -> Deferred:
    """The modules one after the other, as in nn.Sequential."""
    pending = _flattened(modules)

    def take(*kinds: type) -> Any:
        return pending.pop(0) if pending and isinstance(pending[0], kinds) else None

    while pending:
        module = pending.pop(0)
        if isinstance(module, (nn.Conv2d, FoldedConv2d)):
            if pending and (window := _commuting_pool(module, pending[0])):
                pending.pop(0)
                x = conv_bn(deferred.pool(x, window, average=True), module, None, None)
            else:
                norm = take(nn.BatchNorm2d, SyncBatchNorm)
                x = conv_bn(x, module, norm, take(nn.ReLU), None, may_widen)
        elif _is_fusable(module):
            x = module.forward_in_chain(x, pending)
        elif is_plain(module, nn.ReLU) and x.visible is None:
            x = deferred.relu(x)
        elif is_plain(module, nn.MaxPool2d):
            x = _max_pool(x, module)
        elif window := _global_pool(x, module):
            x = deferred.pool(x, window, average=True)
        else:
            x = Deferred(module(x.tensor()))
    return x


def conv_bn(
    x: Deferred,
    conv: Any,
    norm: Any,
    relu: nn.Module | None,
    residual: Deferred | None = None,
    may_widen: bool = False,
) -> Deferred:
    """relu(norm(conv(x)) + residual). See deferred.conv_bn for `may_widen`."""
    if relu is not None and not is_plain(relu, nn.ReLU):
        return Deferred(relu(conv_bn(x, conv, norm, None, residual).tensor()))
    if type(norm) is nn.Identity and is_unobserved(norm):
        norm = None
    is_plain_pair = is_unobserved(conv) and (
        norm is None or (type(norm) in _NORMS and not has_hooks(norm))
    )
    if is_plain_pair and x.x.dim() == 4:
        spec = _spec_of(conv)
        pads_first = spec is None and type(conv) is nn.Conv2d and conv.padding_mode != "zeros"
        if pads_first and (spec := _conv_with_padding(conv, 0)):
            padding = conv._reversed_padding_repeated_twice
            x = Deferred(F.pad(x.tensor(), padding, conv.padding_mode))
        if spec is not None:
            norm = None if norm is None else norm_of(norm)
            return deferred.conv_bn(x, spec, norm, relu is not None, residual, may_widen)
    z = conv(x.tensor())
    return Deferred(
        _norm(z, norm, relu is not None, None if residual is None else residual.tensor())
    )


def residual_end(
    y: Deferred, conv: Any, norm: Any, relu: nn.Module, x: Deferred, projection: nn.Module | None
) -> Deferred:
    """`y = norm(conv(y)); y += projection(x); relu(y)`, in that order where anyone could tell."""
    path = () if projection is None else (projection,)
    # Other ranks could tell: they match collectives by order, whichever path they take.
    is_shared = projection is not None and isinstance(norm, nn.SyncBatchNorm) and norm.training
    if is_shared or not (is_unobserved(conv) and is_unobserved(norm)):
        out, shortcut = conv_bn(y, conv, norm, None), run(path, x)
        if is_plain(relu, nn.ReLU) and deferred.can_add(out, shortcut):
            return deferred.relu(deferred.add(out, shortcut))
        return Deferred(relu((out.tensor() + shortcut.tensor()).to(out.x.dtype)))
    # A projection saves its memory only if the convolution beside it can widen too.
    shortcut = run(path, x, may_widen=getattr(conv, "kernel_size", None) == (1, 1))
    if shortcut.x.dtype != y.x.dtype:  # under autocast, where `+=` does not promote
        shortcut = Deferred(shortcut.tensor().to(y.x.dtype))
    return conv_bn(y, conv, norm, relu, shortcut, may_widen=True)


def classify(features: Tensor, classifier: Any) -> Tensor:
    """classifier(features.flatten(1))"""
    x = features.flatten(1)
    if is_plain(classifier, nn.Linear) and coverage.covers_input(x):
        weight, bias = classifier.weight, classifier.bias
        if not torch.compiler.is_compiling() and coverage.covers_linear(weight, bias, x):
            return deferred.linear(x, weight, bias)
    return classifier(x)


def global_average(x: Deferred) -> Tensor:
    window = _whole_image(x)
    if window is None:
        return F.adaptive_avg_pool2d(x.tensor(), 1)
    return deferred.pool(x, window, average=True).tensor()


def linear_bn(
    x: Tensor, linear: Any, norm: Any, relu: nn.Module | None, residual: Tensor | None = None
) -> Tensor:
    """relu(norm(linear(x)) + residual), with the linear layer as a 1x1 convolution."""
    if relu is not None and not is_plain(relu, nn.ReLU):
        return relu(linear_bn(x, linear, norm, None, residual))
    if not (
        is_plain(linear, nn.Linear)
        and coverage.covers_input(x)
        and coverage.covers_linear(linear.weight, linear.bias, x)
        and is_plain(norm, BatchNorm1d, nn.BatchNorm1d, SyncBatchNorm)
        and (residual is None or residual.dim() == 2)
    ):
        return _norm(linear(x), norm, relu is not None, residual)
    weight, bias = linear.weight, linear.bias
    return deferred.linear_bn(x, weight, bias, norm_of(norm), relu is not None, residual)


def _norm(z: Tensor, norm: Any, relu: bool, residual: Tensor | None) -> Tensor:
    if not is_plain(norm, *_NORMS, BatchNorm1d, nn.BatchNorm1d):
        return reference.activate(z if norm is None else norm(z), residual, relu)
    norm._check_input_dim(z)
    return deferred.batch_norm(z, norm_of(norm), relu, residual)


def _max_pool(x: Deferred, pool: Any) -> Deferred:
    if pool.ceil_mode or pool.return_indices or as_pair(pool.dilation) != (1, 1):
        return Deferred(pool(x.tensor()))
    window = Window(as_pair(pool.kernel_size), as_pair(pool.stride), as_pair(pool.padding))
    return deferred.pool(x, window, average=False)


def _global_pool(x: Deferred, pool: Any) -> Window | None:
    is_global = is_plain(pool, nn.AdaptiveAvgPool2d) and pool.output_size in (1, (1, 1))
    return _whole_image(x) if is_global else None


def _whole_image(x: Deferred) -> Window | None:
    """A window of the image's size would tie a compiled graph to that size."""
    if x.layout is None or torch.compiler.is_compiling():
        return None
    return Window((x.x.shape[2], x.x.shape[3]))


def _commuting_pool(conv: nn.Module, pool: Any) -> Window | None:
    """The window of an average pool that can run before the 1x1 convolution that it follows."""
    spec = conv_of(conv) if is_plain(pool, nn.AvgPool2d) else None
    if spec is None or not deferred.commutes_with_average_pool(spec):
        return None
    if pool.ceil_mode or pool.divisor_override is not None or as_pair(pool.padding) != (0, 0):
        return None
    return Window(as_pair(pool.kernel_size), as_pair(pool.stride))
