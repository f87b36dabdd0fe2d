"""ConvBNReLU2d, LinearBNReLU and functional.conv_bn_relu against stock."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from pykernels import coverage
from pykernels.nn import ConvBNReLU2d, LinearBNReLU
from tests.stock import (
    STOCK_KERNELS,
    FunctionalConv,
    OpLog,
    Trio,
    arranged,
    check,
    dtypes,
    layer,
    layouts,
    modes,
    trained,
    twin,
    without_grad,
)

NATIVE = {
    "1x1": {"kernel_size": 1},
    "3x3": {"kernel_size": 3, "padding": 1},
    "strided-with-bias": {"kernel_size": 3, "stride": 2, "padding": 1, "bias": True},
    "oblong": {"kernel_size": (1, 5), "stride": (2, 1), "padding": (0, 3), "relu": False},
    "same": {"kernel_size": (3, 5), "padding": "same"},
    "valid": {"kernel_size": 3, "padding": "valid"},
    "reflect": {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
    "replicate": {"kernel_size": 2, "padding": "same", "padding_mode": "replicate"},
    "circular": {"kernel_size": 3, "padding": 1, "padding_mode": "circular"},
}
LIBRARY = {
    "grouped": {"kernel_size": 3, "padding": 1, "groups": 4, "bias": True},
    "depthwise": {"kernel_size": 3, "stride": 2, "groups": 16},
    "dilated": {"kernel_size": 3, "padding": "same", "dilation": (2, 1)},
    "uneven-same": {"kernel_size": 2, "padding": "same"},
}
GEOMETRIES = NATIVE | LIBRARY

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")


def conv_layer(name, **options):
    return trained(ConvBNReLU2d(16, 32, **GEOMETRIES[name], **options))


def images(dtype=torch.float32):
    return torch.randn(2, 16, 9, 10, dtype=dtype)


@modes
@pytest.mark.parametrize("name", GEOMETRIES)
def test_conv_layer_matches_stock(backend, name, training):
    check(backend, conv_layer(name).train(training), images())


@dtypes
@modes
@layouts
@pytest.mark.parametrize("name", ["3x3", "grouped"])
def test_conv_layer_adds_the_residual_before_the_relu(backend, name, layout, training, dtype):
    trio = Trio(backend, conv_layer(name, dtype=dtype).train(training))
    inputs = [arranged(x, layout) for x in (images(dtype), torch.randn(2, 32, 9, 10, dtype=dtype))]
    trio.check(*inputs)
    trio.check(*inputs, run=without_grad)


@modes
@pytest.mark.parametrize("name", ["strided-with-bias", "oblong", "same", *LIBRARY])
def test_functional_conv_matches_stock(hardware, name, training):
    module = FunctionalConv(*conv_layer(name)).train(training)
    residual = torch.randn_like(twin(module)(images()))
    check(hardware, module, images(), residual)


@dtypes
@modes
@pytest.mark.parametrize("whole", [False, True], ids=["bare", "bias-and-residual"])
def test_linear_layer_matches_stock(backend, whole, training, dtype):
    trio = Trio(backend, trained(LinearBNReLU(21, 40, whole, dtype=dtype)).train(training))
    inputs = [torch.randn(50, width, dtype=dtype) for width in (21, 40)[: 1 + whole]]
    trio.check(*inputs)
    trio.check(*inputs, run=without_grad)


@pytest.mark.parametrize(
    "shapes",
    [[(6, 12, 7)], [(30, 7), (12,)], [(30, 7), (1, 12)], [(30, 7), (2, 30, 12)]],
    ids=["sequence", "vector-residual", "row-residual", "wider-residual"],
)
def test_linear_layer_takes_the_shapes_that_stock_takes(hardware, shapes):
    trio = Trio(hardware, trained(LinearBNReLU(7, 12)))
    trio.check(*(torch.randn(shape) for shape in shapes))


def test_conv_input_can_be_its_own_residual(hardware):
    check(hardware, layer("conv"), torch.randn(4, 8, 5, 5), run=lambda module, x: module(x, x))


def test_conv_residual_broadcasts(hardware):
    check(hardware, layer("conv"), torch.randn(4, 8, 5, 5), torch.randn(8, 1, 1))


@modes
@pytest.mark.parametrize("name", GEOMETRIES)
def test_only_the_library_plan_runs_a_stock_convolution(hardware, name, training):
    module = conv_layer(name).to(hardware.device).train(training)
    with OpLog() as log:
        module(images().to(hardware.device)).sum().backward()
    assert log.count("batch_norm") == 0
    slides = hardware.device == "cpu" and name in ("grouped", "dilated")
    assert log.count("convolution") == (2 if name in LIBRARY and not slides else 0)


def test_linear_layer_runs_on_our_kernels(hardware):
    module = LinearBNReLU(8, 16).to(hardware.device, torch.bfloat16)
    with OpLog() as log:
        module(torch.randn(5, 8).to(hardware.device, torch.bfloat16)).sum().backward()
    assert log.count("pykernels::conv") == 2
    assert log.count("mm", *STOCK_KERNELS) == 0


def test_a_small_linear_layer_on_the_cpu_takes_only_our_batch_norm(monkeypatch):
    monkeypatch.setattr(coverage, "LEAST_LINEAR_WORK", 5 * 8 * 16 + 1)
    with OpLog() as log:
        LinearBNReLU(8, 16)(torch.randn(5, 8))
    assert log.count("mm") == log.count("pykernels::activate") == 1
    assert log.count("pykernels::conv", *STOCK_KERNELS) == 0


def test_fused_layers_have_the_keys_and_slices_of_a_sequential():
    for ours, first, norm in (
        (ConvBNReLU2d(3, 4, 3, bias=True), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)),
        (LinearBNReLU(3, 4), nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4)),
    ):
        assert list(ours.state_dict()) == list(nn.Sequential(first, norm, nn.ReLU()).state_dict())
        assert list(ours[:2]) == [ours[0], ours[1]]


class DoubledConv(nn.Conv2d):
    def forward(self, x):
        return 2 * super().forward(x)


EDITS = {
    "other-activation": lambda module: module.__setitem__(2, nn.Tanh()),
    "other-norm": lambda module: module.__setitem__(1, nn.GroupNorm(2, 8)),
    "appended": lambda module: module.append(nn.Tanh()),
    "subclass": lambda module: setattr(module[0], "__class__", DoubledConv),
    "parametrized": lambda module: parametrizations.weight_norm(module[0]),
    "pruned": lambda module: prune.l1_unstructured(module[0], "weight", 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
def test_edited_members_keep_their_meaning(hardware, edit):
    trio = Trio(hardware, layer("conv").eval())
    for module in trio:
        EDITS[edit](module)
        module.to(module[0].weight)
    trio.check(torch.randn(4, 8, 5, 5))


def test_converting_to_sync_batch_norm_keeps_the_relu(hardware):
    trio = Trio(hardware, layer("conv").eval())
    nn.SyncBatchNorm.convert_sync_batchnorm(trio.ours)
    assert type(trio.ours[1]) is nn.SyncBatchNorm
    trio.check(torch.randn(4, 8, 5, 5))


def _with_an_uncovered_norm(module, x):
    module[1].num_batches_tracked = torch.tensor(0.0)
    module(x).sum().backward()


def _under_torch_func(module, x):
    return torch.func.grad(lambda x: module.eval()(x).sum())(x)


def _twice(module, x):
    (grad,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    grad.square().sum().backward()


@pytest.mark.parametrize(
    ("options", "run"),
    [
        ({"dilation": 2}, lambda module, x: module(x).sum().backward()),
        ({}, _with_an_uncovered_norm),
        ({}, _under_torch_func),
        ({}, _twice),
    ],
    ids=["library-plan", "uncovered-norm", "torch.func", "double-backward"],
)
def test_fallbacks_keep_onednn_from_the_shape_that_corrupts_the_heap(options, run, monkeypatch):
    monkeypatch.setattr("pykernels.convolution.is_native", lambda *_: "dilation" not in options)
    module = ConvBNReLU2d(13, 5, 1, stride=2, **options).to(memory_format=torch.channels_last)
    x = arranged(torch.randn(5, 13, 24, 36), "channels-last").requires_grad_()
    with OpLog() as log:
        run(module, x)
    calls = log.arguments("aten::convolution_backward")
    assert calls
    for _, image, weight, *_ in calls:
        assert image.stride() == (13 * 24 * 36, 24 * 36, 36, 1)
        assert weight.stride() == (13, 1, 1, 1)
