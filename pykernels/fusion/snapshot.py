"""What is derived from the weights of a model that `fold` has copied, as it is first needed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..nn.folded import FoldedConv2d
from ..specs import Conv, Norm
from .capture import Programs


class Snapshot:
    def __init__(self) -> None:
        self._sites = WeakIdKeyDictionary()  # by weight, and then by the rest of the call
        self._programs = WeakIdKeyDictionary()  # by first constant, and then by their number

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, ()

    def folded(self, conv: Conv, norm: Norm | None) -> tuple[Conv, Norm | None]:
        """Leaves out what the model computes at each call, such as a frozen batch norm's scale."""
        if not _are_kept(conv.weight, conv.bias):
            return conv, norm
        if norm is not None and (norm.statistics.training or not _are_kept(norm.weight, norm.bias)):
            return (self.folded(conv, None)[0] if conv.bias is None else conv), norm

        tensors = [conv.weight, conv.bias]
        if norm is not None:
            tensors += [norm.weight, norm.bias, *norm.statistics[:2]]
        sites = self._sites.setdefault(conv.weight, {})
        key = (conv.window, norm and (id(norm.weight), norm.statistics.eps))
        stamp, known = _stamp(tensors), sites.get(key)
        if known is None or known[0] != stamp:
            if known is not None:
                self._programs = WeakIdKeyDictionary()  # they hold the old weights
            with torch.inference_mode(False), torch.no_grad():
                known = (
                    stamp,
                    [x.detach() for x in tensors if x is not None],
                    FoldedConv2d(conv, norm),
                )
            if not (conv.weight.is_cuda and torch.cuda.is_current_stream_capturing()):
                sites[key] = known
        return known[2].spec(), None

    def programs(self, constants: list[torch.Tensor]) -> Programs:
        """Those that were made while these tensors were as they are now."""
        sites, stamp = self._programs.setdefault(constants[0], {}), _stamp(constants)
        known = sites.get(len(constants))
        if known is None or known[0] != stamp:
            known = sites[len(constants)] = stamp, Programs(constants)
        programs: Programs = known[1]
        return programs


def _stamp(tensors: Sequence[torch.Tensor | None]) -> list[tuple[int, int]]:
    """`.to()` and `load_state_dict` change a parameter and keep the object."""
    return [(x.data_ptr(), x.is_inference() or x._version) for x in tensors if x is not None]


def _are_kept(*tensors: torch.Tensor | None) -> bool:
    return all([x is None or type(x) is nn.Parameter for x in tensors])
