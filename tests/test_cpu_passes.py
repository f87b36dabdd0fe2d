"""The ways in which the CPU cuts and walks batch norm's passes, transpositions and pools."""

import pytest
import torch
import torch.nn.functional as F

from pykernels import ops
from pykernels.specs import Gate, Operand, Window
from tests import test_primitives
from tests.primitives import make

pytestmark = pytest.mark.parametrize("backend", ["avx512", "avx2", "generic"], indirect=True)

PASSES = {  # threads, shape, layout, dtype
    "folded-narrow": (2, (3, 3, 61, 61), "last", torch.float32),
    "folded-ragged": (3, (2, 21, 35, 35), "last", torch.bfloat16),
    "folded-wide": (1, (135, 301, 1, 1), "last", torch.float32),
    "channel-parts": (3, (11, 4501, 1, 1), "last", torch.float16),
    "shared-sums": (2, (65, 2100, 1, 1), "last", torch.float32),
    "tiny-planes": (2, (37, 230, 2, 2), "planar", torch.bfloat16),
    "short-planes": (3, (11, 100, 7, 7), "planar-sliced", torch.float32),
    "cut-planes": (2, (3, 3, 61, 63), "planar", torch.float32),
    "past-the-caches": (2, (2, 130, 128, 129), "last", torch.float32),
}


@pytest.mark.parametrize("name", PASSES)
def test_every_walk_covers_each_element_once(backend, threads, name):
    count, *case = PASSES[name]
    threads(count)
    test_primitives.test_pointwise_ops_match_their_formulas(backend, *case)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_transposition_keeps_every_bit_at_any_size(backend, threads, dtype):
    threads(3)
    bits = torch.int32 if dtype == torch.float32 else torch.int16
    sizes = [(few, 75) for few in (2, 3, 4, 5, 8, 9, 17, 32, 33)] + [(3, 20011), (150, 700)]
    for channels, plane in sizes + [size[::-1] for size in sizes]:
        limits = torch.iinfo(bits)
        x = torch.randint(limits.min, limits.max, (2, channels, 1, plane), dtype=bits)
        last = ops.in_layout(x.view(dtype))
        assert torch.equal(last.view(bits), x)
        assert torch.equal(ops.in_layout(last, torch.contiguous_format).view(bits), x)


@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((2, 300, 5, 37), Window((3, 3), (2, 2), (1, 1))),
        ((1, 5, 14, 150), Window((13, 13), (1, 1), (6, 6))),
    ],
    ids=["channel-blocks", "long-rows"],
)
def test_a_max_pool_picks_stocks_winner_among_ties_and_nans(backend, threads, shape, window):
    threads(3)
    x = make(shape, torch.float32, "cpu").round()
    x[torch.rand(shape) < 0.003] = torch.nan
    exact = F.max_pool2d(x.requires_grad_(), *window[:3])
    for keeps in (False, True):
        out, winners = ops.pool(Operand(x.detach()), window, False, keeps)
        torch.testing.assert_close(out, exact, rtol=0, atol=0, equal_nan=True)
    grad, x_grad = make(out.shape, torch.float32, "cpu").round(), torch.empty_like(x)
    ops.pool_grad(grad, winners, window, Gate(), x_grad)
    assert torch.equal(x_grad, *torch.autograd.grad(exact, x, grad))
