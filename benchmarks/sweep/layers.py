"""Families of single layers. Each function draws one member, and gives it as a Subject."""

import functools

from torch import nn

import pykernels
from pykernels import functional

from .subject import Subject, between


def _channels(rng, most):
    """Half are multiples of 8, as most in real models are."""
    return between(rng, 3, most) if rng.random() < 0.5 else 8 * between(rng, 1, most // 8)


def _arguments(norm):
    if norm.training:
        norm.num_batches_tracked += 1  # as the stock module does
    return norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.training


class FunctionalNorm(nn.Sequential):
    def forward(self, x):
        return functional.batch_norm(x, *_arguments(self[0]), relu=len(self) > 1)


class FunctionalUnit(nn.Sequential):
    def forward(self, x):
        conv, norm, _ = self
        window = {name: getattr(conv, name) for name in ("stride", "padding", "dilation", "groups")}
        return functional.conv_bn_relu(x, conv.weight, *_arguments(norm), **window)


def _unit(rng, family, inputs, outputs, kernel, groups=1, dilation=1):
    # Stock PyTorch can corrupt the heap in a strided 1x1 convolution of few channels.
    stride = 1 if kernel == 1 and inputs < 32 else rng.choice([1, 1, 2])
    conv = (inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups)

    def stock():
        parts = nn.Conv2d(*conv, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
        return nn.Sequential(*parts)

    height = between(rng, 4, 512)
    width = height if rng.random() < 0.7 else between(rng, 4, 512)
    extras = f", {groups} groups" * (groups > 1) + f", dilation {dilation}" * (dilation > 1)
    return Subject(
        family,
        f"{kernel}x{kernel}s{stride} to {outputs}{extras}",
        (inputs, height, width),
        stock,
        lambda: pykernels.nn.ConvBNReLU2d(*conv),
        lambda: FunctionalUnit(*stock()),
    )


def dense(rng):
    kernel = rng.choice([1, 1, 1, 3, 3, 3, 3, 5, 7])
    return _unit(rng, "conv", _channels(rng, 1024), _channels(rng, 1024), kernel)


def depthwise(rng):
    channels = _channels(rng, 1024)
    return _unit(rng, "depthwise conv", channels, channels, rng.choice([3, 3, 5, 7]), channels)


def grouped_or_dilated(rng):
    groups, dilation = rng.choice([(between(rng, 2, 32), 1), (1, rng.randint(2, 4))])
    channels = groups * between(rng, 4, 512 // groups)
    return _unit(rng, "grouped or dilated conv", channels, channels, 3, groups, dilation)


def norm(rng):
    channels, sides = _channels(rng, 2048), rng.choice([0, 1, 2, 2, 2, 3])
    shape = (channels, *[between(rng, 2, (4096, 512, 64)[sides - 1])] * sides)
    name, relu = f"BatchNorm{max(sides, 1)}d", rng.random() < 0.5

    def make(package, row=nn.Sequential):
        return row(getattr(package, name)(channels), *[nn.ReLU(inplace=True)] * relu)

    makers = [(nn,), (pykernels.nn,), (nn, FunctionalNorm)]
    twins = [functools.partial(make, *arguments) for arguments in makers]
    return Subject("batch norm", name + " + ReLU" * relu, shape, *twins)


def linear(rng):
    inputs, outputs = _channels(rng, 4096), _channels(rng, 4096)

    def stock():
        parts = nn.Linear(inputs, outputs, False), nn.BatchNorm1d(outputs), nn.ReLU(inplace=True)
        return nn.Sequential(*parts)

    own = functools.partial(pykernels.nn.LinearBNReLU, inputs, outputs)
    return Subject("linear", f"to {outputs}", (inputs,), stock, own)


FAMILIES = (dense, norm, dense, depthwise, dense, norm, dense, grouped_or_dilated, dense, linear)
