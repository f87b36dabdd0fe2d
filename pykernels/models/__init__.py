"""Networks with torchvision's module names and state_dict keys."""

from collections.abc import Callable

from torch.nn import Module

from .cifar import cifar_resnet
from .densenet import DenseNet, densenet121, densenet161, densenet169, densenet201
from .preprocessing import Preprocessing
from .resnet import (
    BasicBlock,
    Bottleneck,
    ResNet,
    resnet18,
    resnet34,
    resnet50,
    resnet101,
    resnet152,
)

_RESNETS = (resnet18, resnet34, resnet50, resnet101, resnet152)
_DENSENETS = (densenet121, densenet161, densenet169, densenet201)
# Those that the commands take by name.
MODELS: dict[str, Callable[..., Module]] = {
    make.__name__: make for make in (*_RESNETS, *_DENSENETS)
}

__all__ = [
    "MODELS",
    "BasicBlock",
    "Bottleneck",
    "DenseNet",
    "Preprocessing",
    "ResNet",
    "cifar_resnet",
    "densenet121",
    "densenet161",
    "densenet169",
    "densenet201",
    "resnet18",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
]
