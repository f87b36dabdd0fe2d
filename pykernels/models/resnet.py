"""ResNet (He et al., 2015), with a bottleneck's stride on its 3x3 convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..deferred import Deferred
from ..nn import BatchNorm2d
from ..nn.patterns import Chain, Fusable, classify, conv_bn, residual_end, run
from .weights import Source, build


def _conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)


def _projection(in_channels: int, out_channels: int, stride: int) -> nn.Module | None:
    if stride == 1 and in_channels == out_channels:
        return None
    return nn.Sequential(_conv(in_channels, out_channels, 1, stride), BatchNorm2d(out_channels))


class BasicBlock(Fusable):
    expansion = 1

    def __init__(self, in_channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(in_channels, width, 3, stride), BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.conv2, self.bn2 = _conv(width, width, 3), BatchNorm2d(width)
        self.downsample = _projection(in_channels, width, stride)

    def forward_deferred(self, x: Deferred) -> Deferred:
        x.share()
        y = conv_bn(x, self.conv1, self.bn1, self.relu)
        return residual_end(y, self.conv2, self.bn2, self.relu, x, self.downsample)


class Bottleneck(Fusable):
    expansion = 4

    def __init__(self, in_channels: int, width: int, stride: int = 1) -> None:
        super().__init__()
        out_channels = width * self.expansion
        self.conv1, self.bn1 = _conv(in_channels, width, 1), BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, out_channels, 1), BatchNorm2d(out_channels)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = _projection(in_channels, out_channels, stride)

    def forward_deferred(self, x: Deferred) -> Deferred:
        x.share()
        y = conv_bn(x, self.conv1, self.bn1, self.relu)
        y = conv_bn(y, self.conv2, self.bn2, self.relu)
        return residual_end(y, self.conv3, self.bn3, self.relu, x, self.downsample)


class ResNet(nn.Module):
    """Four stages of `layers[i]` blocks. The first is `width` wide, and each later one doubles."""

    def __init__(
        self,
        block: type[BasicBlock] | type[Bottleneck],
        layers: Sequence[int],
        num_classes: int = 1000,
        zero_init_residual: bool = False,
        *,
        in_channels: int = 3,
        width: int = 64,
    ) -> None:
        super().__init__()
        if len(layers) != 4 or min(layers) < 1:
            raise ValueError(f"layers must be four positive block counts, but got {layers}")
        self.conv1, self.bn1 = _conv(in_channels, width, 7, stride=2), BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(kernel_size=3, stride=2, padding=1)
        stages, channels = [], width
        for stage, count in enumerate(layers):
            blocks = [block(channels, width << stage, stride=2 if stage else 1)]
            channels = (width << stage) * block.expansion
            blocks += [block(channels, width << stage) for _ in range(count - 1)]
            stages.append(Chain(*blocks))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.avgpool = nn.AdaptiveAvgPool2d((1, 1))
        self.fc = nn.Linear(channels, num_classes)

        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif zero_init_residual and isinstance(module, BasicBlock | Bottleneck):
                nn.init.zeros_(
                    (module.bn3 if isinstance(module, Bottleneck) else module.bn2).weight
                )

    def forward(self, x: Tensor) -> Tensor:
        stem = (self.conv1, self.bn1, self.relu, self.maxpool)
        stages = (self.layer1, self.layer2, self.layer3, self.layer4)
        features = run((*stem, *stages, self.avgpool), Deferred(x)).tensor()
        return classify(features, self.fc)


def resnet18(*, weights: Source | None = None, **options: Any) -> ResNet:
    return build("resnet18", partial(ResNet, BasicBlock, (2, 2, 2, 2)), weights, options)


def resnet34(*, weights: Source | None = None, **options: Any) -> ResNet:
    return build("resnet34", partial(ResNet, BasicBlock, (3, 4, 6, 3)), weights, options)


def resnet50(*, weights: Source | None = None, **options: Any) -> ResNet:
    return build("resnet50", partial(ResNet, Bottleneck, (3, 4, 6, 3)), weights, options)


def resnet101(*, weights: Source | None = None, **options: Any) -> ResNet:
    return build("resnet101", partial(ResNet, Bottleneck, (3, 4, 23, 3)), weights, options)


def resnet152(*, weights: Source | None = None, **options: Any) -> ResNet:
    return build("resnet152", partial(ResNet, Bottleneck, (3, 8, 36, 3)), weights, options)
