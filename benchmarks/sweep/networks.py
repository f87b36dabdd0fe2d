"""Families of stock models. Each function draws one member, and gives it as a Subject."""

import functools
import itertools

from torch import nn
from torchvision import models
from torchvision.models import resnet as blocks

import pykernels

from .subject import Subject, between

CLASSES = 1000


def stock_resnet(block, counts, width, groups=1):
    """torchvision's, at any width."""
    model = models.ResNet(block, [1] * 4, groups=groups, width_per_group=64 // groups)
    model.conv1 = nn.Conv2d(3, width, 7, 2, 3, bias=False)
    model.bn1, model.inplanes = nn.BatchNorm2d(width), width
    for stage, count in enumerate(counts):
        layer = model._make_layer(block, width << stage, count, 2 if stage else 1)
        setattr(model, f"layer{stage + 1}", layer)
    model.fc = nn.Linear(model.inplanes, CLASSES)
    return model


def _image_model(rng, family, name, stock, own=None):
    return Subject(family, name, (3, *[between(rng, 32, 512)] * 2), stock, own)


def resnet(block, rng):
    counts, width = [rng.randint(1, 4) for _ in range(4)], 8 * between(rng, 2, 16)
    ours = getattr(pykernels.models, block.__name__)
    return _image_model(
        rng,
        "basic ResNet" if block is blocks.BasicBlock else "bottleneck ResNet",
        f"{counts} x {width}",
        lambda: stock_resnet(block, counts, width),
        lambda: pykernels.models.ResNet(ours, counts, width=width),
    )


def densenet(rng):
    growth, counts = 4 * between(rng, 3, 12), [rng.randint(2, 12) for _ in range(rng.randint(3, 4))]
    shape = (growth, tuple(counts), 2 * growth)
    twins = [functools.partial(package.DenseNet, *shape) for package in (models, pykernels.models)]
    return _image_model(rng, "DenseNet", f"{counts} x {growth}", *twins)


def _stack(unit, pool, average, counts, width):
    layers, channels = [], 3
    for stage, count in enumerate(counts):
        for wider in itertools.repeat(width << min(stage, 3), count):
            layers.append(unit(channels, wider))
            channels = wider
        layers.append(pool(2))
    return nn.Sequential(*layers, average(1), nn.Flatten(), nn.Linear(channels, CLASSES))


def _unit(conv, norm, channels, wider):
    return nn.Sequential(conv(channels, wider, 3, padding=1), norm(wider), nn.ReLU(inplace=True))


def vgg(rng):
    counts, width = [rng.randint(1, 3) for _ in range(rng.randint(3, 5))], 8 * between(rng, 2, 12)
    rest = (nn.MaxPool2d, nn.AdaptiveAvgPool2d, counts, width)
    stock = functools.partial(_unit, nn.Conv2d, nn.BatchNorm2d)
    own = functools.partial(pykernels.nn.ConvBNReLU2d, kernel_size=3, padding=1, bias=True)
    twins = [functools.partial(_stack, unit, *rest) for unit in (stock, own)]
    return _image_model(rng, "VGG", f"{counts} x {width}", *twins)


def volumetric(rng):
    counts, width = [rng.randint(1, 2) for _ in range(3)], 8 * between(rng, 1, 6)
    rest = (nn.MaxPool3d, nn.AdaptiveAvgPool3d, counts, width)
    twins = [
        functools.partial(_stack, functools.partial(_unit, nn.Conv3d, package.BatchNorm3d), *rest)
        for package in (nn, pykernels.nn)
    ]
    shape = (3, between(rng, 8, 32), *[between(rng, 32, 96)] * 2)
    return Subject("3-D", f"{counts} x {width}", shape, *twins)


def grouped(rng):
    if rng.random() < 0.3:
        name = rng.choice(["regnet_x_400mf", "regnet_y_400mf", "regnet_y_800mf"])
        return _image_model(rng, "grouped", name, getattr(models, name))
    counts, groups = [rng.randint(1, 3) for _ in range(4)], rng.choice([2, 4, 8, 16])
    make = functools.partial(stock_resnet, blocks.Bottleneck, counts, 64, groups)
    return _image_model(rng, "grouped", f"ResNeXt {counts} in {groups} groups", make)


def depthwise(rng):
    width = rng.choice([0.5, 0.75, 1.4])
    # Without dropout, so that the results can be compared.
    makers = {
        f"mobilenet_v2 x {width}": lambda: models.mobilenet_v2(width_mult=width, dropout=0),
        "mobilenet_v3_small": lambda: models.mobilenet_v3_small(dropout=0),
        "mobilenet_v3_large": lambda: models.mobilenet_v3_large(dropout=0),
        f"mnasnet x {width}": lambda: models.MNASNet(width, dropout=0),
        "efficientnet_b0": lambda: models.efficientnet_b0(dropout=0, stochastic_depth_prob=0),
        "shufflenet_v2_x1_0": models.shufflenet_v2_x1_0,
    }
    name = rng.choice(list(makers))
    return _image_model(rng, "depthwise", name, makers[name])


FAMILIES = (
    functools.partial(resnet, blocks.BasicBlock),
    functools.partial(resnet, blocks.Bottleneck),
    densenet,
    vgg,
    grouped,
    depthwise,
    volumetric,
)
