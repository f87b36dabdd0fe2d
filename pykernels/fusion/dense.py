"""Finds a dense block behind a concatenation, be it of a list or of a growing tensor."""

from typing import NamedTuple

from torch import Tensor

from .graph import Kind, Node

_STAGES = (Kind.CONV, Kind.RELU, Kind.NORM, Kind.CONV, Kind.RELU, Kind.NORM)  # last to first


class Layer(NamedTuple):
    norm1: Node
    conv1: Node
    norm2: Node
    conv2: Node
    dropout_mask: Tensor | None


class Block(NamedTuple):
    source: Node
    layers: list[Layer]
    members: set[Node]


def match(cat: Node, last: Node | None, nodes: list[Node], turns: dict[Node, int]) -> Block | None:
    """The longest block that ends in `cat`, which `last` then normalises."""
    layers: list[Layer] = []
    members, source = {cat}, cat
    while source.kind is Kind.CAT and (source is cat or _is_read_only_by(source, members)):
        *earlier, new = source.inputs
        if not earlier:  # a copy of the block's input
            members.add(source)
            source = new
            break
        found = _layer(new, members | {source}, cat)
        if found is None:
            break
        layer, stages = found
        (features,) = layer.norm1.inputs
        # A list's concatenation feeds one layer, and whoever keeps it expects that gradient alone.
        is_copy = features.kind is Kind.CAT and features.inputs == earlier and features.is_private()
        if not (is_copy or earlier == [features]):
            break
        members |= {source, *stages}
        layers.insert(0, layer)
        source = features

    if not layers or (last is not None and last.dtype != cat.dtype):
        return None
    # The block runs in the turn of its last node.
    between = nodes[turns[layers[0].norm1] : turns[last or cat]]
    if any(node.keeps_its_turn and node not in members for node in between):
        return None
    for member in members:
        for outside in member.inputs:
            if outside is not source and outside not in members and member in outside.users:
                outside.users.remove(member)  # the block reads these features through `source`
    return Block(source, layers, members)


def _is_read_only_by(node: Node, readers: set[Node]) -> bool:
    return node.holder() is None and readers.issuperset(node.users)


def _layer(new: Node, readers: set[Node], cat: Node) -> tuple[Layer, list[Node]] | None:
    """The layer that gives the features `new`, if only `readers` read them."""
    if new.kind is Kind.INPUT or not _is_read_only_by(new, readers):
        return None
    stages = [new]
    for kind in _STAGES[new.kind is Kind.CONV :]:
        node = stages[-1].inputs[0]
        if not (node.kind is kind and node.is_private()):
            return None
        stages.append(node)
    conv2, _, norm2, conv1, _, norm1 = stages[-len(_STAGES) :]
    if not (
        new.kind in (Kind.CONV, Kind.DROPOUT)
        and conv1.spec.bias is None
        and conv2.spec.bias is None
        and all(node.dtype == cat.dtype and node.shape[2:] == cat.shape[2:] for node in stages)
    ):
        return None
    return Layer(norm1, conv1, norm2, conv2, None if new is conv2 else new.spec), stages
