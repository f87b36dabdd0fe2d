"""What a scope has recorded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import coverage, journal
from .graph import Kind, Node

Value = Tensor | Node  # a real tensor, or the result of a recorded call


class Tape:
    """The nodes that have not run yet, and the real tensors that they will read or write."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.has_collectives = False
        self._inputs: dict[int, Node] = {}
        self._norms: dict[int, Node] = {}  # by their running mean
        self._tensors: list[Tensor | None] = []
        self._storages: set[int] = set()

    def uses(self, x: Tensor) -> bool:
        if not coverage.is_ordinary(x):
            return True  # a stand-in, or a tensor whose memory we cannot identify
        while self._tensors:
            if (used := self._tensors.pop()) is not None:
                self._storages.add(used.untyped_storage()._cdata)
        return x.untyped_storage()._cdata in self._storages

    def node_of(self, x: Value) -> Node:
        if isinstance(x, Node):
            return x
        if id(x) not in self._inputs:
            self._inputs[id(x)] = Node.of_tensor(x)
            self._tensors.append(x)
        return self._inputs[id(x)]

    def add(
        self,
        kind: Kind,
        inputs: list[Node],
        spec: Any,
        like: Node,
        parameters: Sequence[Tensor | None] = (),
        inplace: bool = False,
    ) -> Node:
        """The result is like `like` until the caller changes it. `inplace` overwrites `like`."""
        self._tensors += parameters
        requires_grad = False
        if torch.is_grad_enabled():
            for x in (*inputs, *parameters):
                if x is not None and x.requires_grad:
                    requires_grad = True
                    break
        shape = like.shape
        is_either = len(shape) == 4 and (shape[1] == 1 or shape[2] * shape[3] == 1)
        layout = torch.contiguous_format if is_either else like.layout
        node = Node(kind, inputs, spec, like, layout, requires_grad)
        self.nodes.append(node)
        if inplace:
            node.overwrite(like)
        if journal.books and kind in (Kind.CONV, Kind.LINEAR, Kind.NORM, Kind.SCALE):
            node.modules = journal.caller()
        return node

    def order(self, node: Node) -> None:
        """Batch norms may change places, unless they share statistics or a process group."""
        statistics = node.spec.statistics
        if statistics.group is not None:
            node.keeps_its_turn = self.has_collectives = True
        if statistics.running_mean is not None:
            first = self._norms.setdefault(id(statistics.running_mean), node)
            if first is not node:
                first.keeps_its_turn = node.keeps_its_turn = True
