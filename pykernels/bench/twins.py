"""Our modules and their stock twins, with equal weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .. import functional, models
from ..nn import ConvBNReLU2d
from .shapes import IMAGE_SIZE, ConvShape


class Twins(NamedTuple):
    ours: nn.Module
    stock: nn.Module


class FusedNormReLU(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        norm: Any = self[0]
        parameters = (norm.running_mean, norm.running_var, norm.weight, norm.bias)
        norm.num_batches_tracked += 1  # as the stock module does
        return functional.batch_norm(x, *parameters, training=True, relu=True)


@torch.no_grad()
def paired(ours: nn.Module, stock: nn.Module) -> Twins:
    """With half of its ReLUs closed, a deep untrained network amplifies rounding so much that its
    16-bit gradients cannot be checked. Positive biases and weak residual branches prevent that."""
    for name, module in stock.named_modules():
        if isinstance(module, _BatchNorm):
            module.weight.uniform_(0.5, 1.5).mul_(0.1 if name.endswith("bn3") else 1)
            module.bias.normal_(1, 0.1)
    ours.load_state_dict(stock.state_dict())
    return Twins(ours, stock)


def calibrate(pair: Twins, x: Tensor) -> None:
    """In eval mode, initial statistics would let the activations grow until fp16 overflows."""
    torch.optim.swa_utils.update_bn([x], pair.stock)
    pair.ours.load_state_dict(pair.stock.state_dict())


def model(name: str, **stock_options: Any) -> Twins:
    import torchvision  # optional, and single layers do without it

    pair = paired(getattr(models, name)(), getattr(torchvision.models, name)(**stock_options))
    calibrate(pair, torch.randn(2, 3, IMAGE_SIZE, IMAGE_SIZE))
    return pair


def conv_bn_relu(shape: ConvShape) -> Twins:
    conv = (shape.in_channels, shape.out_channels, shape.kernel, shape.stride, shape.kernel // 2)
    stock = nn.Sequential(
        nn.Conv2d(*conv, bias=False), nn.BatchNorm2d(shape.out_channels), nn.ReLU(inplace=True)
    )
    return paired(ConvBNReLU2d(*conv), stock)


def bn_relu(channels: int) -> Twins:
    stock = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(inplace=True))
    return paired(FusedNormReLU(nn.BatchNorm2d(channels)), stock)
