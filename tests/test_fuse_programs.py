"""Random programs, fused and stock: whatever `forward` does between layers, nothing changes."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.ops import FrozenBatchNorm2d

import pykernels
from tests.fused import check, fused_net, images, stages
from tests.stock import Trio, arranged, trained, twin, without_grad

CHANNELS = 8
SEEDS = range(int(os.environ.get("PYKERNELS_PROGRAMS", 60)))


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def conv(rng, channels=CHANNELS):
    kernel, dilation = rng.choice([(1, 1), (1, 1), (3, 1), (3, 1), (3, 2)])
    options = {"groups": rng.choice([1, 1, 1, 2, CHANNELS]), "bias": rng.random() < 0.2}
    return nn.Conv2d(channels, CHANNELS, kernel, 1, "same", dilation, **options)


def norm(rng, channels=CHANNELS):
    if rng.random() < 0.15:
        frozen = FrozenBatchNorm2d(channels)
        frozen.weight.uniform_(-1.5, 1.5)
        frozen.bias.normal_()
        return frozen
    kind = rng.choice([nn.BatchNorm2d, nn.BatchNorm2d, pykernels.nn.BatchNorm2d])
    return kind(channels, affine=rng.random() < 0.9, momentum=rng.choice([0.1, None]))


def dense_layer(rng, channels):
    parts = [norm(rng, channels), nn.ReLU(), conv(rng, channels), norm(rng), nn.ReLU(), conv(rng)]
    return nn.Sequential(*parts, nn.Dropout(rng.choice([0, 0, 0.2])))


def under_no_grad(layer, x):
    with torch.no_grad():
        return layer(x)


def written_through_a_view(x):
    x[:, 1].mul_(0.5)
    return x


def dense_block(layers, x):
    features = [x]
    for layer in layers[:-1]:
        features.append(layer(torch.cat(features, 1)))
    return layers[-1](torch.cat(features, 1))


def growing_block(layers, x):
    for layer in layers[:-1]:
        x = torch.cat([x, layer(x)], 1)
    return layers[-1](x)


def dense_layers(rng):
    count = rng.randint(1, 3)
    layers = [dense_layer(rng, CHANNELS * (1 + index)) for index in range(count)]
    total = CHANNELS * (1 + count)
    end = [norm(rng, total), nn.ReLU(), conv(rng, total)][rng.choice([0, 0, 2]) :]
    return nn.ModuleList([*layers, nn.Sequential(*end)])


def unit(rng):
    return nn.Sequential(*[conv(rng), norm(rng), nn.ReLU(inplace=True)][: rng.randint(2, 3)])


# How often, the layer if there is one, and the call, given that layer and two values.
STEPS = [
    (6, conv, lambda layer, x, _: layer(x)),
    (6, norm, lambda layer, x, _: layer(x)),
    (8, unit, lambda layer, x, _: layer(x)),
    (1, lambda _: pykernels.nn.ConvBNReLU2d(CHANNELS, CHANNELS, 1), lambda m, x, y: m(x, y)),
    (1, dense_layers, lambda layers, x, _: dense_block(layers, x)),
    (1, dense_layers, lambda layers, x, _: growing_block(layers, x)),
    (1, unit, lambda layer, x, _: under_no_grad(layer, x)),
    (1, unit, lambda layer, x, _: checkpoint(layer, x, use_reentrant=False)),
    (1, lambda rng: conv(rng, 2 * CHANNELS), lambda layer, x, y: layer(torch.cat((x, y), dim=1))),
    (4, None, lambda _, x, y: x.relu()),
    (3, None, lambda _, x, y: F.relu(x, inplace=True)),
    (5, None, lambda _, x, y: x + y),
    (3, None, lambda _, x, y: x.add_(y)),
    (1, None, lambda _, x, y: torch.add(x, y, alpha=0.5)),
    (1, None, lambda _, x, y: x * y.mean((2, 3), keepdim=True).sigmoid()),
    (1, None, lambda _, x, y: x.mul_(0.5)),
    (1, None, lambda _, x, y: 1 + x),
    (1, None, lambda _, x, y: y[:1].contiguous() + x),
    (1, conv, lambda layer, x, y: F.interpolate(layer(F.adaptive_avg_pool2d(x, 1)), 6)),
    (1, None, lambda _, x, y: F.silu(x, inplace=True)),
    (1, None, lambda _, x, y: F.relu6(x)),
    (1, None, lambda _, x, y: F.hardswish(x)),
    (1, None, lambda _, x, y: F.leaky_relu(x, 0.1, inplace=True)),
    (1, None, lambda _, x, y: F.gelu(x)),
    (1, None, lambda _, x, y: F.max_pool2d(x, 3, 1, 1)),
    (1, None, lambda _, x, y: F.interpolate(F.avg_pool2d(x, 2), scale_factor=2)),
    (1, None, lambda _, x, y: F.dropout(x, 0.2)),
    (1, None, lambda _, x, y: x.contiguous()),
    (1, None, lambda _, x, y: x.detach()),
    (1, None, lambda _, x, y: x[:]),
    (1, None, lambda _, x, y: x.mT),
    (1, None, lambda _, x, y: Doubled.apply(x)),
    (1, None, lambda _, x, y: written_through_a_view(x)),
]


class Program(nn.Module):
    """Each step reads two of a few variables and assigns to one. Some layers run twice."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        self.layers, self.steps, target = nn.ModuleDict(), [], 0
        for index in range(rng.randint(3, 12)):
            if self.steps and rng.random() < 0.1:
                name, call = rng.choice(self.steps)[:2]
            else:
                ((_, make, call),) = rng.choices(STEPS, [step[0] for step in STEPS])
                name = str(index)
                self.layers[name] = make and make(rng)
            source = target if rng.random() < 0.7 else rng.randrange(3)
            target = source if rng.random() < 0.7 else rng.randrange(3)
            self.steps.append((name, call, source, rng.randrange(3), target))
        self.outputs = [target, *rng.sample(range(3), rng.randint(0, 2))]
        for module in self.modules():
            module.training = rng.random() < 0.85
        for parameter in self.parameters():
            parameter.requires_grad = rng.random() < 0.85

    def forward(self, x):
        variables = [x * 1, x.flip(0), x.flip(1)]
        for name, call, first, second, target in self.steps:
            variables[target] = call(self.layers[name], variables[first], variables[second])
        return [variables[index] for index in self.outputs]


def joined(model, x):
    with torch.random.fork_rng():
        return torch.cat(model(x))


def batches(seed):
    layout = ["contiguous", "channels-last"][seed % 2]
    return [arranged(torch.randn(3, CHANNELS, 6, 6), layout) for _ in range(3)]


def stock_can_train(model, x):
    """Many programs overwrite what backward needs."""
    try:
        joined(twin(model), x.clone().requires_grad_()).sum().backward()
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program_is_unchanged(hardware, seed):
    model, inputs = pykernels.fuse(trained(Program(seed))), batches(seed)
    if stock_can_train(model, inputs[0]):
        Trio(hardware, model).check_deep(*inputs, run=joined)
    trio = Trio(hardware, model)
    trio.check_deep(*inputs, run=lambda *arguments: without_grad(joined, *arguments))
    ours, stock = (without_grad(m, inputs[0].to(hardware.device)) for m in (trio.ours, trio.stock))
    assert [(type(y), y.stride()) for y in ours] == [(type(y), y.stride()) for y in stock]


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_random_program_folds(seed):
    model, x = trained(Program(seed)).eval(), batches(seed // 2)[0]
    expected = without_grad(joined, twin(model), x)
    folded = pykernels.fold(model)
    first, *later = [joined(folded, x) for _ in range(4)]  # the last is replayed
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)
    assert all(torch.equal(y, first) for y in later)


def test_standardised_weights_end_no_pattern(hardware):
    def forward(self, x):
        y, conv = self.relu(self.norm(self.conv(x))), self.tail[0]
        weight = F.batch_norm(conv.weight.reshape(1, 4, -1), None, None, training=True)
        return self.tail[1](F.conv2d(y, weight.reshape_as(conv.weight), padding=1))

    check(hardware, fused_net(forward))
    assert "(BN + ReLU on load) + conv + BN" in stages(fused_net(forward), images()[0])


def test_a_returned_tensor_keeps_its_identity_and_attributes():
    def forward(self, x):
        self.kept = self.tail(x)
        y = self.norm(self.conv(x))
        y.tag = "tagged"
        return self.kept if self.training else y

    model, x = fused_net(forward), images()[0]
    assert model(x) is model.kept
    assert model.eval()(x).tag == "tagged"
