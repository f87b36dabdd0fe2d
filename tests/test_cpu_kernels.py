"""What only the CPU's kernels do: paired arithmetic, Winograd's tiles and other special paths."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from pykernels import backends, convolution, ops
from pykernels.nn import ConvBNReLU2d
from pykernels.specs import Gate, Gradient, Operand, Window
from tests.accuracy import assert_within, errors, rounding_bound
from tests.primitives import check_conv, check_conv_grad, make, make_table, norm_gradient, plans_of
from tests.stock import check, trained

pytestmark = pytest.mark.parametrize("backend", ["avx512", "avx2", "generic"], indirect=True)

SAME = Window((3, 3), (1, 1), (1, 1))
EVERY_OTHER = (torch.arange(128) % 2).float()[:, None, None]


def unlike_channels(x, weight):
    sizes = 10 ** (4 * EVERY_OTHER)
    return x * sizes, weight / sizes


def two_halves(x, weight):
    """Outputs that read only the small channels."""
    return x * 10 ** (4 * EVERY_OTHER), weight * (EVERY_OTHER[:, None] == EVERY_OTHER)


def ignored_spikes(x, weight):
    x[1, :2] *= 1e6
    return x, weight.index_fill(1, torch.arange(2), 0)


SCALES = {
    "usual": lambda x, weight: (x.relu(), weight),
    "tiny": lambda x, weight: (1e-25 * x, weight),
    "huge": lambda x, weight: (1e25 * x, 1e-20 * weight),
    "unlike-images": lambda x, weight: (x * 1e2 ** torch.arange(8.0)[:, None, None, None], weight),
    "unlike-filters": lambda x, weight: (x, weight * 10 ** (6 * EVERY_OTHER[:, None])),
    "unlike-channels": unlike_channels,
    "two-halves": two_halves,
    "ignored-spikes": ignored_spikes,
}


@pytest.mark.parametrize("window", [Window((1, 1)), SAME], ids=["1x1", "3x3"])
def test_products_are_paired_where_there_are_adders_to_spare(backend, window):
    if not (processor := Path("/proc/cpuinfo")).exists():
        pytest.skip("cannot tell the processor's maker")
    has_adders = backend.name == "avx512" and "AuthenticAMD" in processor.read_text()
    has_adders &= not os.environ.get("PYKERNELS_CPU")
    (name,) = plans_of(backend, (8, 128, 128, 12, 12, window), torch.float32)
    assert ("paired" in name) == has_adders


@pytest.mark.parametrize("window", [Window((1, 1)), SAME], ids=["1x1", "3x3"])
@pytest.mark.parametrize("scales", SCALES)
def test_every_image_and_channel_is_accurate_whatever_the_scales(backend, scales, window):
    x, weight = torch.randn(8, 128, 12, 12), torch.randn(128, 128, *window.kernel)
    x, weight = SCALES[scales](x, weight)
    out = convolution.forward(Operand(ops.in_layout(x)), weight, window)
    exact = F.conv2d(x.double(), weight.double(), None, *window[1:])
    for dims in ((0, 2, 3), (1, 2, 3)):
        errors = (out - exact).square().sum(dims) / exact.square().sum(dims)
        assert errors.max().sqrt() <= 1e-5


@pytest.mark.parametrize("window", [Window((1, 1)), SAME], ids=["1x1", "3x3"])
def test_rounding_errors_do_not_pile_up_over_a_batch(backend, window):
    """The gradient of a batch norm's bias is such a sum."""
    x, weight = make((64, 128, 16, 16), torch.float32, "cpu"), torch.randn(128, 128, *window.kernel)
    out = convolution.forward(Operand(x), weight, window).double()
    exact = F.conv2d(x.double(), weight.double(), None, *window[1:])
    assert_within(out.sum((0, 2, 3)), exact.sum((0, 2, 3)), 3 * errors(out, exact)[0])


@pytest.mark.parametrize(
    "window", [Window((1, 1)), Window((3, 3), groups=2)], ids=["packed", "sliding"]
)
def test_a_weight_gradient_is_accurate_over_many_equal_pixels(backend, threads, window):
    threads(1)
    batch, size = 96, 112
    x, grad = (torch.rand(1, 8, 1, 1) for _ in range(2))
    weight = torch.randn(8, 8 // window.groups, *window.kernel)
    inputs = ops.in_layout(x.expand(batch, -1, size, size))
    grads = ops.in_layout(grad.expand(batch, -1, *window.output_size(size, size)))
    ours = torch.empty_like(inputs), torch.empty_like(weight)
    ops.conv_grad(Gradient(grads), Operand(inputs), weight, window, Gate(), *ours)
    one = inputs[:1].double(), weight.shape, grads[:1].double(), *window[1:]
    assert_within(ours[1], batch * torch.nn.grad.conv2d_weight(*one), 1e-5)
    exact = torch.nn.grad.conv2d_input(one[0].shape, weight.double(), *one[2:])
    assert_within(ours[0], exact.expand_as(inputs), 1e-5)


def test_winograds_error_hardly_grows_with_the_channels(backend):
    def error(channels):
        x = make((16, channels, 16, 16), torch.float32, "cpu")
        weight = torch.randn(128, channels, 3, 3)
        assert "4x4" in plans_of(backend, (16, channels, 128, 16, 16, SAME), torch.float32)[0]
        out = convolution.forward(Operand(x), weight, SAME)
        return errors(out, F.conv2d(x.double(), weight.double(), padding=1))[0]

    assert error(256) < 1.4 * error(64)  # one long sum would double it


@pytest.mark.parametrize("window", [Window((1, 1)), SAME], ids=["1x1", "3x3"])
def test_zero_images_filters_and_channels_give_exact_zeros(backend, window):
    x, grad = (make((8, 128, 12, 12), torch.float32, "cpu") for _ in range(2))
    weight = torch.randn(128, 128, *window.kernel)
    x[2], x[:, 5], weight[7], grad[:, 9] = 0, 0, 0, 0
    out, weight_grad = convolution.forward(Operand(x), weight, window), torch.empty_like(weight)
    ops.conv_grad(Gradient(grad), Operand(x), weight, window, Gate(), None, weight_grad)
    for part in (out[2], out[:, 7], weight_grad[:, 5], weight_grad[9]):
        assert not part.any()
    exact = torch.nn.grad.conv2d_weight(x.double(), weight.shape, grad.double(), *window[1:])
    assert_within(weight_grad, exact, 1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_own_pixel_alone(backend, value):
    x, weight = make((2, 128, 9, 9), torch.float32, "cpu"), torch.randn(128, 128, 1, 1)
    x[1, 3, 4, 4] = value
    out = convolution.forward(Operand(x), weight, Window((1, 1)))
    exact = F.conv2d(x.double(), weight.double())
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("size", [(2, 2), (3, 9), (7, 7), (13, 14), (6, 17)], ids=str)
@pytest.mark.parametrize("channels", [(136, 100), (272, 32)], ids=str)
def test_winograd_is_right_with_short_tiles(backend, threads, channels, size):
    threads(2)
    lost = 2 * (min(size) < 6)  # with padding, so small an image would slide
    window = Window((3, 3)) if lost else SAME
    case = (max(3, 500 // (size[0] * size[1])), *channels, size[0] + lost, size[1] + lost, window)
    assert "winograd" in plans_of(backend, case, torch.float32)[0]
    check_conv(backend, case, torch.float32)
    check_conv_grad(backend, case, torch.float32, "relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "window",
    [SAME, Window((7, 7), (2, 2), (3, 3)), Window((2, 3), (4, 1), (0, 4))],
    ids=["3x3", "stem", "oblong"],
)
def test_data_gradient_of_a_few_channels_is_right(backend, threads, window, dtype):
    threads(3)
    case = (2, 2, 72, 75, 70, window)
    assert "narrow" in plans_of(backend, case, dtype, backward=True)[0]
    check_conv_grad(backend, case, dtype, "accumulate")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_gradients_are_right_in_one_pass(backend, threads, dtype):
    threads(2)
    check_conv_grad(backend, (5, 112, 128, 21, 21, Window((1, 1))), dtype, "accumulate", "sliced")


def test_one_pass_is_right_when_it_cuts_a_single_block_in_two(backend, threads):
    threads(1)
    check_conv_grad(backend, (2, 16, 656, 4, 21, Window((1, 1))), torch.bfloat16, "relu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_both_gradients_are_right_from_a_thin_slice_larger_than_the_cache(backend, threads, dtype):
    threads(2)
    size = (8 // dtype.itemsize, 130, 130)
    grad, z = (torch.randn(*size, 128, dtype=dtype).movedim(3, 1)[:, 64:96] for _ in range(2))
    gradient = Gradient(grad, z, make_table(32, "cpu"))
    x, weight = make((size[0], 32, *size[1:]), dtype, "cpu"), torch.randn(32, 32, 3, 3)
    assert plans_of(backend, (size[0], 32, 32, *size[1:], SAME), dtype, True)[0].startswith("wino")
    ours = torch.empty_like(x), torch.empty_like(weight)
    ops.conv_grad(gradient, Operand(x), weight, SAME, Gate(), *ours)
    inputs = x.float().requires_grad_(), weight.requires_grad_()
    stock = torch.autograd.grad(
        F.conv2d(*inputs, padding=1), inputs, norm_gradient(*gradient).float()
    )
    for actual, expected in zip(ours, stock, strict=True):
        assert_within(actual, expected, rounding_bound(dtype))


def test_a_matrix_unit_gets_the_16_bit_convolutions(backend, monkeypatch):
    monkeypatch.setattr(backends, "_MATRIX_DTYPES", (torch.bfloat16,))
    x = torch.randn(4, 32, 9, 9)
    weight = torch.empty(8, x.shape[1], 3, 3)
    assert convolution.is_native(x, weight, SAME)
    assert convolution.is_native(x.bfloat16(), weight, SAME) == (backend.name != "avx512")
    check(backend, trained(ConvBNReLU2d(32, 32, 3, padding=1)), x, autocast=torch.bfloat16)


@pytest.mark.parametrize("padding", [(1, 1), (0, 2), (3, 0)], ids=str)
@pytest.mark.parametrize(
    ("batch", "channels", "size"),
    [(20, (136, 126), (15, 13)), (4, (136, 128), (29, 28))],
    ids=str,
)
def test_winograd_is_right_at_a_stride_of_two(backend, threads, batch, channels, size, padding):
    threads(2)
    case = (batch, *channels, *size, Window((3, 3), (2, 2), padding))
    names = plans_of(backend, case, torch.float32) + plans_of(backend, case, torch.float32, True)
    assert "".join(names).count("winograd strided") == 3, names
    check_conv(backend, case, torch.float32)
    check_conv_grad(backend, case, torch.float32, "relu")


@pytest.mark.parametrize(
    ("channels", "taps", "padding", "dtype", "layout"),
    [
        (3, 7, (3, 3), torch.float32, "last"),
        (3, 7, (0, 9), torch.float16, "sliced"),
        (11, 8, (2, 0), torch.bfloat16, "sliced"),
        (4, 5, (2, 1), torch.float16, "last"),
        (4, 6, (2, 2), torch.float32, "last"),
    ],
    ids=str,
)
def test_stems_are_right_by_winograd(backend, threads, channels, taps, padding, dtype, layout):
    threads(3)
    case = (3, channels, 78, 45, 62, Window((taps, taps), (2, 2), padding))
    assert "winograd" in plans_of(backend, case, dtype)[0]
    assert "+ winograd" in plans_of(backend, case, dtype, backward=True)[0]
    check_conv(backend, case, dtype, layout)
    check_conv_grad(backend, case, dtype, "relu", layout)


def is_fixed_point(backend, case, backward=False):
    """Whether every product of the case is, as it must be wherever bf16 has its dot product."""
    has_dot = "bf16" in plans_of(backend, (2, 64, 64, 9, 9, Window((1, 1))), torch.bfloat16)[0]
    (name,) = plans_of(backend, case, torch.bfloat16, backward)
    assert name.count("int16") == has_dot * (1 + backward), name
    return has_dot


@pytest.mark.parametrize(
    "case",
    [
        (9, 63, 113, 14, 15, SAME),
        (12, 290, 161, 7, 8, SAME),
        (3, 128, 32, 27, 30, SAME),
        (3, 531, 253, 13, 15, Window((1, 1))),
        (5, 256, 256, 23, 21, Window((1, 1), (2, 2))),
    ],
    ids=["ragged", "deep", "narrowing", "1x1", "strided-1x1"],
)
def test_bf16_is_right_in_fixed_point(backend, threads, case):
    threads(2)
    for backward in (False, True):
        is_fixed_point(backend, case, backward)
    check_conv(backend, case, torch.bfloat16)
    check_conv_grad(backend, case, torch.bfloat16, "relu", "sliced", torch.float32)


@pytest.mark.parametrize(("window", "copies"), [(SAME, 1), (Window((1, 1)), 2)], ids=["3x3", "1x1"])
@pytest.mark.parametrize("scales", SCALES)
def test_fixed_point_is_accurate_whatever_the_scales(backend, scales, window, copies):
    if not is_fixed_point(backend, (8, 128 * copies, 128 * copies, 12, 12, window)):
        pytest.skip("no fixed point here")
    sizes = (8, 128, 12, 12), (128, 128, *window.kernel)
    parts = [SCALES[scales](*map(torch.randn, sizes)) for _ in range(copies)]
    x, weight = (torch.cat(tensors, 1) for tensors in zip(*parts, strict=True))
    weight = weight.repeat(copies, 1, 1, 1)
    x, grad = ops.in_layout(x.bfloat16()), make(x.shape, torch.bfloat16, "cpu")
    grad[:, :, 1:] *= 1e-3  # a few pixels that dwarf the rest
    out, weight_grad = convolution.forward(Operand(x), weight, window), torch.empty_like(weight)
    ops.conv_grad(Gradient(grad), Operand(x), weight, window, Gate(), None, weight_grad)
    exact = F.conv2d(x.double(), weight.double(), None, *window[1:])
    exact_grad = torch.nn.grad.conv2d_weight(x.double(), weight.shape, grad.double(), *window[1:])
    for ours, right in ((out, exact), (weight_grad, exact_grad)):
        for dims in ((0, 2, 3), (1, 2, 3)):
            errors = (ours - right).square().sum(dims) / right.square().sum(dims)
            assert errors.max().sqrt() <= rounding_bound(torch.bfloat16)


def test_fixed_point_is_accurate_on_rare_spikes_over_a_constant(backend):
    if not is_fixed_point(backend, (32, 32, 32, 56, 56, SAME)):
        pytest.skip("no fixed point here")
    x, spikes = torch.randn(32, 32, 56, 56).relu(), (torch.rand(32, 32, 56, 56) < 1e-3).float()
    x, grad = (ops.in_layout(y.bfloat16()) for y in (x, spikes - spikes.mean((0, 2, 3), True)))
    weight, ours = torch.randn(32, 32, 3, 3), torch.empty(32, 32, 3, 3)
    ops.conv_grad(Gradient(grad), Operand(x), weight, SAME, Gate(), None, ours)
    exact = torch.nn.grad.conv2d_weight(x.float(), weight.shape, grad.float(), padding=1)
    assert_within(ours, exact, rounding_bound(torch.bfloat16))


@pytest.mark.parametrize(("window", "channels"), [(SAME, 64), (Window((1, 1)), 256)], ids=str)
@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_fixed_point_keeps_zeros_and_bad_values(backend, value, window, channels):
    is_fixed_point(backend, (8, channels, channels, 12, 12, window))
    x = make((8, channels, 12, 12), torch.bfloat16, "cpu")
    weight = torch.randn(channels, channels, *window.kernel)
    x[2], weight[7] = 0, 0
    x[2, 3, 5, 5] = value
    out = convolution.forward(Operand(x), weight, window)
    reach = slice(5 - window.padding[0], 6 + window.padding[0])
    assert not out[2, :, reach, reach].isfinite().any() if value else not out[2].any()
    assert not out[3:, 7].any()
    exact = F.conv2d(x[3:].double(), weight.double(), None, *window[1:])
    assert_within(out[3:], exact, rounding_bound(torch.bfloat16))
