"""DenseNet-BC (Huang et al., 2016)."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import deferred
from ..deferred import Deferred
from ..nn import BatchNorm2d
from ..nn.dense import DenseBlock
from ..nn.patterns import Chain, classify, global_average, run
from .weights import Source, build


def _transition(in_channels: int, out_channels: int) -> nn.Module:
    return Chain(
        OrderedDict(
            norm=BatchNorm2d(in_channels),
            relu=nn.ReLU(inplace=True),
            conv=nn.Conv2d(in_channels, out_channels, 1, bias=False),
            pool=nn.AvgPool2d(kernel_size=2, stride=2),
        )
    )


class DenseNet(nn.Module):
    """torchvision's arguments. `memory_efficient` changes nothing: no features are ever copied."""

    def __init__(
        self,
        growth_rate: int = 32,
        block_config: Sequence[int] = (6, 12, 24, 16),
        num_init_features: int = 64,
        bn_size: int = 4,
        drop_rate: float = 0,
        num_classes: int = 1000,
        memory_efficient: bool = False,
        *,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        channels = num_init_features
        parts: OrderedDict[str, nn.Module] = OrderedDict(
            conv0=nn.Conv2d(in_channels, channels, 7, stride=2, padding=3, bias=False),
            norm0=BatchNorm2d(channels),
            relu0=nn.ReLU(inplace=True),
            pool0=nn.MaxPool2d(kernel_size=3, stride=2, padding=1),
        )
        for number, layers in enumerate(block_config, 1):
            parts[f"denseblock{number}"] = DenseBlock(
                layers, channels, bn_size, growth_rate, drop_rate
            )
            channels += layers * growth_rate
            if number < len(block_config):
                parts[f"transition{number}"] = _transition(channels, channels // 2)
                channels //= 2
        parts["norm5"] = BatchNorm2d(channels)
        self.features = Chain(parts)
        self.classifier = nn.Linear(channels, num_classes)

        nn.init.zeros_(self.classifier.bias)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight)

    def forward(self, x: Tensor) -> Tensor:
        features = deferred.relu(run([self.features], Deferred(x)))
        return classify(global_average(features), self.classifier)


def densenet121(*, weights: Source | None = None, **options: Any) -> DenseNet:
    return build("densenet121", partial(DenseNet, 32, (6, 12, 24, 16), 64), weights, options)


def densenet161(*, weights: Source | None = None, **options: Any) -> DenseNet:
    return build("densenet161", partial(DenseNet, 48, (6, 12, 36, 24), 96), weights, options)


def densenet169(*, weights: Source | None = None, **options: Any) -> DenseNet:
    return build("densenet169", partial(DenseNet, 32, (6, 12, 32, 32), 64), weights, options)


def densenet201(*, weights: Source | None = None, **options: Any) -> DenseNet:
    return build("densenet201", partial(DenseNet, 32, (6, 12, 48, 32), 64), weights, options)
