"""Pretrained models on real photos, against torchvision's with the same weights."""

import pytest
import torch
import torch.nn.functional as F

from pykernels import fold, ops
from tests.accuracy import FLOOR, assert_within, errors
from tests.pretrained import HUB, SPREAD, photos, pretrained
from tests.stock import STOCK_KERNELS, OpLog, Trio, check, modes, without_grad

IMAGENET_DAISY = 985
names = pytest.mark.parametrize("name", HUB)


def decisions_in(log):
    """The mask of each ReLU and the winning tap of each pool, from a forward pass of ours."""
    for op, values in log.calls:
        args = {
            argument.name: value
            for argument, value in zip(op._schema.arguments, values, strict=False)
        }
        name = op.name().removeprefix("pykernels::")
        if name in ("conv", "pool") and args["relu"]:
            yield ops.activate(args["x"], args["affine"]) > 0
        if (name in ("activate", "center") and args["relu"]) or (
            name == "conv" and args["out_relu"]
        ):
            yield args["out"] > 0
        if name == "pool" and args["winners"] is not None:
            yield args["winners"].movedim(-1, 1).long()


class Replay(torch.overrides.TorchFunctionMode):
    """Makes stock ReLUs and pools decide as ours did.

    Rounding flips a few of them in any precision, and each flip moves the gradients by up to 1e-2.
    With the same decisions everywhere only rounding is left, and the yardstick is far finer.
    """

    def __init__(self, decisions):
        super().__init__()
        self.decisions = iter(decisions)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (F.relu, F.max_pool2d):
            return func(*args, **(kwargs or {}))
        x, decision = args[0], next(self.decisions)
        if func is F.relu:
            return x * decision
        taps = F.unfold(x, 3, padding=1, stride=2).view(*x.shape[:2], 9, *decision.shape[2:])
        return taps.gather(2, decision.unsqueeze(2)).squeeze(2)


@names
@modes
def test_every_gradient_agrees_with_stock(hardware, name, training):
    trio, decisions = Trio(hardware, pretrained(name).train(training)), []

    def run(model, x):
        if model is trio.ours:
            with OpLog() as log:
                logits = model(x)
            decisions.extend(decisions_in(log))
            return logits
        with Replay(decisions):
            return model(x)

    ours, stock, exact = trio.step(photos(4), run=run)
    assert len([key for key in ours if "gradient" in key]) == 1 + len([*trio.ours.parameters()])
    for key, value in ours.items():
        bound = max(FLOOR, SPREAD * errors(stock[key], exact[key])[0])
        assert_within(value, exact[key], bound, key)


@names
@modes
def test_logits_and_statistics_agree_with_stock(hardware, name, training):
    check(hardware, pretrained(name).train(training), photos(4), run=without_grad)


@names
def test_daisies_are_recognised(hardware, name):
    model, x = pretrained(name).eval().to(hardware.device), photos(8, "**/daisy/*.jpg")
    for variant in (model, fold(model)):
        assert (without_grad(variant, x.to(hardware.device)).argmax(1) == IMAGENET_DAISY).sum() >= 5


@names
@modes
def test_profiler_shows_no_stock_convolution_or_batch_norm(name, training):
    model, x = pretrained(name).train(training), photos(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x).sum().backward()
        without_grad(model, x)
    events = {event.name for event in profile.events()}
    assert {"pykernels::conv", "pykernels::conv_grad"} <= events
    assert not [event for event in events if any(kernel in event for kernel in STOCK_KERNELS)]
