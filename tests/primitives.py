"""Arguments for the ops, and checks of their results against float64."""

import torch
import torch.nn.functional as F

from pykernels import ops
from pykernels.specs import Gate, Gradient, Operand, Window
from tests.accuracy import assert_within, rounding_bound, to_tf32

TF32_BOUND = 2.0**-11

# batch, in channels, out channels, height, width, window
CONVS = {
    "1x1": (2, 64, 128, 9, 9, Window((1, 1))),
    "1x1-ragged": (3, 13, 5, 6, 7, Window((1, 1))),
    "1x1-deep": (1, 328, 72, 5, 4, Window((1, 1))),
    "1x1-stride-2": (2, 32, 40, 9, 10, Window((1, 1), (2, 2))),
    "1x1-padded": (2, 8, 16, 4, 5, Window((1, 1), (1, 1), (1, 2))),
    "3x3": (2, 64, 64, 12, 12, Window((3, 3), (1, 1), (1, 1))),
    "3x3-ragged": (3, 67, 35, 7, 13, Window((3, 3), (1, 1), (1, 1))),
    "3x3-unpadded": (2, 24, 136, 10, 9, Window((3, 3))),
    "3x3-overpadded": (2, 32, 32, 6, 6, Window((3, 3), (1, 1), (3, 2))),
    "3x3-on-one-pixel": (9, 16, 16, 1, 1, Window((3, 3), (1, 1), (1, 1))),
    "3x3-stride-2": (2, 32, 48, 11, 14, Window((3, 3), (2, 2), (1, 1))),
    "stem": (2, 3, 64, 23, 30, Window((7, 7), (2, 2), (3, 3))),
    "one-channel": (2, 1, 1, 9, 9, Window((5, 5), (1, 1), (2, 2))),
    "oblong": (2, 10, 20, 13, 12, Window((2, 5), (3, 2), (0, 3))),
    "stride-past-kernel": (2, 8, 8, 11, 3, Window((2, 2), (4, 5))),
}


def make(shape, dtype, device, layout="last"):
    """Random activations. A slice has neighbours on both sides and an odd address."""
    batch, channels, *size = shape
    extra = {"sliced": 5, "aligned-slice": 16}.get(layout.removeprefix("planar-"), 0)
    whole = torch.randn(batch, channels + extra, *size).to(device, dtype)
    if not layout.startswith("planar"):
        whole = whole.contiguous(memory_format=torch.channels_last)
    first = (extra + 1) // 2
    return whole[:, first : first + channels]


def make_far_apart(shape, dtype, device, layout=None):
    """Spans 2^31 elements. Only the pages that hold its few channels are ever touched."""
    batch, _, height, width = shape
    stride = (2**31 // (batch * height * width - 1) // 8 + 1) * 8
    strides = (height * width * stride, 1, width * stride, stride)
    return torch.empty_strided(shape, strides, dtype=dtype).copy_(torch.randn(shape))


def make_table(channels, device, layout="last"):
    first = int(layout.endswith("sliced"))
    return torch.randn(4, channels + 3 * first).to(device)[:, first : first + channels]


def rows(table):
    return table.double()[:, :, None, None]


def normalized(x, affine=None, relu=False):
    y = x.double()
    if affine is not None:
        y = (y - rows(affine)[ops.CENTER]) * rows(affine)[ops.SCALE] + rows(affine)[ops.SHIFT]
    return y.relu() if relu else y


def norm_gradient(grad, z, slopes):
    if slopes is None:
        return grad.double()
    pivot, slope, offset, gain = rows(slopes)
    return grad.double() * gain + (0 if z is None else (z.double() - pivot) * slope + offset)


def make_gate(kind, like):
    """like() makes a fresh tensor of the gradient's shape."""
    source = like()
    affine = make_table(source.shape[1], source.device)
    sums = torch.full_like(affine, torch.nan)
    return {
        "open": Gate(),
        "relu": Gate(None, source, affine, None, True, False, sums),
        "block-end": Gate(like(), source, affine, like(), True, False, sums),
        "accumulate": Gate(None, source, affine, None, True, True, sums),
        "addend": Gate(source),
        "relu-addend": Gate(source.flip(0), source, affine, None, True, False, sums),
        "sums": Gate(None, source, affine, None, False, False, sums),
    }[kind]


GATES = ["open", "relu", "block-end", "accumulate"]


def through_gate(gate, value, before):
    """The gated gradient, and what is stored in place of `before`."""
    g = value if gate.addend is None else value + gate.addend.double()
    if gate.relu:
        y = normalized(gate.source, gate.source_affine) if gate.output is None else gate.output
        g = g * (y > 0)
    if gate.accumulate:
        return g, before.double() + g * rows(gate.source_affine)[ops.SCALE]
    return g, g


def check_gate(gate, value, before, out, bound):
    g, stored = through_gate(gate, value, before)
    if out is not None:
        assert_within(out, stored, bound, "gated gradient")
    if gate.affine_grad is not None:
        centered = gate.source.double() - rows(gate.source_affine)[ops.CENTER]
        for row, terms in ((ops.SHIFT, g), (ops.SCALE, g * centered)):
            # Sums cancel, so their error is judged against the size of their terms.
            error = gate.affine_grad[row] - terms.sum((0, 2, 3))
            assert error.norm() <= bound * terms.norm()
        assert not gate.affine_grad[[ops.CENTER, ops.INVERSE_STD]].any()


def check_moments(moments, x):
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    assert ((moments[ops.MEAN] - mean).abs() <= 1e-6 * (mean.abs() + variance.sqrt())).all()
    assert ((moments[ops.VARIANCE] - variance).abs() <= 1e-5 * variance).all()


def product_bound(backend, dtype):
    """Tensor cores and bf16 dot products round both operands, and then the result is rounded."""
    if backend.has_tensor_cores or "bf16" in plans_of(backend, CONVS["1x1"], dtype)[0]:
        return 2 * (TF32_BOUND if dtype == torch.float32 else rounding_bound(dtype))
    return rounding_bound(dtype)


def check_conv(backend, case, dtype, layout="last", weight_dtype=None, plan=0):
    batch, in_channels, out_channels, height, width, window = case
    device, bound = backend.device, product_bound(backend, dtype)
    out_shape = (batch, out_channels, *window.output_size(height, width))
    weight = (
        torch.randn(out_channels, in_channels // window.groups, *window.kernel) / in_channels**0.5
    )
    weight = weight.to(device, weight_dtype or dtype)
    x = make((batch, in_channels, height, width), dtype, device, layout)

    operand, out = (
        Operand(x, make_table(in_channels, device, layout), True),
        make(out_shape, dtype, device, layout),
    )
    moments = make_table(out_channels, device)[:2]
    ops.conv(operand, weight, window, out, moments, plan=plan)
    exact = F.conv2d(normalized(*operand), weight.double(), None, *window[1:])
    assert_within(out, exact, bound, "z")
    check_moments(moments, out)

    affine, residual = make_table(out_channels, device), make(out_shape, dtype, device, layout)
    weight = weight.contiguous(memory_format=torch.channels_last)
    ops.conv(Operand(x), weight, window, out, None, affine, residual, True, plan=plan)
    exact = normalized(F.conv2d(x.double(), weight.double(), None, *window[1:]), affine)
    assert_within(out, (exact + residual).relu(), bound, "activation")

    packed = ops.pack(x, weight, window)
    ops.conv(
        Operand(x), weight.zero_(), window, out.zero_(), None, affine, packed=packed, plan=plan
    )
    assert_within(out, exact, bound, "from packed weights")


def check_conv_grad(backend, case, dtype, kind, layout="last", weight_dtype=None, plan=0):
    batch, in_channels, out_channels, height, width, window = case
    device, bound = backend.device, product_bound(backend, dtype)
    in_shape = (batch, in_channels, height, width)
    out_shape = (batch, out_channels, *window.output_size(height, width))
    weight = (
        torch.randn(out_channels, in_channels // window.groups, *window.kernel) / out_channels**0.5
    )
    # Weights that tensor cores take as they are: a rounded one errs alike at every pixel of a sum.
    weight = to_tf32(weight).to(dtype).to(device, weight_dtype or dtype)
    if kind in ("open", "accumulate"):
        weight = weight.contiguous(memory_format=torch.channels_last)

    gate = make_gate(kind, lambda: make(in_shape, dtype, device, layout))
    if kind in ("relu", "accumulate"):
        operand = Operand(gate.source, gate.source_affine, True)
    else:
        operand = Operand(make(in_shape, dtype, device, layout))
    grad, z = (make(out_shape, dtype, device, layout) for _ in range(2))
    slopes = make_table(out_channels, device, layout)
    gradient = {"open": Gradient(grad), "block-end": Gradient(grad, None, slopes)}.get(
        kind, Gradient(grad, z, slopes)
    )
    input_grad, weight_grad = make(in_shape, dtype, device, layout), torch.empty_like(weight)
    before = input_grad.clone()
    ops.conv_grad(gradient, operand, weight, window, gate, input_grad, weight_grad, plan)

    inputs = (normalized(*operand).requires_grad_(), weight.double().requires_grad_())
    exact = torch.autograd.grad(
        F.conv2d(*inputs, None, *window[1:]), inputs, norm_gradient(*gradient)
    )
    check_gate(gate, exact[0], before, input_grad, bound)
    assert_within(weight_grad, exact[1], bound, "weight gradient")


def case_of(shape, batch):
    window = Window((shape.kernel,) * 2, (shape.stride,) * 2, (shape.kernel // 2,) * 2)
    return (batch, shape.in_channels, shape.out_channels, shape.size, shape.size, window)


def plans_of(backend, case, dtype, backward=False):
    batch, in_channels, out_channels, height, width, window = case
    x = torch.empty((), dtype=dtype, device=backend.device)
    weight = x.expand(out_channels, in_channels // window.groups, *window.kernel)
    x = x.expand(batch, in_channels, height, width)
    return ops.conv_plans(x, weight, window, backward, backward)
