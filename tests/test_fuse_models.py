"""Other people's models, fused, against themselves."""

import copy
import gc
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch.utils._pytree import tree_leaves

import pykernels
from tests.accuracy import assert_as_accurate
from tests.fused import fused_densenet, fused_resnet
from tests.pretrained import SPREAD, photos
from tests.stock import Trio, twin, without_grad
from tests.zoo import ZOO, tamed

# A stage, and how many sites must have it.
PATTERNS = {
    "resnet50": {"conv + BN": 53, "add + ReLU": 16, "(BN + ReLU on load) + max pool": 1},
    "resnext50_32x4d": {"conv + BN": 53, "add + ReLU": 16},
    "densenet121": {"dense block": 4, "(BN + ReLU on load) + average pool": 3},
    "vgg16_bn": {"conv + BN + ReLU": 13, "(BN + ReLU on load) + max pool": 5},
    "mobilenet_v2": {"conv + BN": 52, "BN + add": 10, "(BN on load) + hardtanh": 35},
    "resnet50_fpn": {"conv + BN": 53, "add + ReLU": 16},
    "timm_resnet50d": {"conv + BN": 55, "add + ReLU": 16},
    "timm_resnetv2_50": {"(BN + ReLU on load) + conv": 52, "conv + add": 16},
    "timm_densenet121": {"dense block": 4},
    "transformers_resnet50": {"conv + BN": 53, "add + ReLU": 16},
    "unet": {"conv + BN + ReLU": 14},
}


def outputs(model, x):
    with torch.random.fork_rng():
        return torch.cat([y.flatten() for y in tree_leaves(model(x))])


@pytest.mark.parametrize("name", ZOO)
def test_model_agrees_with_stock(hardware, name):
    model, size = ZOO[name](), 64
    if name == "vgg16_bn":
        # Nothing fuses the classifier's 120 million weights. With every ReLU open, each batch norm
        # would cancel the beta before it, and leave no gradient to compare.
        model.classifier, size = torch.nn.Identity(), 32
    else:
        tamed(model)
    batches = [torch.randn(2, 3, size, size) for _ in range(4)]
    trio = Trio(hardware, pykernels.fuse(model))
    trio.check_deep(*batches, run=outputs, spread=SPREAD)

    x = batches[0].to(hardware.device)
    report = pykernels.explain(model, x)
    found = Counter(s for site in report.sites for s in PATTERNS[name] if s in site.stages)
    assert found == PATTERNS[name]
    assert not [site for site in report.stock if site.stages == "BN"]

    for module in trio:
        module.eval().load_state_dict(model.state_dict())
    stock, exact = without_grad(outputs, trio.stock, x), outputs(trio.exact, x.double())
    for variant in (model, pykernels.fold(model)):
        assert_as_accurate(without_grad(outputs, variant, x), stock, exact)


def test_pretrained_model_from_transformers(hardware):
    from transformers import AutoModelForImageClassification

    try:
        model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    except OSError as error:
        pytest.skip(f"needs microsoft/resnet-50 from the Hugging Face hub: {error}")
    trio, batches = Trio(hardware, pykernels.fuse(model)), photos(12, size=64).split(2)
    trio.check_deep(*batches, run=lambda model, x: model.train()(pixel_values=x).logits)
    trio.check_deep(*batches, run=lambda m, x: m.eval()(x, output_hidden_states=True)[1][2])


def tensors_alive():
    gc.collect()
    return sum(issubclass(type(value), torch.Tensor) for value in gc.get_objects())


@pytest.mark.parametrize("make", [fused_resnet, fused_densenet])
def test_200_steps_reach_stocks_accuracy_and_keep_nothing(hardware, make):
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    x = torch.tensor(digits.images, dtype=torch.float32)[order, None].expand(-1, 3, -1, -1) / 16
    x = F.interpolate(x, scale_factor=2).to(hardware.device)
    y = torch.tensor(digits.target)[order].to(hardware.device)
    fused, accuracies = make().to(hardware.device), []
    for model in (twin(fused), copy.deepcopy(fused)):
        torch.manual_seed(0)
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=200)
        for step in range(200):
            batch = torch.randint(1400, (32,))
            optimizer.zero_grad()
            F.cross_entropy(model(x[batch]), y[batch]).backward()
            optimizer.step()
            schedule.step()
            if step == 5:
                early = tensors_alive()
        assert tensors_alive() == early
        accuracies.append((model.eval()(x[1400:]).argmax(1) == y[1400:]).float().mean().item())
    assert min(accuracies) > 0.95
    assert accuracies[1] == pytest.approx(accuracies[0], abs=0.02)
