"""Sliding convolutions, which serve few columns, small images, groups and dilation on the CPU."""

import random

import pytest
import torch

import pykernels
from pykernels import ops
from pykernels.nn import ConvBNReLU2d
from pykernels.specs import Gate, Gradient, Operand, Window
from tests.accuracy import DTYPES, assert_within
from tests.fused import stock_kernels
from tests.primitives import GATES, check_conv, check_conv_grad, make, plans_of
from tests.stock import check, trained, twin

every_cpu = pytest.mark.parametrize("backend", ["avx512", "avx2", "generic"], indirect=True)
two_types = pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)


def same(taps, stride=1, dilation=1, groups=1):
    return Window(
        (taps,) * 2, (stride,) * 2, (dilation * (taps // 2),) * 2, (dilation,) * 2, groups
    )


# batch, in channels, out channels, height, width, window
DENSE = {
    "few-columns": (2, 40, 6, 19, 30, same(5)),
    "several-slices": (1, 150, 7, 6, 9, same(7)),
    "mostly-padding": (21, 48, 20, 4, 3, same(7)),
}
OTHERS = {
    "resnext": (2, 128, 128, 9, 9, same(3, groups=32)),
    "regnet": (2, 72, 72, 13, 12, same(3, 2, groups=3)),
    "ragged-groups-in-slices": (1, 214, 22, 5, 5, same(5, groups=2)),
    "groups-in-several-passes": (1, 187, 85, 4, 7, same(3, groups=17)),
    "1x1-groups-read-in-place": (3, 96, 48, 21, 20, same(1, groups=3)),
    "strided-1x1-groups": (2, 32, 24, 9, 10, same(1, 2, groups=2)),
    "many-boxes": (2, 5, 9, 70, 45, same(5, dilation=2)),
    "many-columns": (1, 20, 210, 5, 6, same(5, dilation=2)),
    "lattices-of-one-or-two": (2, 16, 16, 7, 9, same(3, dilation=6)),
    "dilation-shares-the-stride": (2, 8, 12, 21, 18, same(3, 2, dilation=4)),
    "dilation-against-the-stride": (2, 8, 12, 21, 18, same(3, 2, dilation=3)),
}


@every_cpu
@two_types
@pytest.mark.parametrize("name", [*DENSE, *OTHERS])
def test_each_kind_of_shape_slides_and_is_right(backend, threads, name, dtype):
    threads(2)
    case = (DENSE | OTHERS)[name]
    assert "sliding" in plans_of(backend, case, dtype)[0]
    assert "sliding" in plans_of(backend, case, dtype, backward=True)[0]
    check_conv(backend, case, dtype)
    check_conv_grad(backend, case, dtype, "relu")


@every_cpu
@pytest.mark.parametrize(
    ("size", "padding", "dilation"),
    [((16, 24), (2, 2), (2, 2)), ((23, 19), (3, 1), (3, 1)), ((39, 35), (0, 7), (4, 5))],
    ids=str,
)
def test_a_dilated_3x3_filter_goes_to_winograd(backend, threads, size, padding, dilation):
    threads(3)
    case = (2, 80, 64, *size, Window((3, 3), (1, 1), padding, dilation))
    names = plans_of(backend, case, torch.float32) + plans_of(backend, case, torch.float32, True)
    assert "".join(names).count("winograd") == 3, names
    check_conv(backend, case, torch.float32)
    check_conv_grad(backend, case, torch.float32, "relu")


@every_cpu
@pytest.mark.parametrize(
    "window", [same(3, 1, 9), same(3, 1, 8), same(5, 2, 5), same(3, 2, 12, groups=2)], ids=str
)
def test_taps_past_the_image_add_nothing_and_get_no_gradient(backend, window):
    case = (2, 40, 16, 7, 9, window)
    check_conv(backend, case, torch.float32)
    check_conv_grad(backend, case, torch.float32, "relu")


@every_cpu
@pytest.mark.parametrize("seed", range(40))
def test_random_groups_and_dilation_match_float64(backend, threads, seed):
    rng = random.Random(seed)

    def pair(least, most):
        return rng.randint(least, most), rng.randint(least, most)

    groups, dtype = rng.choice([1, 2, 5]), DTYPES[seed % 3]
    dilation = pair(2, 4) if groups == 1 else pair(1, 2)
    window = Window(
        (rng.randint(2, 4), rng.randint(1, 4)), pair(1, 3), pair(0, 4), dilation, groups
    )
    channels = [groups * count for count in pair(2, 19)]
    case, layout = (
        (rng.randint(1, 4), *channels, *pair(13, 24), window),
        rng.choice(["last", "sliced"]),
    )
    threads(rng.choice([1, 3, 16]))
    check_conv(backend, case, dtype, layout)
    check_conv_grad(backend, case, dtype, rng.choice(GATES), layout)


@every_cpu
@two_types
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("window", [same(3, groups=3), same(3, 2, 2), same(1, groups=3)], ids=str)
def test_a_bad_value_spoils_its_own_windows_and_group_alone(backend, window, value, dtype):
    x = make((2, 15, 9, 9), dtype, "cpu")
    x[1, 5, 4, 4] = value
    weight = torch.randn(18, 15 // window.groups, *window.kernel).to(dtype)
    out, weight_grad = ops.new_image(x, 18, window.output_size(9, 9)), torch.empty_like(weight)
    ops.conv(Operand(x), weight, window, out)
    exact = torch.conv2d(x.double(), weight.double(), None, *window[1:])
    assert torch.equal(out.isfinite(), exact.isfinite())
    grad = make(out.shape, dtype, "cpu")
    ops.conv_grad(Gradient(grad), Operand(x), weight, window, Gate(), None, weight_grad)
    exact = torch.nn.grad.conv2d_weight(x.double(), weight.shape, grad.double(), *window[1:])
    assert torch.equal(weight_grad.isfinite(), exact.isfinite())


def test_a_long_weight_gradient_keeps_its_accuracy():
    window, weight_grad = same(3, dilation=2), torch.empty(2, 2, 3, 3)
    x, grad = (make((4, 2, 500, 500), torch.float32, "cpu") + 1 for _ in range(2))
    ops.conv_grad(Gradient(grad), Operand(x), weight_grad + 0, window, Gate(), None, weight_grad)
    exact = torch.nn.grad.conv2d_weight(x.double(), (2, 2, 3, 3), grad.double(), *window[1:])
    assert_within(weight_grad, exact, 1e-5)


@pytest.mark.parametrize("options", [{"groups": 4}, {"dilation": 2}], ids=str)
def test_layers_train_and_fold_without_stock_kernels(hardware, options):
    layer, x = trained(ConvBNReLU2d(16, 32, 3, padding=1, **options)), torch.randn(2, 16, 9, 9)
    check(hardware, layer, x)
    assert stock_kernels(layer, x) == 0
    folded = pykernels.fold(layer.eval())
    torch.testing.assert_close(folded(x), twin(layer)(x))
    assert stock_kernels(folded, x) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 3}, "groups must divide"),
        ({"groups": 0}, "groups must divide"),
        ({"groups": 4}, "weight"),
        ({"dilation": (0, 1)}, "dilation must be from 1"),
        ({"dilation": (2,)}, "dilation must have two values"),
        ({"dilation": (3, 1)}, "larger than the padded input"),
    ],
    ids=str,
)
def test_the_op_refuses_wrong_groups_and_dilation(options, message):
    x, out = (make((1, 8, size, size), torch.float32, "cpu") for size in (5, 3))
    with pytest.raises(RuntimeError, match=message):
        ops.conv(Operand(x), torch.randn(8, 8, 3, 3), Window((3, 3), **options), out)


@every_cpu
@pytest.mark.parametrize("channels", [(3, 5), (200, 136)], ids=str)
def test_a_pixel_that_no_window_meets_gets_no_gradient(backend, channels):
    case = (2, *channels, 1, 1, Window((1, 1), (2, 2), (1, 1)))
    check_conv_grad(backend, case, torch.float32, "addend")
