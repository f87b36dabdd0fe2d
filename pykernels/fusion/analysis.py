"""What the matcher must know of recorded nodes: which are needed, and who reads each."""

from ..specs import Norm
from .graph import Kind, Node


def live(nodes: list[Node]) -> list[Node]:
    """Those whose result or running statistics anyone can see, with their `users` filled in."""
    needed, scales = [], []
    for node in reversed(nodes):
        if node.users or node.kind is Kind.NORM or node.holder() is not None:
            needed.append(node)
            for source in node.inputs:
                if source.kind is not Kind.INPUT:
                    source.users.append(node)
            if node.kind is Kind.SCALE:
                scales.append(node)
    needed.reverse()
    if merged := set(filter(_merge, reversed(scales))):
        return [node for node in needed if node not in merged]
    return needed


def _merge(scale: Node) -> bool:
    """x * scale + shift is how frozen batch norms are written. Makes the sum such a norm."""
    (x,) = scale.inputs
    if not (scale.is_private() and scale.users[0].kind is Kind.SHIFT):
        return False
    if x.kind is Kind.INPUT or (scale.requires_grad and not x.is_private()):
        return False  # a norm saves x for backward, and the model may yet overwrite it
    (shift,) = scale.users
    shift.kind, shift.inputs, shift.modules = Kind.NORM, [x], scale.modules
    shift.spec = Norm.fixed(scale.spec.reshape(-1), shift.spec.reshape(-1))
    x.users[x.users.index(scale)] = shift
    return True


def forks(nodes: list[Node], turns: dict[Node, int]) -> set[Node]:
    """The nodes whose readers never all meet again, so that a loss may depend on only some."""
    meetings: dict[Node, Node | None] = {}  # the first node that every path from this one passes
    for node in reversed(nodes):
        meeting = node.users[0] if node.users and node.holder() is None else None
        for user in node.users[1:]:
            other: Node | None = user
            while meeting is not other:
                if meeting is None or other is None:
                    meeting = other = None
                elif turns[meeting] < turns[other]:
                    meeting = meetings[meeting]
                else:
                    other = meetings[other]
        meetings[node] = meeting
    return {node for node in nodes if meetings[node] is None and len(node.users) > 1}
