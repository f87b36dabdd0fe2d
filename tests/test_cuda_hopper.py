"""The sm_90a kernels in the simulator, on a device with an H100's shared memory."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from pykernels import ops
from pykernels.bench import shapes
from pykernels.specs import Gate, Gradient, Operand, Window
from tests import primitives
from tests.primitives import (
    GATES,
    case_of,
    check_conv,
    check_conv_grad,
    check_moments,
    make,
    plans_of,
)
from tests.simulator import H100
from tests.test_cuda_kernels import SAME_3X3, check_both_directions, launched_since

pytestmark = pytest.mark.parametrize("backend", ["simulator"], indirect=True)

HALVES = [torch.bfloat16, torch.float16]
POINTWISE, HALVING_3X3 = Window((1, 1)), Window((3, 3), (2, 2), (1, 1))

# As primitives.CONVS. Between them they take every tile, and no size fills its last one.
CONVS = {
    "1x1-wide": (3, 104, 120, 7, 9, POINTWISE),
    "1x1-narrow": (2, 56, 40, 9, 11, POINTWISE),
    "1x1-many-tiles": (2, 24, 19, 23, 21, POINTWISE),
    "1x1-four-blocks-wide": (1, 232, 72, 5, 29, POINTWISE),
    "1x1-four-blocks-narrow": (1, 200, 40, 7, 19, POINTWISE),
    "halo-narrow": (2, 72, 40, 9, 11, SAME_3X3),
    "halo-growth": (2, 40, 24, 7, 13, SAME_3X3),
}
SPECIAL_CONVS = {
    "streamed-weights": (3, 136, 104, 9, 11, SAME_3X3),
    "streamed-weights-in-phases": (5, 104, 168, 10, 12, HALVING_3X3),
    "two-boxes": (1, 16, 24, 4, 90, SAME_3X3),
    "two-tensors-do-not-fit": (1, 72, 16, 3, 150, SAME_3X3),
    "planes": (3, 72, 40, 12, 14, HALVING_3X3),
    "planes-of-one-axis": (2, 24, 24, 9, 22, Window((3, 5), (1, 2), (1, 2))),
    "one-plane-and-empty-phases": (3, 72, 80, 18, 12, Window((1, 1), (2, 2))),
    "one-tap-phases": (2, 136, 16, 10, 8, Window((2, 2), (2, 2))),
    "several-tiles-of-taps": (2, 16, 16, 8, 9, Window((5, 5), (1, 1), (2, 2))),
    "taps-past-the-image": (9, 16, 16, 1, 2, Window((1, 15), (1, 1), (0, 7))),
    "ragged-channels": (3, 67, 35, 7, 13, SAME_3X3),
}


@pytest.fixture
def hopper(gpu):
    gpu.capability, gpu.shared_memory_limit = H100.capability, H100.shared_memory_limit
    return gpu


def wgmma_kernels(names):
    return {name for name in names if "wgmma" in name}


@pytest.mark.parametrize("reverse", [False, True], ids=["first-warp-first", "last-warp-first"])
def test_every_kernel_runs_and_is_right(backend, hopper, reverse):
    hopper.reverse, before = reverse, hopper.launched()
    gates = itertools.cycle(GATES[::-1] if reverse else GATES)
    for dtype, case in itertools.product(HALVES, CONVS.values()):
        check_both_directions(backend, case, dtype, next(gates))
    assert wgmma_kernels(launched_since(hopper, before)) == wgmma_kernels(hopper.kernels())


@pytest.mark.parametrize(
    ("reverse", "multiprocessors", "kind"), [(False, 1, "relu"), (True, 3, "block-end")]
)
@pytest.mark.parametrize("name", SPECIAL_CONVS)
def test_every_use_of_shared_memory_is_right(backend, hopper, name, reverse, multiprocessors, kind):
    hopper.reverse, hopper.multiprocessors = reverse, multiprocessors
    case = SPECIAL_CONVS[name]
    for backward in (False, True):
        assert plans_of(backend, case, torch.bfloat16, backward)[0].startswith("wgmma")
    check_both_directions(backend, case, torch.bfloat16, kind)


@pytest.mark.parametrize(
    ("case", "reverse", "multiprocessors"),
    [
        (SPECIAL_CONVS["streamed-weights"], False, 1),  # three tiles
        (SPECIAL_CONVS["streamed-weights"], True, 2),  # a block of two, and a block of one
        (SPECIAL_CONVS["streamed-weights-in-phases"], True, 1),
        ((2, 648, 648, 9, 9, POINTWISE), False, 1),
    ],
)
def test_one_stream_of_weights_serves_both_warpgroups(
    backend, hopper, case, reverse, multiprocessors
):
    hopper.reverse, hopper.multiprocessors, dtype = reverse, multiprocessors, torch.bfloat16
    for backward in (False, True):
        assert "one stream" in plans_of(backend, case, dtype, backward)[1]
    check_conv(backend, case, dtype, plan=1)
    check_conv_grad(backend, case, dtype, "relu", plan=1)


def test_one_stream_copies_the_weights_half_as_often(backend, hopper):
    x, weight = make((1, 128, 16, 16), torch.bfloat16, "cpu"), torch.randn(128, 128, 3, 3)

    def copied(plan):
        hopper.reset_counters()
        ops.conv(Operand(x), weight, SAME_3X3, torch.empty_like(x), plan=plan)
        counters = [hopper.counters(name, "cp.async.bulk.shared") for name in hopper.launched()]
        return sum(counter.global_bytes for counter in counters)

    assert (copied(0), copied(1)) == (4 * weight.numel(), 2 * weight.numel())


@pytest.mark.parametrize("kind", [*GATES, "addend", "relu-addend", "sums"])
def test_whole_tiles_are_right_with_every_form_of_gate(backend, hopper, kind):
    for channels in (24, 56, 104):
        check_conv_grad(backend, (2, channels, 16, 13, 15, POINTWISE), torch.bfloat16, kind)


@pytest.mark.parametrize("seed", range(12))
def test_random_convs_are_right_on_every_candidate(backend, hopper, seed):
    pick = random.Random(seed).choice
    hopper.reverse, hopper.multiprocessors = pick([False, True]), pick([1, 2, 5, 132])
    kernel, stride = (pick([1, 3, 3]), pick([1, 3, 5])), (pick([1, 1, 2]), pick([1, 1, 2]))
    window = Window(kernel, stride, (kernel[0] // 2, kernel[1] // 2))
    channels = [pick([9, 16, 32, 40, 72]) for _ in range(2)]
    case = (pick([1, 2, 3]), *channels, *(step * pick(range(2, 12)) for step in stride), window)
    dtype, layout = pick(HALVES), pick(["last", "aligned-slice", "sliced"])
    for plan in range(len(plans_of(backend, case, dtype))):
        check_conv(backend, case, dtype, layout, plan=plan)
    for plan in range(len(plans_of(backend, case, dtype, True))):
        check_conv_grad(backend, case, dtype, pick(GATES), layout, plan=plan)


@pytest.mark.parametrize("model", ["resnet50", "densenet121"])
def test_real_layers_default_to_wgmma_and_can_fall_back_on_mma(backend, hopper, model):
    hopper.multiprocessors = H100.multiprocessors
    others = []
    for shape, backward in itertools.product(shapes.convs_of(model), [False, True]):
        names = plans_of(backend, case_of(shape, 256), torch.bfloat16, backward)
        assert 2 <= len(set(names)) == len(names) <= 5
        assert "wgmma" not in names[-1]
        if not shape.reads_the_image and names[0].count("wgmma") != 1 + backward:
            others.append((str(shape), backward))
    # Its four planes leave no room for three stages of the weight gradient.
    assert others == [("3x3s2-128to128-at56", True)] * (model == "resnet50")


@pytest.mark.parametrize(("dtype", "capability"), [(torch.float32, 90), (torch.bfloat16, 100)])
def test_other_types_and_devices_get_no_wgmma(backend, hopper, dtype, capability):
    hopper.capability = capability
    for backward in (False, True):
        assert "wgmma" not in str(plans_of(backend, CONVS["halo-narrow"], dtype, backward))


@pytest.mark.parametrize("shape", shapes.CONVS[1:], ids=str)
def test_real_layers_avoid_bank_conflicts_and_fill_their_sectors(backend, hopper, shape):
    """A tile of pixels and a few more, with up to two tiles of channels."""
    _, in_channels, out_channels, _, width, window = case_of(shape, 1)
    most = 256 if shape.kernel == 1 else 128
    rows = shape.stride * (128 * shape.stride // width + 1)
    case = (1, min(in_channels, most), min(out_channels, most), rows, width, window)
    before = hopper.launched()
    check_both_directions(backend, case, torch.bfloat16, "block-end")
    kernels = wgmma_kernels(launched_since(hopper, before))
    assert len(kernels) >= 3
    for kernel in kernels:
        assert hopper.counters(kernel, "ldmatrix").shared_passes
        assert hopper.counters(kernel, ("ldmatrix", "ld.", "st.")).bank_conflicts == 0, kernel
        assert hopper.counters(kernel, "cp.async.bulk").sector_use == 1, kernel
        assert hopper.counters(kernel, ("cp.async.bulk", "st.global")).sector_use >= 0.9, kernel


@pytest.mark.parametrize("window", [POINTWISE, SAME_3X3, HALVING_3X3], ids=["1x1", "3x3", "planes"])
def test_a_nan_reaches_exactly_the_windows_over_it(backend, hopper, window):
    x = make((2, 16, 12, 14), torch.bfloat16, "cpu")
    x[0, 0, 11, 0] = x[1, 2, 0, 13] = x[1, 3, 11, 13] = torch.nan
    weight = torch.randn(8, 16, *window.kernel).bfloat16()
    out = make((2, 8, *window.output_size(12, 14)), x.dtype, "cpu")
    ops.conv(Operand(x, None, True), weight, window, out, relu=True)
    inputs = (x.double(), weight.double().requires_grad_())
    exact = F.conv2d(*inputs, None, *window[1:])
    assert torch.equal(out.isnan(), exact.isnan())

    grad, weight_grad = torch.randn_like(out), torch.empty_like(weight)
    ops.conv_grad(Gradient(grad), Operand(x), weight, window, Gate(), None, weight_grad)
    (exact_grad,) = torch.autograd.grad(exact, inputs[1], grad.double())
    assert torch.equal(weight_grad.isnan(), exact_grad.isnan())


def test_moments_survive_offsets_outliers_and_constants(backend, hopper):
    x = make((3, 16, 20, 21), torch.float16, "cpu")
    x[:, 0] += 1000
    x[0, 1, 0, 0] = 6e4  # the first value, where a pivot starts
    x[:, 2] = 0.1
    out, moments = torch.empty_like(x), torch.empty(2, 16)
    ops.conv(Operand(x), torch.eye(16)[:, :, None, None], POINTWISE, out, moments)
    check_moments(moments, x)
    assert moments[:, 2].tolist() == [x[0, 2, 0, 0].item(), 0]


def test_a_thread_without_a_context_can_start_with_a_tensor_map(backend, hopper):
    """As a thread of autograd does. The simulator also refuses to replace a current context."""
    x = make((2, 16, 4, 4), torch.bfloat16, "cpu")
    grads = torch.empty(2, 16, 16, 1, 1)

    def weight_grad(out):
        ops.conv_grad(Gradient(x), Operand(x), out, POINTWISE, Gate(), None, out)

    with ThreadPoolExecutor(1) as thread:
        list(thread.map(weight_grad, grads))
    exact = torch.einsum("nkhw,nchw->kc", x.float(), x.float())
    torch.testing.assert_close(grads.squeeze(), exact.expand(2, -1, -1))


def test_offsets_past_32_bits_do_not_wrap(backend, hopper, monkeypatch):
    monkeypatch.setattr(primitives, "make", primitives.make_far_apart)
    check_both_directions(backend, (2, 16, 16, 4, 4, SAME_3X3), torch.bfloat16)
    check_both_directions(backend, (2, 16, 16, 4, 4, HALVING_3X3), torch.bfloat16)


@pytest.mark.parametrize("setting", ["PYKERNELS_HOPPER=0", "CUDA_FORCE_PTX_JIT=1"])
def test_they_can_be_switched_off(backend, hopper, monkeypatch, setting):
    problem = make((2, 64, 8, 8), torch.bfloat16, "cpu"), torch.empty(64, 64, 1, 1), POINTWISE
    assert "wgmma" in ops.conv_plans(*problem)[0]
    monkeypatch.setenv(*setting.split("="))
    assert not any("wgmma" in name for name in ops.conv_plans(*problem))
