"""After `fuse`, the model is still its author's: its Python, its hooks and its identity."""

import copy
import gc
import io
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torchvision.ops import FrozenBatchNorm2d

import pykernels
from tests.fused import (
    Net,
    check,
    fused_densenet,
    fused_net,
    fused_resnet,
    images,
    stages,
    stock_kernels,
    unit,
)
from tests.stock import Trio, modes, small_resnet, trained, twin


def test_class_parameters_and_keys_stay():
    model = Net()
    parameters, keys, text = list(model.parameters()), list(model.state_dict()), repr(model)
    assert pykernels.fuse(model) is model
    assert [type(part) for part in model.modules()] == [type(part) for part in Net().modules()]
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert (list(model.state_dict()), repr(model)) == (keys, text)
    assert stock_kernels(model, images()[0]) == 0


def test_unfuse_undoes_any_number_of_fuses():
    model = pykernels.fuse(fused_net())
    assert pykernels.unfuse(model) is model
    assert [set(vars(part)) for part in model.modules()] == [set(vars(m)) for m in Net().modules()]
    assert stock_kernels(model, images()[0]) == 4


@pytest.mark.parametrize("function", [pykernels.fuse, pykernels.unfuse, pykernels.explain])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match="Module, but got OrderedDict"):
        function(Net().state_dict())


@modes
@pytest.mark.parametrize("make", [fused_resnet, fused_densenet])
def test_networks_agree_on_every_set_of_kernels(backend, make, training):
    Trio(backend, make().train(training)).check_deep(*images(3, 32))


@pytest.mark.parametrize("make", [fused_resnet, fused_densenet])
def test_networks_agree_under_autocast(hardware, make):
    Trio(hardware, make()).check_deep(*images(3, 48), autocast=torch.bfloat16)


def test_a_submodule_and_forward_itself_can_be_called():
    model, x = fused_resnet(), images(8)[0]
    assert stock_kernels(model.layer1, x) == 0
    assert stock_kernels(model.bn1, x) == 0
    assert_close(model.forward(x[:, :3]), twin(model)(x[:, :3]), rtol=1e-3, atol=1e-3)


def test_our_own_models_are_left_as_they_are():
    model, x = small_resnet(), images(3, 32)[0]
    before = stages(model, x)
    assert stages(pykernels.fuse(model), x) == before
    assert stages(pykernels.fuse(nn.Sequential(model)), x) == before


def test_python_in_forward_stays_live():
    def forward(self, x):
        y = self.norm(self.conv(x))
        if y.shape[2] > 6 or (self.training and random.random() < self.skips):
            return y
        return self.tail(y.relu()) * self.gain

    model = fused_net(forward)
    stock = twin(model)
    for step in range(12):
        x, results = torch.randn(4, 4, 6 + (step % 5 == 4), 6), []
        replacement = unit(4, 4, 1)
        for variant in (model, stock):
            random.seed(step)
            variant.skips, variant.gain = 0.5, step
            variant.train(step % 3 > 0)
            variant.norm.eps = 0.01 * (1 + step)
            if step == 6:
                variant.tail = copy.deepcopy(replacement)
            results.append(variant(x))
        assert_close(*results, rtol=1e-4, atol=1e-4)
    assert_close(model.state_dict(), stock.state_dict())


def test_each_call_site_is_judged_by_itself(hardware):
    def forward(self, x):
        raw = self.conv(self.norm(self.conv(x)))
        return self.tail[1](raw) * raw.sum()

    model = fused_net(forward)
    check(hardware, model)
    sites = pykernels.explain(model.cpu(), images()[0]).sites
    assert [site.layers for site in sites] == [("conv", "norm"), ("conv",), ("tail.1",)]
    assert "used elsewhere" in sites[2].note


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "name", ["conv1", "bn1", "layer1.0.conv2", "layer1.0.bn3", "layer2.0", "layer2.0.downsample"]
)
def test_hooks_see_stocks_values_and_gradients(hardware, name, when):
    seen = []

    def hook(module, inputs, output):
        seen.extend([inputs[0], output, output.clone()])
        output.register_hook(seen.append)

    def observed(model, x):
        seen.clear()
        model(x).square().sum().backward()
        return list(seen)

    model, x = fused_resnet().eval().to(hardware.device), images(3, 32)[0].to(hardware.device)
    if when == "before":
        pykernels.unfuse(model)
    model.get_submodule(name).register_forward_hook(hook)
    ours, stock = observed(pykernels.fuse(model), x), observed(twin(model), x)
    tolerance = 1e-4 if hardware.device == "cpu" else 5e-2  # TF32
    for value, expected in zip(ours, stock, strict=True):
        assert type(value) is torch.Tensor
        assert (value - expected).norm() <= tolerance * expected.norm()
    assert [x.stride() for x in ours[:3]] == [x.stride() for x in stock[:3]]


def test_hooks_can_replace_values_and_gradients(hardware):
    model = fused_net()
    model.conv.register_forward_hook(lambda _, __, y: y.flip(1))
    model.tail.register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
    model.tail[0].register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
    check(hardware, model)


def test_an_output_kept_by_a_hook_that_stops_the_pass_is_real():
    def stop(module, inputs, output):
        kept.append(output)
        raise StopIteration

    model, kept, x = fused_net(), [], images()[0]
    model.norm.register_forward_hook(stop)
    for variant in (twin(model), model):
        with pytest.raises(StopIteration):
            variant(x)
    assert_close(*kept)


def test_a_head_outside_the_loss_gets_no_gradient(hardware):
    def forward(self, x):
        y = (self.norm(self.conv(x)) + x).relu()
        return self.auxiliary(y), self.tail(y)

    model = fused_net(forward)
    model.auxiliary = unit(4, 4)
    check(hardware, model, run=lambda model, x: model(x)[1])
    assert model.auxiliary[0].weight.grad is None


@pytest.mark.parametrize("name", ["denselayer1.norm1", "denselayer2.norm1", "denselayer2.conv1"])
def test_gradient_at_an_input_kept_inside_a_dense_block(hardware, name):
    def run(model, x):
        kept = []
        with model.get_submodule(name).register_forward_pre_hook(lambda _, xs: kept.extend(xs)):
            return torch.autograd.grad(model(x).square().sum(), kept)[0]

    block = fused_densenet((3,), num_init_features=4).features.denseblock1
    check(hardware, block, run=run)


def test_a_kept_product_is_not_bypassed(hardware):
    def forward(self, x):
        y = self.conv(x) * self.norm.weight[:, None, None].clone()
        return torch.autograd.grad((y + self.norm.bias[:, None, None].clone()).sin().sum(), y)[0]

    check(hardware, fused_net(forward))


def test_a_frozen_norm_under_autocast_gives_stocks_fp32(hardware):
    model = pykernels.fuse(nn.Sequential(nn.Conv2d(4, 4, 1), FrozenBatchNorm2d(4)))
    model[1].bias.fill_(100)
    check(hardware, model, autocast=torch.bfloat16)


@pytest.mark.parametrize("relu", [False, True])
def test_a_bias_saves_no_more_than_stock(hardware, relu):
    def forward(self, x):
        y = self.biased(self.tail(x))
        return (y + x).relu() if relu else y

    model, saved = fused_net(forward), []
    model.biased = nn.Conv2d(4, 5 - relu, 3, padding=1)
    check(hardware, model)
    x = images()[0].to(hardware.device, memory_format=torch.channels_last)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model.to(hardware.device)(x)
    assert len({t.data_ptr() for t in saved if t.shape[2:] == x.shape[2:]}) == 2 + relu


@pytest.mark.parametrize("kind", ["linear", "norm"])
def test_an_input_that_stock_does_not_save_may_be_overwritten(hardware, kind):
    def forward(self, x):
        if kind == "linear":
            x = x.flatten(0, 2) * 2
            return x.add_(self.rows(self.linear(x)))
        y = self.conv(x)
        return y.add_(self.tail(F.pad(self.frozen(y).relu(), [0] * 4)))

    model = fused_net(forward)
    model.linear, model.rows = nn.Linear(6, 6).requires_grad_(False), nn.BatchNorm1d(6)
    model.frozen = FrozenBatchNorm2d(4)
    check(hardware, model)


class StandardizedConv(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), None)


class NormAndSine(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).sin()


CHANGES = {
    "pruned": lambda model: prune.l1_unstructured(model.conv, "weight", 0.5),
    "weight-norm": lambda model: parametrizations.weight_norm(model.conv),
    "spectral-norm": lambda model: parametrizations.spectral_norm(model.conv),
    "conv-subclass": lambda model: setattr(model.conv, "__class__", StandardizedConv),
    "norm-subclass": lambda model: setattr(model.norm, "__class__", NormAndSine),
    "reflected": lambda model: setattr(model.conv, "padding_mode", "reflect"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_layers_keep_their_meaning(hardware, change):
    model = fused_net()
    with torch.no_grad():
        CHANGES[change](model)
    check(hardware, model)


def test_a_replaced_forward_of_a_stock_class_is_called(hardware, monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda _, x: x.sin())
    check(hardware, fused_net())


def test_weights_written_inside_forward_count_from_then_on(hardware):
    def forward(self, x):
        y = self.tail(x)
        self.tail[0].weight.data.mul_(2)
        self.tail[1].running_mean.add_(1)
        return self.tail(y)

    check(hardware, fused_net(forward).requires_grad_(False), run=lambda m, x: m(x.detach()))


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replicated(model):
    """What DataParallel makes for each GPU."""
    replicas = {part: part._replicate_for_data_parallel() for part in model.modules()}
    for part, replica in replicas.items():
        for name, child in part._modules.items():
            setattr(replica, name, replicas[child])
        for name, value in (part._parameters | part._buffers).items():
            setattr(replica, name, None if value is None else value.detach().clone())
    return replicas[model]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded, replicated])
def test_copies_are_fused_and_independent(duplicate):
    model, x = fused_net(), images()[0]
    other, stock = duplicate(model), twin(model)
    model.tail[0].weight.data.zero_()
    assert_close(other(x), stock(x))
    assert model.norm.num_batches_tracked == 0
    assert stock_kernels(other, x) == 0


@pytest.mark.parametrize("make", [pykernels.fuse, pykernels.fold])
def test_a_deleted_model_is_freed_at_once(make):
    model = make(Net())
    output = model(images()[0])
    references = [weakref.ref(model), weakref.ref(model.conv.weight), weakref.ref(output)]
    gc.disable()
    try:
        del model, output
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_conversion_after_fuse(dtype):
    model = fused_net().to(dtype, memory_format=torch.channels_last)
    x = images()[0].to(dtype)
    y, expected = model(x), twin(model)(x)
    assert (y.dtype, y.stride()) == (expected.dtype, expected.stride())
    assert (y - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()


def test_meta_device_and_later_materialisation():
    with torch.device("meta"):
        model = pykernels.fuse(Net())
        assert model(torch.empty(2, 4, 5, 5)).shape == (2, 4, 5, 5)
    stock, x = trained(Net()), images()[0]
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_close(model(x), stock(x))


def test_lazy_layers_initialise():
    layers = nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), nn.ReLU()
    model, x = pykernels.fuse(nn.Sequential(*layers)), images()[0]
    assert_close(model(x), twin(model)(x))
    assert stock_kernels(model, x) == 0


def test_data_parallel(hardware):
    check(hardware, fused_net(), run=lambda model, x: nn.DataParallel(model, [0])(x))


def test_threads_share_one_model():
    model, inputs = fused_resnet().eval(), images(3, 32) * 8
    expected = [model(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(model, inputs)), expected, rtol=0, atol=0)


def test_stocks_errors_are_raised_where_stock_raises_them():
    def forward(self, x):
        y = self.conv(x)
        try:
            return self.tail(y[:, :3])
        except RuntimeError:
            return self.norm(y)

    model, x = fused_net(forward), images()[0]
    assert_close(model(x), twin(model)(x))
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        model(torch.randn(1, 4, 1, 1))
    assert torch._C._len_torch_function_stack() == 0
    assert model(x[:0]).shape == (0, 4, 6, 6)


def test_dropout_draws_stocks_random_numbers():
    model, x, results = fused_densenet(drop_rate=0.3), images(3, 32)[0], []
    for variant in (model, twin(model)):
        torch.manual_seed(1)
        results.append((variant(x), torch.rand(1)))
    assert_close(*results, rtol=1e-4, atol=1e-4)
    assert "dense block of 3 layers + BN" in stages(model, x)


@pytest.mark.parametrize("relu", [nn.ReLU(), F.relu, torch.relu_, torch.Tensor.relu])
def test_any_relu_is_found(relu):
    model = fused_net(lambda self, x: relu(self.norm(self.conv(x)) + x))
    assert stages(model, images()[0]) == ["conv + BN + add + ReLU"]


def test_linear_layers_and_lone_norms_get_our_kernels(hardware):
    layers = [nn.BatchNorm3d(4), nn.Flatten(), nn.Linear(72, 8), nn.BatchNorm1d(8), nn.ReLU()]
    model = pykernels.fuse(trained(nn.Sequential(*layers)))
    inputs = [torch.randn(16, 4, 2, 3, 3) for _ in range(3)]
    assert stages(model, inputs[0]) == ["BN", "conv + BN + ReLU"]
    Trio(hardware, model).check_deep(*inputs)


def test_explain_changes_nothing():
    model, x = fused_densenet(drop_rate=0.3), images(3, 32)[0]
    loss = pykernels.unfuse(model)(x).sum()
    state, buffers = copy.deepcopy(model.state_dict()), list(model.buffers())
    generator = torch.get_rng_state()
    pykernels.explain(pykernels.fuse(model), x)
    assert_close((model.state_dict(), torch.get_rng_state()), (state, generator), rtol=0, atol=0)
    assert all(a is b for a, b in zip(buffers, model.buffers(), strict=True))
    loss.backward()


def test_explain_says_why_a_layer_was_left_to_pytorch():
    x = images()[0]
    assert "has not been applied" in str(pykernels.explain(Net(), x))
    report = pykernels.explain(fused_net().double(), x.double())
    assert [site.layers for site in report.stock] == [
        ("conv",),
        ("norm",),
        ("tail.0",),
        ("tail.1",),
    ]
    assert all("float64" in site.note for site in report.stock)
    assert str(report).endswith("0 on our kernels, 4 left to PyTorch")


def test_explain_names_our_own_layers_and_keeps_each_on_one_line():
    model = nn.Sequential()
    model.add_module("a\n\x1b[2Jb", pykernels.nn.ConvBNReLU2d(4, 4, 3))
    _, row, _ = str(pykernels.explain(model, images()[0])).splitlines()
    assert row.startswith(r"'a\n\x1b[2Jb.0', 'a\n\x1b[2Jb.1'  conv + BN + ReLU")
    assert pykernels.backends.instruction_set() in row
