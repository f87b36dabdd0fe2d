"""Each op against its formula in float64, on every backend."""

import pytest
import torch
import torch.nn.functional as F

from pykernels import ops
from pykernels.specs import Norm, Operand, Statistics, Window
from tests.accuracy import DTYPES, assert_within, rounding_bound
from tests.primitives import (
    CONVS,
    GATES,
    check_conv,
    check_conv_grad,
    check_gate,
    check_moments,
    make,
    make_gate,
    make_table,
    norm_gradient,
    normalized,
    plans_of,
    product_bound,
)
from tests.stock import dtypes

POINTWISE_SHAPES = [(3, 16, 8, 8), (2, 65, 7, 7), (5, 3, 9, 4), (37, 24, 1, 1), (2, 1, 50, 50)]
POINTWISE_SHAPES += [(3, channels, 5, 7) for channels in (2, 4, 8)]  # pixels fill a whole vector


@dtypes
@pytest.mark.parametrize("layout", ["last", "planar", "sliced", "planar-sliced"])
@pytest.mark.parametrize("shape", POINTWISE_SHAPES, ids=str)
def test_pointwise_ops_match_their_formulas(backend, shape, layout, dtype):
    def like():
        return make(shape, dtype, backend.device, layout)

    x, other, out, bound = like(), like(), like(), rounding_bound(dtype)
    first, second = (make_table(shape[1], backend.device, layout) for _ in range(2))

    moments = make_table(shape[1], backend.device)[:2]
    ops.moments(x, moments)
    check_moments(moments, x)

    torch.ops.pykernels.activate(x, first, other, second, True, out)
    assert_within(out, (normalized(x, first) + normalized(other, second)).relu(), bound)
    torch.ops.pykernels.activate(x, first, None, None, False, out)
    assert_within(out, normalized(x, first), bound)

    torch.ops.pykernels.norm_grad(other, x, first, second, out)
    assert_within(out, norm_gradient(other * (normalized(x, second) > 0), x, first), bound)
    torch.ops.pykernels.norm_grad(other, None, first, None, out)
    assert_within(out, norm_gradient(other, None, first), bound)

    for kind in GATES:
        gate, before = make_gate(kind, like), out.clone()
        ops.gate(x, gate, out)
        check_gate(gate, x.double(), before, out, bound)
    gate = make_gate("relu", like)
    ops.gate(x, gate, None)
    check_gate(gate, x.double(), None, None, bound)


@dtypes
@pytest.mark.parametrize(
    "shape", [(2, 3, 9, 11), (3, 70, 13, 7), (2, 64, 8, 8), (2, 131, 17, 11)], ids=str
)
def test_transposition_goes_both_ways(backend, shape, dtype):
    x = make(shape, dtype, backend.device, "planar")
    last = ops.in_layout(x, torch.channels_last)
    assert last.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(last, x)
    back = ops.in_layout(last, torch.contiguous_format)
    assert back.is_contiguous()
    assert torch.equal(back, x)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_sixteen_bit_values_convert_and_round_as_in_torch(backend, dtype):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 16)
    x = every_value.to(backend.device)
    for scale in (1.0, 1.5, 2.0**-9, 300.0):
        affine = torch.tensor([[0.0], [scale], [0.0], [1.0]]).repeat(1, 16).to(backend.device)
        expected = (x.float() * scale).to(dtype)
        torch.testing.assert_close(
            ops.activate(x, affine), expected, rtol=0, atol=0, equal_nan=True
        )


@dtypes
@pytest.mark.parametrize("kind", GATES)
@pytest.mark.parametrize(
    ("shape", "layout", "window", "average"),
    [
        ((2, 16, 12, 11), "last", Window((3, 3), (2, 2), (1, 1)), False),
        ((2, 13, 9, 20), "sliced", Window((2, 3), (3, 1), (1, 0)), False),
        ((2, 24, 7, 9), "aligned-slice", Window((2, 2), (2, 2)), True),
    ],
    ids=["stem", "ragged", "average"],
)
def test_pools_match_torch(backend, shape, layout, window, average, kind, dtype):
    def like():
        return make(shape, dtype, backend.device, layout)

    operand, bound = (
        Operand(like(), make_table(shape[1], backend.device), True),
        rounding_bound(dtype),
    )
    out, winners = ops.pool(operand, window, average, keep_winners=not average)
    a = normalized(*operand).requires_grad_()
    exact = (F.avg_pool2d if average else F.max_pool2d)(a, *window[:3])
    assert_within(out, exact, bound)

    grad, gate, input_grad = make(out.shape, dtype, backend.device), make_gate(kind, like), like()
    before = input_grad.clone()
    ops.pool_grad(grad, winners, window, gate, input_grad)
    check_gate(gate, torch.autograd.grad(exact, a, grad.double())[0], before, input_grad, bound)


@dtypes
@pytest.mark.parametrize("name", CONVS)
def test_conv_matches_float64(backend, name, dtype):
    check_conv(backend, CONVS[name], dtype)


@pytest.mark.parametrize(
    ("dtype", "kind"),
    [(torch.float32, kind) for kind in GATES]
    + [(torch.bfloat16, "relu"), (torch.float16, "block-end")],
    ids=str,
)
@pytest.mark.parametrize("name", CONVS)
def test_conv_gradients_match_float64(backend, name, dtype, kind):
    check_conv_grad(backend, CONVS[name], dtype, kind)


@pytest.mark.parametrize("layout", ["sliced", "aligned-slice"])
@pytest.mark.parametrize("name", ["1x1", "3x3", "3x3-stride-2", "stem"])
def test_convs_read_and_write_channel_slices_with_fp32_weights(backend, name, layout):
    check_conv(backend, CONVS[name], torch.bfloat16, layout, torch.float32)
    check_conv_grad(backend, CONVS[name], torch.bfloat16, "accumulate", layout, torch.float32)


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_every_candidate_plan_is_right_and_no_other_is_accepted(backend, backward):
    case, dtype = CONVS["3x3-stride-2"], torch.bfloat16
    names = plans_of(backend, case, dtype, backward)
    assert 1 <= len(set(names)) == len(names) <= 5

    def check(plan):
        if backward:
            check_conv_grad(backend, case, dtype, "relu", plan=plan)
        else:
            check_conv(backend, case, dtype, plan=plan)

    for plan in range(len(names)):
        check(plan)
    for plan in (-1, len(names)):
        with pytest.raises(RuntimeError, match=f"plan must be from 0 to {len(names) - 1} "):
            check(plan)


@dtypes
@pytest.mark.parametrize("layout", ["last", "sliced"])
def test_centering_stores_the_activation_and_finds_its_mean(backend, layout, dtype):
    x = make((3, 24, 5, 7), dtype, backend.device, layout)
    operand = Operand(x, make_table(24, backend.device), True)
    a, centering, _ = ops.center(operand)
    assert_within(a, normalized(*operand), rounding_bound(dtype))
    assert_within(centering[ops.CENTER], a.double().mean((0, 2, 3)), 1e-6)
    assert torch.equal(centering[1:], ops.identity_table(x, 24)[1:])
    assert ops.center(Operand(x)).x is x


@dtypes
@pytest.mark.parametrize(("rows", "columns", "momentum"), [(7, 3, 0.25), (270, 261, None)])
def test_widening_algebra_matches_its_formulas(backend, rows, columns, momentum, dtype):
    def new(*shape):
        return torch.randn(shape, device=backend.device)

    x, centering = new(5, columns, 2, 3).to(dtype), make_table(columns, backend.device)
    weight, gamma, beta, factor = new(rows, columns, 1, 1), new(rows), new(rows), new(9, columns)
    gram, count, mu = factor.T @ factor, 30, centering[ops.CENTER].double()
    mean, var, batches = new(rows).zero_(), new(rows).zero_(), torch.tensor(3).to(backend.device)
    norm = Norm(gamma, beta, Statistics(mean, var, batches, True, momentum, 0.5))
    affine, rounded, spread, identity = ops.widening(
        Operand(x, centering), gram, weight, norm, None
    )
    assert torch.equal(rounded, weight.to(dtype))
    assert torch.equal(identity, ops.identity_table(x, rows))
    w = rounded.flatten(1).double()
    variance = (w @ gram.double() * w).sum(1) / count
    assert_within(spread, w @ gram.double(), 1e-7)
    assert_within(mean, w @ mu / 4, 1e-6)
    assert_within(var, variance * count / (count - 1) / 4, 1e-6)
    assert_within(affine[ops.SCALE], gamma * (variance + 0.5).rsqrt(), 1e-6)
    assert batches == 4 and not affine[ops.CENTER].any()

    products, sums = new(rows, columns), make_table(rows, backend.device)
    tables, parameters = (products, spread, centering, sums, affine), (weight, gamma, beta, None)
    slopes, grads, feedback, table = ops.widening_grad(rounded, tables, count, parameters, True)
    _, slope, offset, gain = slopes.double()[:, :, None]
    products = products - sums[ops.SHIFT].double().outer(mu)
    assert_within(grads[0].flatten(1), gain * products + slope * spread, 1e-6)
    assert_within(grads[1], (products * w).sum(1) * affine[ops.INVERSE_STD], 1e-6)
    assert torch.equal(grads[2], sums[ops.SHIFT])
    feedback, bound = feedback.flatten(1).double(), product_bound(backend, dtype)
    assert_within(feedback * table[ops.SCALE, :, None], w.T @ (slope * w), bound)
    assert ((feedback.abs().amax(1) - 1).abs() < 1e-6).all()
    assert_within(table[ops.CENTER], feedback @ mu, 1e-6)
    assert_within(table[ops.SHIFT], (offset * w).sum(0), 1e-6)
