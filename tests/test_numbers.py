"""Values and sizes at which batch norms and convolutions are known to go wrong."""

import pytest
import torch
from torch import nn

from pykernels.nn import BatchNorm1d, BatchNorm2d, ConvBNReLU2d, LinearBNReLU
from pykernels.nn.patterns import Chain
from tests.accuracy import assert_as_accurate, assert_within, rounding_bound
from tests.stock import (
    FunctionalNorm,
    Trio,
    arranged,
    check,
    deterministic,
    dtypes,
    kinds,
    layer,
    layouts,
    modes,
    norm_in,
    small_resnet,
    trained,
    twin,
)

# Wide and large enough for a 3x3 convolution on the CPU to take Winograd's algorithm.
WIDE = (4, 64, 24, 24)
SMALL = (3, 19, 7, 9)


def with_outliers(x):
    x[0, :, 0, 0] = 1e4  # also the first value that a running sum would take as its pivot
    x[-1, ::2, -1, -1] = -3e3
    return x


DISTRIBUTIONS = {
    "mean-1e4": lambda x: x + 1e4,
    "bf16-mean-5": lambda x: (5 + 0.1 * x).bfloat16(),
    "outliers": with_outliers,
}
distributions = pytest.mark.parametrize("distribution", DISTRIBUTIONS)


def shape_for(backend):
    return SMALL if backend.name == "simulator" else WIDE


@layouts
@distributions
def test_batch_norm_is_as_accurate_as_stock_far_from_zero(backend, distribution, layout):
    x = DISTRIBUTIONS[distribution](torch.randn(4, 19, 16, 16))
    check(backend, layer("norm", 19), arranged(x, layout))


@distributions
@pytest.mark.parametrize("kernel", [1, 3])
def test_conv_statistics_are_as_accurate_as_stock_far_from_zero(backend, kernel, distribution):
    x = DISTRIBUTIONS[distribution](torch.randn(shape_for(backend)))
    module = ConvBNReLU2d(x.shape[1], x.shape[1], kernel, relu=False)
    module[0].to(x.dtype)
    check(backend, trained(module), x)


@layouts
@pytest.mark.parametrize("mean", [0, 1e4])
def test_millions_of_values_a_channel_lose_no_accuracy(hardware, mean, layout):
    check(hardware, layer("norm", 2), arranged(torch.randn(3, 2, 1000, 1000) + mean, layout))


def test_millions_of_values_a_channel_lose_no_accuracy_in_a_conv(hardware):
    check(hardware, trained(ConvBNReLU2d(2, 2, 1)), torch.randn(2, 2, 1000, 1000) + 10)


@dtypes
@layouts
def test_constant_channel_gives_beta(backend, layout, dtype):
    norm = layer("norm", 19).to(backend.device)
    x = (100 * torch.randn(19, 1, 1)).expand(SMALL).to(backend.device, dtype)
    assert torch.equal(norm(arranged(x, layout)), norm.bias.to(dtype)[:, None, None].expand(SMALL))


@dtypes
@pytest.mark.parametrize("kernel", [1, 3])
def test_constant_conv_output_gives_beta(backend, kernel, dtype):
    shape = shape_for(backend)
    module = trained(ConvBNReLU2d(shape[1], 32, kernel, relu=False)).to(backend.device, dtype)
    y = module(torch.randn(shape[1], 1, 1).expand(shape).to(backend.device, dtype))
    assert torch.equal(y, module[1].bias[:, None, None].expand_as(y))


@modes
@pytest.mark.parametrize("ending", ["norm", "conv", "pool"])
def test_zero_and_negative_gammas_keep_their_gradients(backend, ending, training):
    module = {
        "norm": FunctionalNorm(nn.BatchNorm2d(19), nn.ReLU()),
        "conv": ConvBNReLU2d(19, 19, 3),
        "pool": Chain(*ConvBNReLU2d(19, 19, 3), nn.MaxPool2d(3, 2, 1)),
    }[ending]
    norm = norm_in(trained(module).train(training))
    norm.weight.data[::3], norm.bias.data[::3] = 0, 0.5
    assert (norm.weight < 0).any()
    Trio(backend, module).check_deep(*torch.randn(3, *SMALL))
    assert norm.weight.grad[::3].all()


def poisoned(shape, value):
    """One bad value in the first vector of the first image, one in the tail of the last."""
    x = torch.randn(shape)
    x[0, 0, 0, 0] = x[-1, -1, -1, -1] = value
    return x


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@modes
@pytest.mark.parametrize("name", ["relu", "1x1", "3x3", "conv-conv", "pool"])
def test_values_that_are_not_finite_never_vanish(backend, name, training, dtype, value):
    shape = shape_for(backend) if name == "3x3" else SMALL
    width = shape[1]
    module = {
        "relu": lambda: FunctionalNorm(nn.BatchNorm2d(width), nn.ReLU()),
        "1x1": lambda: ConvBNReLU2d(width, 19, 1),
        "3x3": lambda: ConvBNReLU2d(width, width, 3, padding=1),
        "conv-conv": lambda: Chain(*ConvBNReLU2d(width, 19, 1), *ConvBNReLU2d(19, 19, 3)),
        "pool": lambda: Chain(*ConvBNReLU2d(width, 19, 1), nn.MaxPool2d(3, 2, 1)),
    }[name]()
    module = trained(module).to(backend.device, dtype).train(training)
    x = poisoned(shape, value).to(backend.device, dtype)
    spoiled = ~twin(module).double()(x.double()).isfinite()
    for grad_mode in (True, False):
        with torch.set_grad_enabled(grad_mode):
            y = module(x)
        assert not y[spoiled].isfinite().any()
        assert training or y[1].isfinite().all()  # a clean image stays clean


@kinds
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_upstream_gradient_that_is_not_finite_never_vanishes(backend, kind, value):
    """A loss scaler finds overflow this way."""
    shape = shape_for(backend)
    module = layer(kind, shape[1], **{"relu": False} if kind == "conv" else {}).to(backend.device)
    x = torch.randn(shape, device=backend.device, requires_grad=True)
    module(x).backward(poisoned(shape, value).to(backend.device))
    for name, leaf in [("input", x), *module.named_parameters()]:
        assert not leaf.grad.isfinite().all(), name


@layouts
def test_fp16_sums_of_an_image_batch_do_not_overflow(hardware, layout):
    norm = layer("norm", 3).to(hardware.device)
    exact = twin(norm).double()
    x = arranged(torch.rand(16, 3, 224, 224).to(hardware.device, torch.float16), layout)
    grad, grads = x + 0.1 * torch.randn_like(x), []
    for module, dtype in ((norm, torch.float16), (exact, torch.float64)):
        leaves = [x.to(dtype).requires_grad_(), *module.parameters()]
        grads.append(torch.autograd.grad(module(leaves[0]), leaves, grad.to(dtype)))
    assert (grads[0][2] > 65504).all()
    for ours, expected in zip(*grads, strict=True):
        assert_within(ours, expected, rounding_bound(ours.dtype))


@kinds
def test_running_variance_can_exceed_the_range_of_fp16(backend, kind):
    trio = Trio(backend, layer(kind, 19, momentum=1.0))
    for training in (True, False):
        for module in trio:
            module.train(training)
        trio.check((1000 * torch.randn(SMALL)).half(), autocast=torch.float16)
        assert (norm_in(trio.ours).running_var > 65504).all()


@kinds
@layouts
@pytest.mark.parametrize(
    "shape",
    [(4, 1, 9, 9), (4, 3, 9, 9), (2, 65, 5, 5), (1, 3, 100, 100), (33, 8, 1, 1), (1, 8, 1, 40)],
    ids=str,
)
def test_odd_sizes_are_right(backend, shape, layout, kind):
    check(backend, layer(kind, shape[1]), arranged(torch.randn(shape), layout))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: BatchNorm1d(3), (131_072, 3)),
        (lambda: BatchNorm1d(3), (131_072, 3, 2)),
        (lambda: BatchNorm1d(70_000), (4, 70_000, 2)),
        (lambda: LinearBNReLU(3, 5), (131_072, 3)),
        (lambda: ConvBNReLU2d(3, 5, 3, padding=1), (131_072, 3, 2, 1)),
    ],
    ids=["flat", "planar", "channels", "linear", "conv"],
)
def test_batch_and_channels_can_exceed_a_grid_dimension(hardware, make, shape):
    check(hardware, trained(make()), torch.randn(shape))


@kinds
@modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_gives_stocks_dtypes(backend, kind, training, dtype):
    trio = Trio(backend, layer(kind, 19).train(training))
    for input_dtype in (torch.float32, dtype):
        trio.check(torch.randn(SMALL, dtype=input_dtype), autocast=dtype)


@pytest.mark.parametrize("residual_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["conv", "grouped", "linear"])
def test_autocast_promotes_to_the_residuals_dtype(hardware, name, residual_dtype):
    module, shape = {
        "conv": (ConvBNReLU2d(32, 32, 1), (4, 32, 5, 5)),
        "grouped": (ConvBNReLU2d(32, 32, 1, groups=2), (4, 32, 5, 5)),
        "linear": (LinearBNReLU(32, 32), (50, 32)),
    }[name]
    inputs = torch.randn(shape), torch.randn(shape, dtype=residual_dtype)
    results = check(hardware, trained(module), *inputs, autocast=torch.bfloat16)
    assert results["output"].dtype == residual_dtype


@kinds
@modes
def test_bf16_parameters_work_with_fp32_buffers(backend, kind, training):
    """Stock takes this mix on a GPU only, so its stand-in holds the same values in fp32."""
    trio = Trio(backend, layer(kind, 19).bfloat16().train(training))
    norm_in(trio.stock).float()
    norm = norm_in(trio.ours)
    norm.running_mean, norm.running_var = norm.running_mean.float(), norm.running_var.float()
    ours, stock, exact = trio.step(torch.randn(SMALL, dtype=torch.bfloat16))
    for name, value in ours.items():
        expected = stock[name].bfloat16() if "gradient" in name else stock[name]
        assert_as_accurate(value, expected, exact[name], name)


@kinds
def test_float64_runs_on_stock_ops(hardware, kind):
    ours, stock, _ = Trio(hardware, layer(kind).double()).step(torch.randn(4, 8, 5, 5).double())
    torch.testing.assert_close(ours, stock, rtol=1e-12, atol=1e-12)


@deterministic()
def test_same_input_gives_the_same_bits(backend):
    side, wide = 16 if backend.name == "simulator" else 64, shape_for(backend)
    for module, shape in (
        (nn.Sequential(layer("norm", 3), small_resnet()), (4, 3, side, side)),
        (layer("conv", wide[1]), wide),
    ):
        module.to(backend.device)
        x = torch.randn(shape, device=backend.device, requires_grad=True)
        runs = []
        for _ in range(2):
            y = module(x)
            runs.append([y, *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])])
        torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("hardware", ["cpu"], indirect=True)
@pytest.mark.parametrize("count", [1, 3, 7, 64])
def test_every_thread_count_is_right(hardware, threads, count):
    def on_that_many_threads(module, x):
        threads(count if module is trio.ours else 1)
        y = module(x)
        y.register_hook(lambda _: threads(count if module is trio.ours else 1))
        return y

    for module, shape, layout in (
        (BatchNorm2d(19), (5, 19, 40, 40), "contiguous"),
        (BatchNorm2d(19), (5, 19, 40, 40), "channels-last"),
        (ConvBNReLU2d(64, 64, 3, padding=1), WIDE, "contiguous"),
        (ConvBNReLU2d(64, 130, 1), WIDE, "channels-last"),
        (ConvBNReLU2d(3, 32, 7, 2, 3), (3, 3, 60, 50), "contiguous"),
        (ConvBNReLU2d(19, 8, 3, 2), SMALL, "contiguous"),
    ):
        trio = Trio(hardware, trained(module))
        trio.check(arranged(torch.randn(shape), layout), run=on_that_many_threads)
    trio = Trio(hardware, small_resnet())
    trio.check_deep(*torch.randn(3, 4, 3, 48, 48), run=on_that_many_threads)
