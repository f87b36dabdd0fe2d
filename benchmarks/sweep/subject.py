import math
from collections.abc import Callable
from typing import NamedTuple


class Subject(NamedTuple):
    """A stock module, and the ways to make ours with the same state_dict."""

    family: str
    name: str
    shape: tuple[int, ...]  # of one sample
    stock: Callable
    own: Callable | None = None  # from pykernels.nn or pykernels.models
    functional: Callable | None = None


def between(rng, low, high):
    """Each doubling is as likely as any other."""
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))
