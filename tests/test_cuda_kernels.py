"""What is particular to the CUDA kernels, in the simulator: each plan, and how memory is used.

The device is an sm_86; test_cuda_hopper.py has the kernels for sm_90a.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

from pykernels import ops
from pykernels.specs import Gate, Gradient, Operand, Window
from tests import primitives, test_primitives
from tests import test_nonlinear as nonlinear
from tests.accuracy import DTYPES, to_tf32
from tests.primitives import check_conv, check_conv_grad, check_moments, make
from tests.stock import dtypes

pytestmark = pytest.mark.parametrize("backend", ["simulator"], indirect=True)


SAME_3X3 = Window((3, 3), (1, 1), (1, 1))
STEM = Window((7, 7), (2, 2), (3, 3))

# As primitives.CONVS. On one multiprocessor, more than 64 channels give wide tiles.
CONVS = {
    "1x1-wide": (3, 104, 120, 7, 9, Window((1, 1))),
    "1x1-narrow-many-tiles": (2, 40, 24, 23, 21, Window((1, 1))),
    "halo-wide": (2, 72, 72, 9, 11, SAME_3X3),
    "halo-narrow": (1, 40, 48, 5, 37, SAME_3X3),
    "one-tap-phases": (2, 136, 16, 10, 8, Window((2, 2), (2, 2))),
    "halo-5x3": (2, 16, 16, 6, 7, Window((5, 3), (1, 1), (2, 1))),
    "halo-phases": (3, 24, 136, 12, 10, Window((3, 3), (2, 2), (1, 1))),
    "gathered-wide": (2, 72, 80, 11, 9, Window((3, 3), (2, 2), (1, 1))),
    "gathered-narrow": (2, 24, 16, 9, 12, Window((2, 2), (1, 1), (1, 0))),
    "rows-too-long-for-a-halo": (1, 16, 8, 2, 500, SAME_3X3),
    "nine-phases": (2, 16, 16, 10, 11, Window((4, 2), (3, 3), (1, 0))),
    "stem": (1, 3, 40, 21, 26, STEM),
}
# Folded planes that end inside a fold, with and without chunks; then several strips of columns.
POINTWISE_SHAPES = [(2, 3, 20, 18), (2, 2, 17, 19), (3, 40, 7, 7), (70, 264, 1, 1)]
POOLS = [
    ((2, 16, 9, 8), "last", Window((3, 3), (2, 2), (1, 1)), False),
    ((1, 5, 8, 9), "sliced", Window((5, 4), (1, 2), (2, 1)), False),
]
RESNET_CONVS = {
    "stem": (1, 3, 64, 32, 64, STEM),
    "widening": (1, 64, 256, 14, 14, Window((1, 1))),
    "narrowing": (1, 256, 64, 14, 14, Window((1, 1))),
    "3x3": (1, 64, 64, 4, 56, SAME_3X3),
    "3x3-wide": (3, 128, 128, 7, 7, SAME_3X3),
    "3x3-stride-2": (1, 128, 128, 14, 14, Window((3, 3), (2, 2), (1, 1))),
    "projection": (1, 128, 256, 14, 14, Window((1, 1), (2, 2))),
}


def launched_since(gpu, before):
    return {name for name, count in gpu.launched().items() if count > before.get(name, 0)}


def check_both_directions(backend, case, dtype, kind="relu"):
    check_conv(backend, case, dtype)
    check_conv_grad(backend, case, dtype, kind)


def check_channel_steps():
    moments, weight, bias = torch.rand(2, 300) + 0.5, torch.randn(300), torch.randn(300)
    mean, var, batches = torch.zeros(300), torch.ones(300), torch.tensor(3)
    affine, slopes, sums = torch.empty(4, 300), torch.empty(4, 300), torch.randn(4, 300)
    torch.ops.pykernels.batch_affine(
        moments, 10, weight, bias, None, mean, var, batches, None, 0.0, affine
    )
    torch.testing.assert_close(affine[ops.SCALE], weight * moments[ops.VARIANCE].rsqrt())
    torch.testing.assert_close(mean, moments[ops.MEAN] / 4)
    assert batches == 4
    grads = ops.affine_grad(affine, sums, 10, True, (weight, bias, None), slopes)
    torch.testing.assert_close(grads[0], sums[ops.SCALE] * affine[ops.INVERSE_STD])
    torch.testing.assert_close(slopes[ops.OFFSET], -affine[ops.SCALE] * sums[ops.SHIFT] / 10)


@pytest.mark.parametrize("reverse", [False, True], ids=["first-warp-first", "last-warp-first"])
def test_every_kernel_runs_and_is_right(backend, gpu, reverse):
    gpu.reverse, before = reverse, gpu.launched()
    check_channel_steps()
    gates = itertools.cycle(["relu", "block-end", "accumulate", "relu", "open"])
    for dtype in DTYPES:
        for shape, layout in itertools.product(POINTWISE_SHAPES, ["last", "planar"]):
            test_primitives.test_pointwise_ops_match_their_formulas(backend, shape, layout, dtype)
            test_primitives.test_transposition_goes_both_ways(backend, shape, dtype)
            nonlinear.test_ops_match_their_formulas(backend, shape[1], layout, dtype)
        for layout in ("last", "sliced"):
            test_primitives.test_centering_stores_the_activation_and_finds_its_mean(
                backend, layout, dtype
            )
        test_primitives.test_widening_algebra_matches_its_formulas(backend, 13, 37, 0.25, dtype)
        for pool in POOLS:
            test_primitives.test_pools_match_torch(backend, *pool, next(gates), dtype)
        for case in CONVS.values():
            check_both_directions(backend, case, dtype, next(gates))
    assert launched_since(gpu, before) == {name for name in gpu.kernels() if "wgmma" not in name}


@pytest.mark.parametrize("multiprocessors", [1, 132])
@pytest.mark.parametrize("name", CONVS | primitives.CONVS)
def test_convs_are_right_with_both_prologues_fused(backend, gpu, name, multiprocessors):
    gpu.multiprocessors, gpu.shared_memory_limit = multiprocessors, 227 << 10
    check_both_directions(backend, (CONVS | primitives.CONVS)[name], torch.bfloat16)


def test_many_splits_of_a_weight_gradient_add_up(backend, gpu):
    gpu.multiprocessors = 132
    check_conv_grad(backend, (4, 16, 8, 50, 50, Window((1, 1))), torch.bfloat16, "open")


@pytest.mark.parametrize("name", ["widening", "narrowing", "projection"])
def test_1x1_convs_make_no_pass_of_their_own_over_activations(backend, gpu, name):
    before = gpu.launched()
    check_both_directions(backend, RESNET_CONVS[name], torch.bfloat16)
    assert not [name for name in launched_since(gpu, before) if "sweep" in name or "fold" in name]


@dtypes
@pytest.mark.parametrize("name", RESNET_CONVS)
def test_resnet_convs_avoid_bank_conflicts_and_fill_their_sectors(backend, gpu, name, dtype):
    before = gpu.launched()
    check_both_directions(backend, RESNET_CONVS[name], dtype)
    products = ("direct_kernel", "weight_grad_kernel")
    kernels = [name for name in launched_since(gpu, before) if any(map(name.count, products))]
    assert kernels
    for kernel in kernels:
        assert gpu.counters(kernel, "ldmatrix").shared_passes or dtype == torch.float32
        assert gpu.counters(kernel).bank_conflicts == 0, kernel
        assert gpu.counters(kernel, ("cp.async", "st.global")).sector_use >= 0.9, kernel


@pytest.mark.parametrize("layout", ["last", "planar"])
@pytest.mark.parametrize("shape", [(2, 64, 56, 56), (64, 64, 14, 14), (64, 256, 7, 7)], ids=str)
def test_batch_norm_moves_whole_chunks_and_fills_its_sectors(backend, gpu, shape, layout):
    x, before = make(shape, torch.bfloat16, "cpu", layout), gpu.launched()
    ops.activate(x, None, x, None, True)
    ops.in_layout(x, torch.channels_last if layout == "planar" else torch.contiguous_format)
    for kernel in launched_since(gpu, before):
        traffic = gpu.counters(kernel, ("ld.global", "st.global"))
        assert traffic == gpu.counters(kernel, ("ld.global.v4", "st.global.v4")), kernel
        assert traffic.sector_use >= 0.9, kernel


@pytest.mark.parametrize("layout", ["last", "planar"])
@pytest.mark.parametrize("shape", [(3, 8, 5, 3), (4, 4, 128, 160)], ids=str)
def test_moments_survive_offsets_outliers_and_constants(backend, gpu, shape, layout):
    x = make(shape, torch.float32, "cpu", layout)
    x[:, 0] += 1e4
    x[0, 1, 0, 0] = 1e6  # the first value, where a pivot starts
    x[:, 2] = 0.1
    moments = torch.empty(2, shape[1])
    ops.moments(x, moments)
    check_moments(moments, x)
    assert moments[:, 2].tolist() == [x[0, 2, 0, 0].item(), 0]

    identity = torch.eye(shape[1])[:, :, None, None]
    out = make(shape, torch.float32, "cpu")
    ops.conv(Operand(ops.in_layout(x)), identity, Window((1, 1)), out, moments)
    check_moments(moments, out)


def test_fp32_operands_are_rounded_to_tf32_and_not_truncated(backend, gpu):
    x, weight = make((1, 8, 1, 1), torch.float32, "cpu"), torch.randn(8).diag()[:, :, None, None]
    grad, out, weight_grad = torch.randn_like(x), torch.empty_like(x), torch.empty_like(weight)
    ops.conv(Operand(x), weight, Window((1, 1)), out)
    assert torch.equal(out, F.conv2d(to_tf32(x), to_tf32(weight)))
    ops.conv_grad(Gradient(grad), Operand(x), weight, Window((1, 1)), Gate(), None, weight_grad)
    assert torch.equal(weight_grad.squeeze(), to_tf32(grad).flatten().outer(to_tf32(x).flatten()))


@dtypes
@pytest.mark.parametrize(("channels", "window"), [(3, STEM), (16, SAME_3X3), (13, SAME_3X3)])
def test_a_nan_reaches_exactly_the_windows_over_it(backend, gpu, channels, window, dtype):
    x = make((2, channels, 12, 14), dtype, "cpu")
    x[0, 0, 11, 0] = x[1, 2, 0, 8] = torch.nan
    weight = torch.randn(8, channels, *window.kernel).to(dtype)
    out = make((2, 8, *window.output_size(12, 14)), dtype, "cpu")
    ops.conv(Operand(x, None, True), weight, window, out, relu=True)
    assert torch.equal(
        out.isnan(), F.conv2d(x.double(), weight.double(), None, *window[1:]).isnan()
    )


def test_offsets_past_32_bits_do_not_wrap(backend, gpu, monkeypatch):
    monkeypatch.setattr(primitives, "make", primitives.make_far_apart)
    check_both_directions(backend, (2, 16, 16, 3, 3, SAME_3X3), torch.bfloat16)
    test_primitives.test_pointwise_ops_match_their_formulas(
        backend, (2, 8, 3, 3), "last", torch.bfloat16
    )
