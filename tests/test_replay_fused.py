"""A fused model's inference is replayed too, but keeps nothing that is derived from its weights."""

import gc

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from pykernels import deferred, fuse
from pykernels.fusion import capture
from tests.fused import fused_densenet, fused_resnet
from tests.stock import trained
from tests.test_replay import PATCHES, Gated, first_call

CALLS = 5  # the last of which is replayed


def fused_gated():
    return fuse(trained(Gated()))


models = pytest.mark.parametrize("make", [fused_resnet, fused_densenet, fused_gated])


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def x():
    return torch.randn(2, 3, 32, 32)


def warmed_up(make, x):
    model = make().eval()
    for _ in range(CALLS):
        model(x)
    return model


@models
@pytest.mark.parametrize("autocast", [False, True])
def test_program_reads_weights_and_statistics_anew(make, autocast, x, monkeypatch):
    def call(model):
        with torch.autocast("cpu", enabled=autocast):
            return model(x)

    model = make().eval()
    before = [call(model) for _ in range(CALLS)]
    for value in model.state_dict().values():
        value.data.copy_(1.1 * value)
    expected = call(lambda x: first_call(model, x))
    monkeypatch.delattr(deferred, "conv_bn")
    assert torch.equal(call(model), expected)
    assert torch.equal(before[0], before[-1]) and not torch.equal(before[0], expected)


def test_a_weight_from_autocasts_cache_is_not_kept(x):
    with torch.autocast("cpu"):
        model = warmed_up(fused_resnet, x)
    model.fc.weight.data.mul_(2)
    with torch.autocast("cpu"):
        assert torch.equal(model(x), first_call(model, x))


def transpose_in_place(model, _):
    model.depthwise.weight.data = model.depthwise.weight.data.mT


@pytest.mark.parametrize("change", [*PATCHES.values(), transpose_in_place])
def test_changes_take_effect(change, x, monkeypatch):
    model = warmed_up(fused_gated, x)
    before = model(x)
    change(model, monkeypatch)
    for _ in range(CALLS):
        expected = first_call(model, x)
        assert torch.equal(model(x), expected)
        assert not torch.equal(before, expected)


@models
def test_gradients_and_training_go_on_afterwards(make, x):
    model = warmed_up(make, x)
    with torch.enable_grad():
        model(x).sum().backward()
    assert next(model.parameters()).grad.any()
    assert torch.equal(first_call(model.train(), x), model(x))


def test_short_evaluations_between_training_steps_are_seldom_captured(x, monkeypatch):
    captures, program = [], capture.Program
    monkeypatch.setattr(capture, "Program", lambda *parts: captures.append(1) or program(*parts))
    model = fused_gated()
    for _ in range(20):
        model.train()(x)
        for _ in range(CALLS):
            model.eval()(x)
    assert 1 <= len(captures) <= 2


def test_weights_that_were_replaced_are_let_go(x):
    model = warmed_up(fused_resnet, x)
    memory = StorageWeakRef(model.conv1.weight.untyped_storage())
    model.to("meta")(x.to("meta"))
    gc.collect()
    assert memory.expired()
