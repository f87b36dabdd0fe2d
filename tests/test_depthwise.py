"""Convolutions with one filter for each channel, which only the CPU backends have."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pykernels
from pykernels import ops
from pykernels.nn import ConvBNReLU2d
from pykernels.nn.patterns import Chain
from pykernels.specs import Gate, Gradient, Operand, Window
from tests.accuracy import DTYPES, assert_within, rounding_bound
from tests.fused import stock_kernels
from tests.primitives import check_gate, check_moments, make, make_table, normalized
from tests.stock import Trio, check, trained, twin, without_grad

cpu_backends = pytest.mark.parametrize("backend", ["avx512", "avx2", "generic"], indirect=True)


@cpu_backends
@pytest.mark.parametrize("seed", range(30))
def test_random_layer_matches_stock(backend, threads, seed):
    rng = random.Random(seed)
    channels, dtype = rng.choice([7, 16, 24, 40, 67]), DTYPES[seed % 3]
    kernel = rng.choice([(3, 3), (3, 3), (5, 5), (7, 7), (1, 1), (1, 7), (4, 2)])
    stride = rng.choice([(1, 1), (1, 1), (2, 2), (2, 2), (3, 1), (1, 4)])
    padding = [rng.randrange(taps) for taps in kernel]
    layer = trained(ConvBNReLU2d(channels, channels, kernel, stride, padding, groups=channels))
    layer.to(dtype).train(rng.random() < 0.7)[0].requires_grad_(rng.random() < 0.8)
    x = torch.randn(3, channels, rng.randint(8, 40), rng.randint(8, 40)).to(dtype)
    threads(rng.choice([1, 3]))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # it can corrupt the heap
        check(backend, layer, x)
        check(backend, layer, x, run=lambda module, x: module(x.detach()))
        check(backend, layer, x, run=without_grad)
    assert stock_kernels(layer, x) == 0


CASES = {  # dtype, threads, input, kernel, stride, padding
    "many-tiles": (torch.float32, 2, (9, 133, 9, 17), (3, 3), (1, 1), (1, 1)),
    "channel-parts": (torch.bfloat16, 5, (1, 603, 6, 7), (5, 5), (1, 1), (2, 2)),
    "channel-blocks": (torch.float32, 1, (1, 900, 11, 17), (3, 3), (2, 2), (1, 1)),
    "past-the-caches": (torch.float32, 1, (1, 130, 91, 90), (1, 1), (4, 4), (0, 0)),
    "long-filter": (torch.float16, 3, (2, 9, 12, 70), (9, 17), (1, 2), (8, 3)),
    "stride-past-filter": (torch.bfloat16, 3, (2, 20, 37, 71), (2, 3), (4, 4), (1, 0)),
    "strided-5x5": (torch.float16, 2, (2, 21, 9, 40), (5, 5), (2, 2), (4, 1)),
    "7x7": (torch.bfloat16, 3, (2, 40, 12, 19), (7, 7), (1, 1), (0, 6)),
    "one-pixel": (torch.float32, 2, (70, 33, 1, 1), (7, 7), (2, 2), (3, 3)),
}


@cpu_backends
@pytest.mark.parametrize("name", CASES)
def test_every_way_to_cut_the_work_is_right(backend, threads, name):
    dtype, jobs, (batch, channels, height, width), *geometry = CASES[name]
    threads(jobs)
    window, layout = Window(*geometry, groups=channels), "sliced" if batch == 2 else "last"
    x = make((batch, channels, height, width), dtype, "cpu", layout)
    out, grad = (
        make((batch, channels, *window.output_size(height, width)), dtype, "cpu", layout)
        for _ in range(2)
    )
    weight = torch.randn(channels, 1, *window.kernel[:: 1 if batch == 1 else -1])
    weight = weight if batch == 1 else weight.mT
    affine, moments, sums = (make_table(channels, "cpu") for _ in range(3))
    operand, bound = Operand(x, affine, True), rounding_bound(dtype)
    inputs = (normalized(*operand).requires_grad_(), weight.double().requires_grad_())
    exact = shifted_products(*inputs, window)

    ops.conv(operand, weight, window, out, moments[:2])
    assert_within(out, exact, bound)
    check_moments(moments, out)

    gate, x_grad = Gate.before(operand, sums), torch.empty_like(x)
    weight_grad = torch.empty_like(weight)
    ops.conv_grad(Gradient(grad), operand, weight, window, gate, x_grad, weight_grad)
    exact_grads = torch.autograd.grad(exact, inputs, grad.double())
    check_gate(gate, exact_grads[0], None, x_grad, bound)
    assert_within(weight_grad, exact_grads[1], rounding_bound(torch.float32))

    ops.conv(Operand(x), weight, window, out, None, affine, grad, True)
    exact = normalized(shifted_products(x.double(), weight.double(), window), affine)
    assert_within(out, (exact + grad).relu(), bound)


def shifted_products(x, weight, window):
    """PyTorch's float64 convolution takes one channel at a time, which is slow."""
    kernel, stride, (top, left), _, _ = window
    x = F.pad(x, (left, left, top, top))
    x = x.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])
    return (x * weight[:, None]).sum((4, 5))


def test_between_other_units_with_a_prologue_and_a_shortcut(hardware):
    units = ConvBNReLU2d(4, 24, 1), ConvBNReLU2d(24, 24, 3, padding=1, groups=24, bias=True)
    model = trained(Chain(*units[0], *units[1], nn.Conv2d(24, 4, 1, bias=False)))
    Trio(hardware, model).check_deep(*[torch.randn(2, 4, 9, 11) for _ in range(3)])
    check(hardware, trained(units[1]).eval(), *torch.randn(2, 2, 24, 5, 5), run=without_grad)


def test_a_long_weight_gradient_keeps_its_accuracy(hardware):
    layer = ConvBNReLU2d(2, 2, 3, groups=2, relu=False).eval()
    check(hardware, layer, torch.randn(4, 2, 500, 500) + 1)


@pytest.mark.parametrize(("taps", "stride", "size"), [(3, 2, 8), (2, 3, 10), (5, 4, 48)])
def test_pixels_that_no_window_reads_stay_out_of_the_weight_gradient(taps, stride, size):
    window = Window((taps, taps), (stride, stride), groups=20)
    x, weight = make((2, 20, size, size), torch.float32, "cpu"), torch.randn(20, 1, taps, taps)
    grad = make((2, 20, *window.output_size(size, size)), torch.float32, "cpu")
    exact = torch.nn.grad.conv2d_weight(x.double(), weight.shape, grad.double(), *window[1:])
    x[:, :, -1] = x[:, :, :, -1] = torch.nan
    ours = torch.empty_like(weight)
    ops.conv_grad(Gradient(grad), Operand(x), weight, window, Gate(), torch.empty_like(x), ours)
    assert_within(ours, exact, 1e-5)


def test_a_depthwise_filter_is_not_packed():
    x, window = torch.ones(1, 4, 1, 1), Window((1, 1), groups=4)
    with pytest.raises(RuntimeError, match="no packed form"):
        ops.pack(x, x.view(4, 1, 1, 1), window)


def test_it_folds():
    layer, x = trained(ConvBNReLU2d(9, 9, 3, groups=9)).eval(), torch.randn(2, 9, 6, 6)
    folded = pykernels.fold(layer)
    torch.testing.assert_close(folded(x), twin(layer)(x))
    assert stock_kernels(folded, x) == 0


def test_padding_past_the_kernel_is_refused_by_the_op_and_left_to_pytorch(hardware):
    x = ops.in_layout(torch.randn(2, 4, 3, 3))
    out, window = ops.new_image(x, 4, (5, 5)), Window((1, 1), padding=(1, 1), groups=4)
    with pytest.raises(RuntimeError, match="padding must be less than the kernel"):
        ops.conv(Operand(x), torch.randn(4, 1, 1, 1), window, out)
    check(hardware, trained(ConvBNReLU2d(4, 4, 1, padding=1, groups=4)).eval(), x)
