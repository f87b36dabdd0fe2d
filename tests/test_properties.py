"""Every op and layer with random shapes, strides, types, options and thread counts, against
float64 and between fences. PYKERNELS_ROUNDS=20 draws twenty times as many; 20:40 the next lot."""

import os

import pytest
import torch
import torch.nn.functional as F

from pykernels import ops, reference
from pykernels.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, ConvBNReLU2d
from pykernels.specs import Gate, Window
from tests import primitives, test_primitives
from tests.accuracy import assert_within, rounding_bound
from tests.draws import Draw
from tests.fence import Fenced
from tests.primitives import check_moments, norm_gradient, normalized, product_bound, rows
from tests.stock import Trio, arranged, trained
from tests.test_layouts import ARRANGEMENTS
from tests.test_nonlinear import FUNCTIONS

ROUNDS = range(*map(int, os.environ.get("PYKERNELS_ROUNDS", "1").split(":")))
THREADS = [1, 1, 2, 3, 3, 7, 64]


def as_image(x):
    return None if x is None else x.reshape(*x.shape[:2], -1, 1)


def assert_near(actual, exact, bound, name, usual=1.0):
    """The relative error of a few values is a matter of luck, so some of the usual size join."""
    assert actual.shape == exact.shape, name
    company = exact.new_full([16], usual)
    actual, exact = (torch.cat([x.double().flatten(), company]) for x in (actual, exact))
    assert_within(actual, exact, bound, name)


def check_gated(gate, value, before, out, bound):
    """check_gate for any rank and any number of values."""
    images = {name: as_image(getattr(gate, name)) for name in ("addend", "source", "output")}
    gate = gate._replace(**images)
    g, stored = primitives.through_gate(gate, as_image(value), as_image(before))
    if out is not None:
        assert_near(as_image(out), stored, bound, "gated gradient")
    if gate.affine_grad is not None:
        centered = gate.source.double() - rows(gate.source_affine)[ops.CENTER]
        for row, terms in ((ops.SHIFT, g), (ops.SCALE, g * centered)):
            usual = max(terms.norm().item() / 4, 1)
            assert_near(gate.affine_grad[row], terms.sum((0, 2, 3)), bound, "sums", usual)
        assert not gate.affine_grad[[ops.CENTER, ops.INVERSE_STD]].any()


def exact_operand(x, affine=None, relu=False):
    return normalized(as_image(x), affine, relu).reshape(x.shape)


def moments_and_centering(draw, scale):
    operand = draw.operand(draw.activations(scale * 3e5))
    moments = draw.output_table(operand.x.shape[1])[:2]
    ops.moments(operand.x, moments)
    check_moments(moments, as_image(operand.x))
    a, centering, _ = ops.center(operand)
    assert_near(a, exact_operand(*operand), rounding_bound(draw.dtype), "centered operand")
    assert_near(centering[ops.CENTER], as_image(a).double().mean((0, 2, 3)), 1e-6, "center")


def activation(draw, scale):
    shape = draw.activations(scale * 3e5)
    (x, affine, relu), out = draw.operand(shape), draw.output(shape)
    residual = (draw.maybe(draw.operand, shape) or (None, None))[:2]
    torch.ops.pykernels.activate(x, affine, *residual, relu, out)
    exact = exact_operand(x, affine) + (0 if residual[0] is None else exact_operand(*residual))
    assert_near(out, exact.relu() if relu else exact, rounding_bound(draw.dtype), "activation")


def gating(draw, scale):
    shape = draw.activations(scale * 3e5)
    grad, gate, before = draw.image(shape), draw.gate(shape), draw.image(shape)
    only_sums = gate.affine_grad is not None and not gate.accumulate and draw.chance(0.3)
    out = None if only_sums else draw.image(shape).copy_(before if gate.accumulate else torch.nan)
    ops.gate(grad, gate, out)
    check_gated(gate, grad.double(), before, out, rounding_bound(draw.dtype))


def norm_backward(draw, scale):
    shape = draw.activations(scale * 3e5)
    (grad, z, slopes), out = draw.gradient(shape, needs_slopes=True), draw.output(shape)
    relu_affine = None if z is None else draw.maybe(draw.table, shape[1])
    torch.ops.pykernels.norm_grad(grad, z, slopes, relu_affine, out)
    if relu_affine is not None:
        grad = grad * (exact_operand(z, relu_affine) > 0)
    exact = norm_gradient(as_image(grad), as_image(z), slopes)
    assert_near(as_image(out), exact, rounding_bound(draw.dtype), "gradient")


def nonlinearity(draw, scale):
    shape, function = draw.activations(scale * 3e5), draw.choice(FUNCTIONS)
    (x, affine, _), grad, bound = draw.operand(shape), draw.image(shape), rounding_bound(draw.dtype)
    y = exact_operand(x, affine).requires_grad_()
    exact = reference.nonlinear(y, function)
    assert_near(ops.nonlinear(x, affine, function), exact, bound, function.name)
    sums = None if affine is None else draw.maybe(draw.output_table, shape[1])
    out = ops.nonlinear_grad(grad, x, affine, function, sums)
    (exact_grad,) = torch.autograd.grad(exact, y, grad.double())
    check_gated(Gate(None, x, affine, affine_grad=sums), exact_grad, None, out, bound)


def transposition(draw, scale):
    shape = draw.activations(scale * 3e5)
    x = draw.image(shape)
    draw.planar = not draw.planar
    out = draw.output(shape)
    torch.ops.pykernels.transpose(x, out)
    assert torch.equal(out, x)


def pooling(draw, scale):
    average, bound = draw.chance(0.4), rounding_bound(draw.dtype)
    shape, window = draw.pool(scale * 2e5, average)
    operand, backward = draw.operand(shape), draw.chance(0.8)
    out, winners = ops.pool(operand, window, average, keep_winners=backward and not average)
    a = normalized(*operand).requires_grad_()
    exact = (F.avg_pool2d if average else F.max_pool2d)(a, *window[:3])
    assert_near(out, exact, bound, "pooled")
    if backward:
        grad, gate, input_grad = draw.image(out.shape), draw.gate(shape, operand), draw.image(shape)
        before = input_grad.clone()
        ops.pool_grad(grad, winners, window, gate, input_grad)
        (exact_grad,) = torch.autograd.grad(exact, a, grad.double())
        check_gated(gate, exact_grad, before, input_grad, bound)


def any_plan(draw, x, weight, window, *gradients):
    return draw.randrange(len(ops.conv_plans(x, weight, window, *gradients)))


def conv(draw, scale, depthwise=False):
    in_shape, weight_shape, out_shape, window = draw.convolution(scale * 3e8, depthwise)
    operand, out, columns = draw.operand(in_shape), draw.output(out_shape), out_shape[1]
    weight = draw.weight(weight_shape, torch.Size(weight_shape[1:]).numel())
    exact = F.conv2d(normalized(*operand), weight.double(), None, *window[1:])
    options = {}
    if not depthwise:
        options["packed"] = draw.maybe(ops.pack, operand.x, weight, window, probability=0.3)
        options["plan"] = any_plan(draw, operand.x, weight, window)
    if draw.chance(0.4):
        moments = draw.output_table(columns)[:2]
        ops.conv(operand, weight, window, out, moments, **options)
        check_moments(moments, out)
    else:
        affine, relu = draw.maybe(draw.table, columns), draw.chance()
        residual = draw.maybe(draw.image, out_shape)
        ops.conv(operand, weight, window, out, None, affine, residual, relu, **options)
        exact = normalized(exact, affine) + (0 if residual is None else residual)
        exact = exact.relu() if relu else exact
    assert_near(out, exact, product_bound(draw.backend, draw.dtype), "output")


def conv_backward(draw, scale, depthwise=False):
    in_shape, weight_shape, out_shape, window = draw.convolution(scale * 3e8, depthwise)
    operand, gradient = draw.operand(in_shape), draw.gradient(out_shape)
    weight = draw.weight(weight_shape, torch.Size(weight_shape).numel() / in_shape[1])
    wanted = draw.choice([(True, True), (True, True), (True, False), (False, True)])
    gate, before = draw.gate(in_shape, operand) if wanted[0] else Gate(), draw.image(in_shape)
    input_grad = draw.image(in_shape).copy_(before if gate.accumulate else torch.nan)
    weight_grad = draw.weight(weight_shape, 1).fill_(torch.nan)
    grads = (input_grad if wanted[0] else None, weight_grad if wanted[1] else None)
    plan = 0 if depthwise else any_plan(draw, operand.x, weight, window, *wanted)
    ops.conv_grad(gradient, operand, weight, window, gate, *grads, plan)

    weight = weight.to(torch.float64, memory_format=torch.contiguous_format)
    inputs = (normalized(*operand).requires_grad_(), weight.requires_grad_())
    z, bound = F.conv2d(*inputs, None, *window[1:]), product_bound(draw.backend, draw.dtype)
    exact = torch.autograd.grad(z, inputs, norm_gradient(*gradient))
    if wanted[0]:
        check_gated(gate, exact[0], before, input_grad, bound)
    if wanted[1]:
        assert_near(weight_grad, exact[1], bound, "weight gradient", ops.count_of(z) ** 0.5)


def depthwise(draw, scale):
    if draw.backend.has_tensor_cores:
        pytest.skip("only the CPU has depthwise kernels")
    conv(draw, scale, depthwise=True)
    conv_backward(draw, scale, depthwise=True)


def widening(draw, scale):
    sizes = (4 + draw.size(300 * scale**0.5) for _ in range(2))
    momentum = draw.choice([0.25, None])
    test_primitives.test_widening_algebra_matches_its_formulas(
        draw.backend, *sizes, momentum, draw.dtype
    )


def check_layer(draw, module, shape):
    """Through the public layers, which take any strides and choose the ops themselves."""
    module = trained(module).to(draw.dtype).train(draw.chance(0.7))
    layout, grad_layout = draw.choice(ARRANGEMENTS), draw.choice(ARRANGEMENTS)
    if "expanded" in (layout, grad_layout):  # true gradients of zero have no relative error
        module.eval()
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # it can corrupt the heap
        Trio(draw.backend, module).check(
            torch.randn(shape).to(draw.dtype),
            run=lambda module, x: module(arranged(x, layout)),
            grad_layout=grad_layout,
        )


def norm_options(draw):
    flags = {name: draw.chance(0.8) for name in ("affine", "track_running_stats")}
    return flags | {"momentum": draw.choice([0.1, 0.7, None]), "eps": draw.choice([1e-5, 0.1])}


def norm_layer(draw, scale):
    while (shape := draw.activations(scale * 3e5))[1] < 16 or shape.numel() < 16 * shape[1]:
        pass
    cls = {2: BatchNorm1d, 3: BatchNorm1d, 4: BatchNorm2d, 5: BatchNorm3d}[len(shape)]
    check_layer(draw, cls(shape[1], **norm_options(draw)), shape)


def conv_layer(draw, scale):
    groups = draw.choice([1, 1, 1, 2, 16])
    channels = [groups * draw.randint(-(-16 // groups), 48 // groups) for _ in range(2)]
    window = draw.choice([Window((1, 1)), draw.window()])
    window = window._replace(dilation=draw.choice([(1, 1), (1, 1), (2, 1)]), groups=groups)
    options = {"bias": draw.chance(), "relu": draw.chance(), **norm_options(draw)}
    module = ConvBNReLU2d(*channels, *window, **options)
    if options["bias"]:  # with a batch's own statistics, its true gradient is zero
        module[0].bias.requires_grad_(False)
    if draw.chance():
        module.to(memory_format=torch.channels_last)
    size = [2 * window.kernel[axis] + draw.randint(2, 4) * window.stride[axis] for axis in (0, 1)]
    check_layer(draw, module, (draw.randint(2, 3), channels[0], *size))


# With the number of draws in a round.
PROPERTIES = {
    moments_and_centering: 8,
    activation: 8,
    gating: 10,
    norm_backward: 8,
    nonlinearity: 6,
    transposition: 6,
    pooling: 12,
    conv: 50,
    conv_backward: 70,
    depthwise: 12,
    widening: 2,
    norm_layer: 5,
    conv_layer: 5,
}
DRAWS = [
    pytest.param(check, seed, id=f"{check.__name__}-{seed}")
    for check, count in PROPERTIES.items()
    for seed in range(count * ROUNDS.start, count * ROUNDS.stop)
]


@pytest.mark.parametrize(("check", "seed"), DRAWS)
def test_random_calls_are_right_and_keep_to_their_tensors(backend, check, seed):
    draw, is_slow = Draw(backend, f"{check.__name__} {seed}"), backend.name == "simulator"
    threads = 1 if backend.has_tensor_cores else draw.choice(THREADS)
    with Fenced(draw, threads):
        check(draw, 1 / 30 if is_slow else 1)
