"""Puts each subject into a random setting, at a size that two cores can time in seconds."""

import copy
import functools
import random
from typing import NamedTuple

import torch
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.flop_counter import FlopCounterMode

import pykernels
from pykernels.bench import steps, twins
from pykernels.bench.figure import Figure
from pykernels.bench.race import TIME_UNIT, Race
from pykernels.bench.setting import Setting
from pykernels.ops import CHANNELS_LAST

from . import layers, networks
from .subject import Subject, between

MOST_BATCH = 256
LEAST_VALUES = 16  # for each channel's statistics, or rounding decides the results


class Part(NamedTuple):
    families: tuple
    count: int  # for each seed
    compiled: int  # of those, since compiling takes far longer than timing
    most_flops: float  # forward
    most_values: float  # through all batch norms
    steps: dict  # by mode


class FrozenLayer(steps.ForwardBackward):
    def set_up(self):
        steps.freeze_norms(self.module)
        super().set_up()


def _by_mode(training, frozen):
    return {"training": training, "frozen": frozen, "eval": steps.Inference}


PARTS = {
    "model": Part(networks.FAMILIES, 42, 1, 4e10, 6e7, _by_mode(steps.Training, steps.FineTuning)),
    "layer": Part(layers.FAMILIES, 100, 3, 8e9, 2e7, _by_mode(steps.ForwardBackward, FrozenLayer)),
}


class Draw(NamedTuple):
    part: str
    subject: Subject
    mode: str
    interface: str
    compiled: bool
    channels_last: bool
    precision: str
    batch: int

    def empty_figure(self, device):
        family, name, shape, *_ = self.subject
        words = [
            self.mode,
            self.interface + ", compiled" * self.compiled,
            self.precision,
            "channels-last" if self.channels_last else "NCHW",
            "x".join(map(str, (self.batch, *shape))),
        ]
        conditions = Setting(device, self.precision, self.batch).conditions()
        part = f"Random {self.part}s"
        return Figure(f"{family}: {name}", TIME_UNIT, {}, part, ", ".join(words), conditions)

    def race(self, device):
        subject, setting = self.subject, Setting(device, self.precision, self.batch)
        stock = subject.stock()
        make = {"nn": subject.own, "functional": subject.functional}.get(self.interface)
        pair = twins.paired(make() if make else copy.deepcopy(stock), stock)
        x = torch.randn(self.batch, *subject.shape, device=device)
        if self.mode != "training" and self.part == "model":
            twins.calibrate(pair, torch.randn(2, *[min(side, 96) for side in subject.shape]))

        def prepare(module):
            if self.interface in ("fuse", "fold"):
                module = getattr(pykernels, self.interface)(module)
            torch.compiler.reset()
            return torch.compile(module, dynamic=False) if self.compiled else module

        layout = CHANNELS_LAST[x.dim()] if self.channels_last else torch.contiguous_format
        return Race(PARTS[self.part].steps[self.mode], pair, x, setting, layout, (prepare, None))


def _batches(subject, part):
    """The least and the most that suit it."""
    shapes, counter = [], FlopCounterMode(display=False)
    model = subject.stock().eval().to("meta")
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.register_forward_pre_hook(lambda _, x: shapes.append(x[0].shape))
    with counter, torch.no_grad():
        model(x := torch.empty(1, *subject.shape, device="meta"))
    values = x.numel() + sum(shape.numel() for shape in shapes)
    most = min(part.most_flops // max(counter.get_total_flops(), 1), part.most_values // values)
    least = -(-LEAST_VALUES // min(shape[2:].numel() for shape in shapes))
    return least, min(int(most), MOST_BATCH)


@functools.cache
def draw(seed, part_name, index):
    rng, part = random.Random(f"{seed} {part_name} {index}"), PARTS[part_name]
    mode = rng.choice(["training", "training", "frozen", "eval", "eval"])
    while True:
        subject = part.families[index % len(part.families)](rng)
        least, most = _batches(subject, part)
        if (least := least if mode == "training" else 1) <= most:
            break
    interfaces = {
        "nn": subject.own,
        "functional": subject.functional,
        "fuse": True,
        "fold": mode == "eval",
    }
    compiled = random.Random(f"{seed} {part_name}").sample(range(part.count), part.compiled)
    return Draw(
        part_name,
        subject,
        mode,
        rng.choice([name for name, is_possible in interfaces.items() if is_possible]),
        index in compiled,
        len(subject.shape) + 1 in CHANNELS_LAST and rng.random() < 0.5,
        rng.choice(["fp32", "fp32", "bf16"]),
        between(rng, least, most),
    )
