"""A folded model that is called again and again runs as a program, and nobody can tell."""

import copy
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pykernels import deferred, fold, fuse
from pykernels.fusion.program import TorchStep
from pykernels.fusion.scope import Scope
from tests.stock import small_densenet, small_resnet

GAIN = 2.0


class Gated(nn.Module):
    """Other people's code: views, PyTorch's ops between ours, and several results."""

    offset = 1.0

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.SiLU())
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False)
        self.norm, self.gate = nn.BatchNorm2d(8), nn.Conv2d(8, 8, 1)
        self.order = [0, 1]
        self.register_buffer("shift", torch.randn(8, 1, 1))

    def forward(self, x):
        first, second = self.stem(x).chunk(2, 1)
        y = F.relu6(self.norm(self.depthwise(first)))
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid() + second
        parts = (y * GAIN + self.shift, first + self.offset)
        return torch.cat([parts[i] for i in self.order], 1).flatten(2).max(2)[0]


class Counted(Gated):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


models = pytest.mark.parametrize("make", [small_resnet, small_densenet, Gated, Counted])


def warmed_up(make, x):
    folded = fold(make())
    for _ in range(3):
        folded(x)
    return folded


def first_call(folded, x):
    return copy.deepcopy(folded)(x)


@models
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
def test_program_gives_the_same_bits_without_deciding_anything(make, mode, autocast, monkeypatch):
    inputs = [torch.randn(1, 3, 32, 32) for _ in range(3)]
    with mode(), torch.autocast("cpu", enabled=autocast):
        folded = warmed_up(make, inputs[0])
        expected = [first_call(folded, x) for x in inputs]
        monkeypatch.delattr(deferred, "conv_bn")
        torch.testing.assert_close([folded(x) for x in inputs], expected, rtol=0, atol=0)


def other_state(model):
    model.load_state_dict({key: 2 * value for key, value in model.state_dict().items()})


CHANGES = {
    "hook": lambda model: model.layer2[0].relu.register_forward_hook(lambda _, __, y: y + 1),
    "attribute": lambda model: setattr(model.maxpool, "kernel_size", 2),
    "module": lambda model: setattr(model.layer1[0], "relu", nn.Tanh().eval()),
    "appended": lambda model: model.layer4.append(nn.Tanh().eval()),
    "state": other_state,
    "data": lambda model: model.fc.bias.data.add_(1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_folded_model_take_effect(change):
    x = torch.randn(1, 3, 32, 32)
    folded = warmed_up(small_resnet, x)
    before = folded(x)
    CHANGES[change](folded)
    expected = first_call(folded, x)
    assert not torch.equal(before, expected)
    for _ in range(4):
        assert torch.equal(folded(x), expected)


def test_batch_norms_that_stay_in_the_folded_model_can_be_changed():
    x = torch.randn(1, 3, 32, 32)
    folded = warmed_up(small_densenet, x)
    before = folded(x)
    folded.features.denseblock1.denselayer1.norm1.running_mean.add_(1)
    assert not torch.equal(folded(x), before)
    assert torch.equal(folded(x), first_call(folded, x))


def test_python_of_other_modules_runs_at_every_call():
    class Counter(nn.Module):
        def forward(self, x):
            calls.append(None)
            return x

    calls, model, x = [], small_resnet(), torch.randn(1, 3, 32, 32)
    model.layer1.append(Counter())
    folded = fold(model)
    for _ in range(4):
        folded(x)
    assert len(calls) == 4


@models
def test_other_inputs_and_gradients_leave_the_program(make):
    x = torch.randn(1, 3, 32, 32)
    folded = warmed_up(make, x)
    for other in (torch.randn(2, 3, 32, 32), x.contiguous(memory_format=torch.channels_last)):
        assert torch.equal(folded(other), first_call(folded, other))
    with torch.autocast("cpu"):
        assert torch.equal(folded(x), first_call(folded, x))
    assert torch.autograd.grad(folded(x.requires_grad_()).sum(), x)[0].any()


@models
def test_threads_share_a_program(make):
    inputs = [torch.randn(1, 3, 32, 32) for _ in range(8)]
    folded = warmed_up(make, inputs[0])
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(folded, inputs))
    torch.testing.assert_close(results, [folded(x) for x in inputs])


@pytest.mark.parametrize("make", [small_resnet, small_densenet])
def test_our_models_leave_no_step_to_pytorch(make, monkeypatch):
    x, ops = torch.randn(1, 3, 32, 32), []
    folded, run = warmed_up(make, x), TorchStep.run
    monkeypatch.setattr(
        TorchStep, "run", lambda step, *rest: ops.append(step.op) or run(step, *rest)
    )
    folded(x)
    assert ops == []


def test_pure_python_is_not_run_again(monkeypatch):
    COMPILED(torch.ones(1))  # from now on, Dynamo has a hand in making modules
    x = torch.randn(1, 3, 32, 32)
    folded, counted = warmed_up(Gated, x), warmed_up(Counted, x)
    counted(x)
    assert counted.calls == 4
    expected = first_call(folded, x)
    monkeypatch.delattr(Scope, "call")
    assert torch.equal(folded(x), expected)


PATCHES = {
    "global": lambda model, patch: patch.setitem(globals(), "GAIN", 3.0),
    "class attribute": lambda model, patch: patch.setattr(Gated, "offset", 5.0),
    "method": lambda model, patch: patch.setattr(Gated, "forward", lambda self, x: self.stem(x)),
    "function": lambda model, patch: patch.setattr(F, "relu6", torch.tanh),
    "list": lambda model, patch: model.order.reverse(),
    "buffer": lambda model, patch: model.shift.data.add_(1),
    "storage": lambda model, patch: setattr(model.shift, "data", model.shift + 1),
    "weight": lambda model, patch: model.depthwise.weight.mul_(2),
    "statistics": lambda model, patch: model.norm.running_mean.add_(1),
    "state": lambda model, patch: other_state(model),
    "eps": lambda model, patch: setattr(model.norm, "eps", 1.0),
    "mode": lambda model, patch: setattr(model.norm, "training", True),
    "hook": lambda model, patch: model.norm.register_forward_hook(lambda _, __, y: y + 1),
}


@pytest.mark.parametrize("make", [Gated, Counted])
@pytest.mark.parametrize("change", PATCHES)
def test_changes_to_what_other_peoples_python_reads_take_effect(make, change, monkeypatch):
    x = torch.randn(2, 3, 16, 16)
    folded = warmed_up(make, x)
    before = folded(x)
    PATCHES[change](folded, monkeypatch)
    for _ in range(4):
        expected = first_call(folded, x)
        assert torch.equal(folded(x), expected)
        assert not torch.equal(before, expected)


def with_a_closure():
    count = 0

    def body(self, y):
        nonlocal count
        count += 1
        return y + count

    return body


def with_a_default(self, y, seen=[]):  # noqa: B006
    seen.append(None)
    return y + len(seen)


def caught(self, y):
    try:
        return y + torch.linalg.cholesky(y.mean().view(1, 1))
    except RuntimeError:
        return y


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return torch.from_numpy(2 * y.numpy())


def counting_attribute(self, y):
    return y + counting_attribute.step


class Drawing:
    def __call__(self, y):
        return y + random.random()


COMPILED = torch.compile(lambda y: y.sin(), backend="eager", fullgraph=True)
UNREPEATABLE = {
    "Function": lambda self, y: Twice.apply(y),
    "compiled": lambda self, y: COMPILED(y),
    "function's attribute": counting_attribute,
    "object": Drawing(),
    "random": lambda self, y: y + random.random(),
    "torch's random": lambda self, y: F.dropout(y) + torch.rand(1),
    "branch": lambda self, y: y + 1 if y[0, 0, 0, 0] > 0 else y,
    "item": lambda self, y: y + y.sum().item(),
    "tolist": lambda self, y: y + y.sum().tolist(),
    "by name": lambda self, y: y + getattr(y.sum(), "".join(["to", "list"]))(),
    "numpy": lambda self, y: torch.from_numpy(y.numpy() * 2),
    "new tensor": lambda self, y: y + torch.tensor([y.sum()]),
    "mask": lambda self, y: y[y > 0],
    "narrow": lambda self, y: y.flatten().narrow(0, y[0, 0].argmax(), 1),
    "buffer": lambda self, y: y + self.total.add_(1),
    "list": lambda self, y: y + (self.log.append(None) or len(self.log)),
    "dict": lambda self, y: y + self.table.setdefault(len(self.table), len(self.table)),
    "grad mode": lambda self, y: y + torch.is_grad_enabled(),
    "closure": with_a_closure(),
    "default": with_a_default,
    "caught": caught,
}


@pytest.mark.parametrize("name", UNREPEATABLE)
@pytest.mark.parametrize("speed_up", [fold, fuse])
def test_python_that_may_do_something_else_next_time_keeps_its_meaning(name, speed_up):
    def results(prepare):
        torch.manual_seed(0), random.seed(0), with_a_default.__defaults__[0].clear()

        class Model(nn.Sequential):
            body = with_a_closure() if name == "closure" else UNREPEATABLE[name]

            def forward(self, x):
                return self.body(super().forward(x))

        model = Model(nn.Conv2d(2, 2, 1, bias=False), nn.BatchNorm2d(2)).eval()
        model.register_buffer("total", torch.zeros(1))
        model.log, model.table = [], {}
        model = prepare(model.requires_grad_(False))
        for call in range(12):
            counting_attribute.step = call // 5
            with torch.set_grad_enabled(call > 8):
                y = model(torch.randn(1, 2, 3, 3))
            yield y

    torch.testing.assert_close(list(results(speed_up)), list(results(lambda model: model)))


def test_inputs_may_overlap_or_be_written_to():
    class Two(Gated):
        def forward(self, first, second):
            first.mul_(2)
            return {"sum": super().forward(first) + super().forward(second), "input": first[0]}

    folded = fold(Two())
    for start in (0, 0, 0, 1, 1, 1, 2, 2, 2, 0):
        images = torch.randn(4, 3, 8, 8)
        again = images.clone()
        expected = copy.deepcopy(folded)(again[:2], again[start : start + 2])
        actual = folded(images[:2], images[start : start + 2])
        torch.testing.assert_close((actual, images), (expected, again), rtol=0, atol=0)


@models
def test_the_profiler_sees_the_ops(make):
    x = torch.randn(1, 3, 32, 32)
    folded = warmed_up(make, x)
    with torch.autograd.profiler.profile() as profile:
        folded(x)
    assert "pykernels::conv" in {event.name for event in profile.function_events}


@models
def test_a_deleted_model_frees_its_weights_at_once(make):
    folded = warmed_up(make, torch.randn(1, 3, 32, 32))
    weight = weakref.ref(next(folded.buffers()))
    del folded
    assert weight() is None
