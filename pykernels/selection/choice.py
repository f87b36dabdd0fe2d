"""Which plan a call gets, and the record of the trials so far.

A trial serves all the calls of one kind whose numbers of pixels have the same highest bit, so that
images of ever new sizes soon stop causing any.
"""

import os
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ..calls import LIBRARY, LIBRARY_NAME, Call, Forward
from ..specs import Window
from .timing import gpu_seconds
from .trial import Trial, with_scratch_outputs

POLICIES = ("fastest", "ours", "first")
TIMERS: dict[str, Callable[[Call, int], float]] = {"cuda": gpu_seconds}  # by type of device
_MOST_SHAPES = 1 << 14

Key = tuple[Any, ...]
Plans = dict[str, int]  # by name, in order of preference

_lock = threading.RLock()  # for all that follows, except to look up a shape
_by_shape: OrderedDict[Key, tuple[str, int]] = OrderedDict()  # the latest to be used comes last
_winners: dict[Key, str] = {}
_wrong: set[Key] = set()


def _known(name: str) -> str:
    if name not in POLICIES:
        raise ValueError(f"the policy for plans is one of {', '.join(POLICIES)}, not {name!r}")
    return name


_policy = _known(os.environ.get("PYKERNELS_PLANS") or POLICIES[0])


@contextmanager
def policy(name: str) -> Iterator[None]:
    """How plans are chosen meanwhile, in every thread, since autograd has threads of its own.

    "fastest" tries all, "ours" leaves out the library plan, and "first" tries none.
    """
    global _policy
    before, _policy = _policy, _known(name)
    try:
        yield
    finally:
        _policy = before


def forget() -> None:
    """All trials so far."""
    with _lock:
        for record in (_by_shape, _winners, _wrong):
            record.clear()


def applies(x: Tensor) -> bool:
    return ("cuda" if x.is_cuda else "cpu") in TIMERS


def plan_for(call: Call, unrounded: bool) -> int:
    x, weight = call.operand.x, call.weight
    repeatable = torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic
    ours = unrounded or _policy == "ours"
    layer = (type(call), x.device, x.dtype, weight.shape, call.window)
    kind = (layer, weight.dtype, call.form(), _policy == "first", ours, repeatable)
    key = (kind, x.shape)
    try:
        _by_shape.move_to_end(key)
        return _by_shape[key][1]
    except KeyError:
        pass
    with _lock, torch.cuda.device(x.device) if x.is_cuda else nullcontext():
        plans = _usable(call)
        group = (kind, (x.numel() // x.shape[1]).bit_length(), frozenset(call.candidates()))
        if _winners.get(group) not in plans:
            if _is_capturing(x):
                return next(iter(plans.values()))  # and a later call may still hold the trial
            first = next(iter(plans))
            _winners[group] = first if _policy == "first" else _winner(call, ours, repeatable)
        name = _winners[group]
        _by_shape[key] = (name, plans[name])
        if len(_by_shape) > _MOST_SHAPES:
            _by_shape.popitem(last=False)
        return plans[name]


def latest(x: Tensor, weight: Tensor, window: Window) -> str | None:
    """The name of the plan that last ran a forward convolution of these shapes."""
    layer = (Forward, x.device, x.dtype, weight.shape, window)
    with _lock:
        chosen = list(_by_shape.items())
    names = [name for (kind, shape), (name, _) in chosen if (kind[0], shape) == (layer, x.shape)]
    return names[-1] if names else None


def _is_capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _culprit(call: Call, name: str) -> Key:
    return type(call), call.operand.x.device, call.operand.x.dtype, name


def _usable(call: Call) -> Plans:
    plans = {name: plan for plan, name in enumerate(call.candidates())} | {LIBRARY_NAME: LIBRARY}
    usable = {name: plan for name, plan in plans.items() if _culprit(call, name) not in _wrong}
    if not usable:
        raise RuntimeError(f"pykernels has no plan that agrees with PyTorch for {_describe(call)}")
    return usable


def _describe(call: Call) -> str:
    x, (_, stride, padding, _, _) = call.operand.x, call.window
    return (
        f"the {type(call).__name__.lower()} pass of a {x.dtype} convolution on {x.device} (input "
        f"{tuple(x.shape)}, weight {tuple(call.weight.shape)}, stride {stride}, padding {padding})"
    )


def _winner(call: Call, ours: bool, repeatable: bool) -> str:
    """Without the memory for a trial, it is the first plan that is not known to be wrong."""
    right: Plans = {}
    seconds: dict[str, float] = {}
    with (
        suppress(torch.OutOfMemoryError),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.autocast(call.operand.x.device.type, enabled=False),
        torch.no_grad(),
    ):
        right = _right_plans(call, ours, repeatable)
        if len(right) > 1:
            scratch, timer = with_scratch_outputs(call), TIMERS[call.operand.x.device.type]
            for name, plan in right.items():
                with suppress(torch.OutOfMemoryError):
                    seconds[name] = timer(scratch, plan)
    return min(seconds, key=seconds.__getitem__, default=next(iter(right or _usable(call))))


def _right_plans(call: Call, ours: bool, repeatable: bool) -> Plans:
    trial = Trial(call)
    right: Plans = {}
    for name, plan in _usable(call).items():
        if right and (repeatable or (ours and plan == LIBRARY)):
            break
        try:
            fault = trial.fault(plan)
        except torch.OutOfMemoryError:
            continue
        except torch.AcceleratorError as error:  # it lasts, so every later plan would fail too
            error.add_note(f"pykernels was trying the plan '{name}' in {_describe(call)}")
            raise
        except RuntimeError as error:
            fault = f"it failed: {error}"
        if fault is None:
            right[name] = plan
            continue
        _wrong.add(_culprit(call, name))
        _by_shape.clear()
        warnings.warn(
            f"pykernels will not use the plan '{name}': in {_describe(call)}, {fault}", stacklevel=1
        )
    return right
