"""Activation functions other than ReLU, in one pass with their batch norm."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pykernels
from pykernels import ops, reference
from pykernels.specs import HARDSWISH, HARDTANH, LEAKY_RELU, SILU, Nonlinearity
from tests.accuracy import assert_within, rounding_bound
from tests.fused import check, images, stages, unit
from tests.primitives import make, make_table, normalized, rows
from tests.stock import dtypes, modes, trained

FUNCTIONS = [
    Nonlinearity(HARDTANH, -0.5, 2),
    Nonlinearity(LEAKY_RELU, 0.2),
    Nonlinearity(SILU),
    Nonlinearity(HARDSWISH),
]
functions = pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.name)


@dtypes
@pytest.mark.parametrize(("channels", "layout"), [(16, "last"), (21, "sliced"), (3, "planar")])
def test_ops_match_their_formulas(backend, channels, layout, dtype):
    x, grad = (make((3, channels, 5, 7), dtype, backend.device, layout) for _ in range(2))
    affine = 2 * make_table(channels, backend.device)
    for function in FUNCTIONS:
        y, sums = normalized(x, affine).requires_grad_(), torch.empty_like(affine)
        expected = reference.nonlinear(y, function)
        expected.backward(grad.double())
        assert_within(ops.nonlinear(x, affine, function), expected, rounding_bound(dtype))
        result = ops.nonlinear_grad(grad, x, affine, function, sums)
        assert_within(result, y.grad, rounding_bound(dtype))
        centered = x.double() - rows(affine)[ops.CENTER]
        assert_within(sums[ops.SCALE], (y.grad * centered).sum((0, 2, 3)), 1e-5)
        assert_within(sums[ops.SHIFT], y.grad.sum((0, 2, 3)), 1e-5)


@functions
def test_corners_and_extremes_are_pytorchs(backend, function):
    values = [-1e30, -200, -88.5, -20, -3, -0.5, 0, 1e-20, 2, 3, 20, 200, 1e30]
    x = torch.tensor(values, device=backend.device)[None].requires_grad_()
    expected, ones = reference.nonlinear(x, function), torch.ones_like(x)
    expected.backward(ones)
    assert_close(ops.nonlinear(x.detach(), None, function), expected, rtol=1e-5, atol=1e-30)
    result = ops.nonlinear_grad(ones, x.detach(), None, function, None)
    assert_close(result, x.grad, rtol=1e-5, atol=1e-30)
    special = torch.tensor([[torch.nan, torch.inf, -torch.inf]], device=backend.device)
    expected = reference.nonlinear(special, function)
    assert_close(ops.nonlinear(special, None, function), expected, equal_nan=True)


def test_an_unknown_function_is_refused():
    with pytest.raises(RuntimeError, match="no function number 4"):
        ops.nonlinear(torch.ones(1, 1), None, Nonlinearity(4))


@modes
@pytest.mark.parametrize("activation", [nn.ReLU6, nn.LeakyReLU, nn.SiLU, nn.Hardswish])
def test_fuse_finds_it_and_can_differentiate_twice(hardware, activation, training):
    def penalty(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    model = trained(nn.Sequential(*unit(4, 4)[:2], activation(inplace=True))).train(training)
    assert stages(pykernels.fuse(model), images()[0])[1].startswith("(BN on load) + ")
    check(hardware, model)
    check(hardware, model, run=penalty)
