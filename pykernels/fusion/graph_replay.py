"""Runs what a folded model's Python has recorded as a program, if it has recorded the same before.

This serves models whose Python has to run at every call. Only the matching and the calls of the ops
are saved.
"""

import functools
import types
from typing import Any

from torch import Tensor, nn

from . import matching
from .capture import may_replay
from .graph import Kind, Node
from .snapshot import Snapshot


def run(nodes: list[Node], snapshot: Snapshot) -> None:
    """As matching.run."""
    graph = _Graph()
    if nodes[0].is_cuda or not (graph.read(nodes) and graph.constants and may_replay(graph.inputs)):
        return matching.run(nodes, snapshot)

    def match() -> list[Tensor]:
        matching.run(nodes, snapshot)
        return [node.deferred().x for node, _ in graph.outputs]

    results = snapshot.programs(graph.constants).call(match, graph.inputs, graph.form)
    for (node, holder), y in zip(graph.outputs, results, strict=True):
        if node.value is None:
            node.hand_over(y, holder)


class _Graph:
    """Recorded nodes, taken apart into tensors and a form that can be compared."""

    def __init__(self) -> None:
        self.form: list[Any] = []
        self.inputs: list[Tensor] = []
        self.constants: list[Tensor] = []
        self.outputs: list[tuple[Node, object]] = []  # with their holders

    def read(self, nodes: list[Node]) -> bool:
        """Says whether a program can stand for them."""
        form, numbers = self.form, {}
        for number, node in enumerate(nodes):
            kind, spec, holder = node.kind, node.spec, node.holder()
            if node.requires_grad:
                return False
            for source in node.inputs:
                if source not in numbers:
                    if source.kind is not Kind.INPUT:
                        return False
                    numbers[source] = -1 - len(self.inputs)
                    self.inputs.append(source.deferred().x)
                form.append(numbers[source])
            numbers[node] = number
            if kind is Kind.CONV:
                spec = self.place(spec.weight), self.place(spec.bias), spec.window
            elif kind is Kind.NORM:
                mean, variance, _, training, _, eps, _ = spec.statistics
                if training:
                    return False
                self.constants += (mean, variance)
                spec = self.place(spec.weight), self.place(spec.bias), eps
            elif spec is not None:
                spec = self.describe(spec)
            form.append((kind, spec, node.layout, node.dtype, holder is None))
            if holder is not None:
                self.outputs.append((node, holder))
        return True

    def place(self, x: Tensor | None) -> int | str | None:
        """What the model computes at each call, such as a frozen norm's scale, is an input."""
        if x is None:
            return None
        if type(x) is nn.Parameter:
            self.constants.append(x)
            return "constant"
        self.inputs.append(x)
        return len(self.inputs)

    def describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return Tensor, self.place(value)
        if isinstance(value, (tuple, list)):
            return [self.describe(x) for x in value]
        if isinstance(value, functools.partial):
            return self.describe((value.func, value.args, *value.keywords.items()))
        if isinstance(value, types.FunctionType) and value.__closure__:
            return value.__code__, self.describe([cell.cell_contents for cell in value.__closure__])
        return value
