"""Divides recorded nodes into the patterns of `deferred`, and runs them.

Nodes are matched from the last to the first. A pattern takes in a node only if it is private.
"""

import functools
import itertools
import operator
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import deferred, deferred_dense, dense_block, journal
from ..deferred import Deferred
from ..specs import Conv, Norm
from . import analysis, dense
from .graph import Kind, Node
from .snapshot import Snapshot

Step = Callable[[], Deferred | Tensor]
_TURN = operator.itemgetter(0)


def run(nodes: list[Node], snapshot: Snapshot | None) -> None:
    """Empties `nodes`, so that each value is freed after its last use."""
    steps = _Matcher(nodes, snapshot).steps()
    for node in nodes:
        node.inputs, node.users = (), []
    nodes.clear()
    while steps:
        _, node, step = steps.pop()
        node.settle(step())


class _Matcher:
    def __init__(self, nodes: list[Node], snapshot: Snapshot | None) -> None:
        self.snapshot = snapshot
        self.nodes = analysis.live(nodes)
        self.turns = dict(zip(self.nodes, itertools.count()))
        self.forks = analysis.forks(self.nodes, self.turns) if torch.is_grad_enabled() else set()
        self.taken: set[Node] = set()
        self.members: list[Node] = []  # of the pattern that is being matched
        self.note = ""  # on it, for `explain`
        self.projections: set[Node] = set()  # those beside a 1x1 convolution

    def steps(self) -> list[tuple[int, Node, Step]]:
        """The last comes first."""
        steps = []
        for node in reversed(self.nodes):
            if node not in self.taken:
                self.members, self.note = [node], ""
                anchor, step = self.match(node)
                self.taken.update(self.members)
                if journal.books:
                    members = sorted(self.members, key=self.turns.__getitem__)
                    modules = tuple(module for member in members for module in member.modules)
                    step = journal.attributed(modules, self.note)(step)
                steps.append((self.turns[anchor], node, step))
        steps.sort(key=_TURN, reverse=True)
        return steps

    def take(self, node: Node, *kinds: Kind) -> bool:
        if node.kind in kinds and node.is_private():
            self.members.append(node)
            return True
        return False

    def match(self, node: Node) -> tuple[Node, Step]:
        """The step that gives the node's value, and the node in whose turn it runs."""
        end, relu = node, False
        if node.kind is Kind.RELU and self.take(node.inputs[0], Kind.ADD, Kind.NORM, Kind.CONV):
            end, relu = node.inputs[0], True
        main, residual = end, None
        if end.kind is Kind.ADD:
            main, residual = sorted(end.inputs, key=self.rank_as_main)
            if main.keeps_its_turn or not self.take(main, Kind.NORM, Kind.CONV):
                return end, functools.partial(_add, main, residual, relu)
        if main.kind is Kind.CONV:
            return end, self.conv(main, None, relu, residual, node)
        if main.kind is Kind.NORM:
            return end, self.norm(main, relu, residual, node)
        if node.kind is Kind.CAT and (block := self.dense_block(node, None)):
            return node, block
        if node.kind is Kind.POOL:
            return node, self.pool(node)
        return node, _alone(node)

    def rank_as_main(self, node: Node) -> tuple[bool, bool]:
        """Of a sum's two terms, the better one to end in the sum comes first."""
        source = node.inputs[0] if node.kind is Kind.NORM else node
        can_end = node.kind in (Kind.NORM, Kind.CONV) and node.is_private()
        # A projection reads the block's input, which has other readers.
        return not can_end, not (source.kind is Kind.CONV and source.inputs[0].is_private())

    def conv(
        self, conv: Node, norm: Node | None, relu: bool, residual: Node | None, result: Node
    ) -> Step:
        (source,) = conv.inputs
        is_alone = norm is None and residual is None and source.kind is Kind.INPUT
        if is_alone and not result.users and not _gains_by_itself(conv.spec):
            self.note = "there is nothing to fuse it with"
            return functools.partial(_stock_conv, source, conv.spec, relu)
        if residual is not None and conv.spec.window.kernel == (1, 1):
            self.projections.add(residual)
        may_widen = residual is not None or (result in self.projections and not relu)
        layers, shape, is_fork = self.layers(conv, norm), conv.shape, source in self.forks
        is_first_reader = len(source.users) > 1 and source.users[-1] is conv

        def step() -> Deferred:
            x, shortcut = source.deferred(), None if residual is None else residual.deferred()
            if is_fork and (x.stored or x.residual is not None):
                x.compute()  # or the other readers' gradients would pass through this convolution
            elif is_first_reader and not is_fork:
                x.share()
            return deferred.conv_bn(x, *layers, relu, shortcut, may_widen, shape)

        return step

    def layers(self, conv: Node, norm: Node | None) -> tuple[Conv, Norm | None]:
        specs = conv.spec, None if norm is None else norm.spec
        if self.snapshot is not None and not (norm or conv).requires_grad:
            specs = self.snapshot.folded(*specs)
        if specs[1] is None and specs[0].bias is not None:  # only a batch norm's table adds it
            return specs[0]._replace(bias=None), Norm.fixed(None, specs[0].bias)
        return specs

    def norm(self, norm: Node, relu: bool, residual: Node | None, result: Node) -> Step:
        (source,) = norm.inputs
        is_hidden = bool(result.users) and result.holder() is None
        # Under autocast a frozen norm gives fp32, which only the next convolution rounds.
        if norm.dtype != source.dtype and not (
            is_hidden and all(user.kind in _ROUND_LATER for user in result.users)
        ):
            self.note = "its result is wider than its input"
            return functools.partial(_batch_norm, source, norm, relu, residual)
        if self.take(source, Kind.CONV):
            return self.conv(source, norm, relu, residual, result)
        # A frozen linear layer does not save its input, which the model may then overwrite.
        if (
            source.kind is Kind.LINEAR
            and (source.spec[0].requires_grad or not norm.requires_grad)
            and self.take(source, Kind.LINEAR)
        ):
            spec = (source.spec[0], source.spec[1], norm.spec, relu)
            return functools.partial(_linear_bn, source.inputs[0], spec, residual)
        if residual is None and source.is_private() and (block := self.dense_block(source, norm)):
            return (lambda: deferred.relu(block())) if relu else block
        self.note = _why_alone(source)
        if residual is None and is_hidden and all(user.kind in _LOADERS for user in result.users):
            return functools.partial(_normalize, source, norm.spec, relu)
        return functools.partial(_batch_norm, source, norm, relu, residual)

    def dense_block(self, cat: Node, last: Node | None) -> Callable[[], Deferred] | None:
        block = dense.match(cat, last, self.nodes, self.turns)
        if block is None:
            return None
        self.members += block.members
        layers = [
            dense_block.Layer(norm1.spec, conv1.spec, norm2.spec, conv2.spec, mask)
            for norm1, conv1, norm2, conv2, mask in block.layers
        ]
        source, norm = block.source, None if last is None else last.spec
        # The block's inference path is the only one for folded layers.
        may_fold = self.snapshot is not None and not (last or cat).requires_grad
        if may_fold and deferred_dense.is_in_eval(layers, norm):
            layers = [
                dense_block.Layer(
                    norm1.spec, *self.layers(conv1, norm2), self.layers(conv2, None)[0], None
                )
                for norm1, conv1, norm2, conv2, _ in block.layers
            ]
        return lambda: deferred_dense.run(source.deferred(), layers, norm)

    def pool(self, pool: Node) -> Step:
        (source,), (window, average) = pool.inputs, pool.spec
        if (
            average
            and source.kind is Kind.CONV
            and deferred.commutes_with_average_pool(source.spec)
            and self.take(source, Kind.CONV)
        ):
            (x,), layers = source.inputs, self.layers(source, None)
            return lambda: deferred.conv_bn(
                deferred.pool(x.deferred(), window, True), *layers, False
            )
        return lambda: deferred.pool(source.deferred(), window, average)


_LOADERS = (Kind.CONV, Kind.POOL, Kind.NONLINEAR)
_ROUND_LATER = (Kind.CONV, Kind.POOL, Kind.ADD)


def _why_alone(source: Node) -> str:
    if source.kind not in (Kind.CONV, Kind.LINEAR):
        return "its input is not straight from a 2-D convolution, or a hook has read it"
    return "the raw output of the layer before it is used elsewhere too"


def _gains_by_itself(conv: Conv) -> bool:
    """Winograd saves more than two transpositions and a pass for the bias cost."""
    kernel, stride, _, dilation, _ = conv.window
    is_wide = min(conv.weight.shape[:2]) >= 64
    return conv.weight.is_cpu and is_wide and (kernel, stride, dilation) == ((3, 3), (1, 1), (1, 1))


def _stock_conv(source: Node, conv: Conv, relu: bool) -> Tensor:
    z = F.conv2d(source.deferred().tensor(), conv.weight, conv.bias, *conv.window[1:])
    return z.relu_() if relu else z


def _linear_bn(
    source: Node, spec: tuple[Tensor, Tensor | None, Norm, bool], residual: Node | None
) -> Tensor:
    return deferred.linear_bn(
        source.tensor(), *spec, None if residual is None else residual.tensor()
    )


def _normalize(source: Node, norm: Norm, relu: bool) -> Deferred:
    y = deferred.normalize(source.deferred(), norm)
    return deferred.relu(y) if relu else y


def _batch_norm(source: Node, norm: Node, relu: bool, residual: Node | None) -> Tensor:
    added = None if residual is None else residual.tensor()
    return deferred.batch_norm(source.tensor().to(norm.dtype), norm.spec, relu, added)


def _add(first: Node, second: Node, relu: bool) -> Deferred:
    if deferred.can_add(first.deferred(), second.deferred()):
        total = deferred.add(first.deferred(), second.deferred())
    else:
        total = Deferred(first.tensor() + second.tensor())
    return deferred.relu(total) if relu else total


def _alone(node: Node) -> Step:
    """A node in no longer pattern. PyTorch runs most, on tensors that stay channels-last."""
    inputs, spec = node.inputs, node.spec
    function: Callable[..., Tensor]
    match node.kind:
        case Kind.RELU:
            return lambda: deferred.relu(inputs[0].deferred())
        case Kind.NONLINEAR:
            return lambda: deferred.nonlinear(inputs[0].deferred(), spec)
        case Kind.LINEAR:
            function = functools.partial(deferred.linear, weight=spec[0], bias=spec[1])
        case Kind.DROPOUT | Kind.SCALE:
            function = functools.partial(torch.mul, other=spec)
        case Kind.SHIFT:
            function = functools.partial(torch.add, other=spec)
        case Kind.CAT:
            function = lambda *parts: torch.cat(parts, 1)  # noqa: E731
        case _:
            function = spec

    def step() -> Tensor:
        if len(inputs) > 1:  # PyTorch is slow on operands of mixed layouts
            for source in inputs:
                source.deferred().enter()
        return function(*[source.tensor() for source in inputs])

    return step
