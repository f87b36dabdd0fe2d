"""Tensors of more than 2^31 elements."""

import os

import pytest
import torch

from pykernels.nn import BatchNorm2d, ConvBNReLU2d
from pykernels.specs import Window
from tests import primitives, test_primitives
from tests.accuracy import assert_as_accurate
from tests.stock import results_of, trained, twin

COPIES = 2048


def free_bytes(device):
    if device == "cuda":
        return torch.cuda.mem_get_info()[0]
    if not os.path.exists("/proc/meminfo"):
        return 0
    with open("/proc/meminfo") as lines:
        free = next(int(line.split()[1]) * 1024 for line in lines if "MemAvailable" in line)
    if os.path.exists(limit_file := "/sys/fs/cgroup/memory.max"):
        with open(limit_file) as file:
            limit = file.read().strip()
        free = free if limit == "max" else min(free, int(limit))
    return free


def copies_in(x):
    return x.detach().unflatten(0, (COPIES, -1))


def conv(*arguments):
    return lambda: ConvBNReLU2d(*arguments, relu=False).bfloat16()


@pytest.mark.parametrize(
    ("make", "channels", "layout"),
    [
        (lambda: BatchNorm2d(64), 64, torch.channels_last),
        (lambda: BatchNorm2d(64), 64, torch.contiguous_format),
        (conv(64, 16, 3, 1, 1), 64, torch.channels_last),
        (conv(4, 64, 1), 4, torch.channels_last),
    ],
    ids=["norm", "planar-norm", "conv-input", "conv-output"],
)
def test_a_huge_batch_of_copies_gives_the_results_of_one(hardware, make, channels, layout):
    if hardware.device == "cpu" and not os.environ.get("PYKERNELS_HUGE"):
        pytest.skip("takes half a minute; set PYKERNELS_HUGE=1")
    if free_bytes(hardware.device) < 14 * 2**30:
        pytest.skip("needs 14 GiB of free memory")
    module = trained(make()).to(hardware.device)
    # The sizes are odd, so an offset that wraps does not land on the same value of another copy.
    small = torch.randn(3, channels, 73, 75).to(hardware.device, torch.bfloat16)
    references, grad = [], None
    for stock, x in ((twin(module), small.clone()), (twin(module).double(), small.double())):
        y = stock(x.requires_grad_())
        grad = torch.randn_like(y) if grad is None else grad
        y.backward(grad.to(y))
        references.append(results_of(stock, [x], y))

    def check(name, values):
        for value in values:
            assert_as_accurate(value, *(results[name] for results in references), name)

    def extremes(x):
        order = sorted(range(x.dim()), key=x.stride, reverse=True)  # as they lie in memory
        first, *others = copies_in(x.permute(order))
        bounds = first.clone(), first.clone()
        for other in others:
            torch.minimum(bounds[0], other, out=bounds[0])
            torch.maximum(bounds[1], other, out=bounds[1])
        return [bound.movedim(list(range(x.dim())), order) for bound in bounds]

    shape = (COPIES * len(small), *small.shape[1:])
    x = torch.empty(shape, dtype=small.dtype, device=small.device, memory_format=layout)
    copies_in(x).copy_(small.contiguous(memory_format=layout))
    y = module(x.requires_grad_())
    assert max(x.numel(), y.numel()) > 2**31
    check("output", extremes(y))
    copies_in(y).copy_(grad.contiguous(memory_format=layout))  # its memory serves again
    y.backward(y.detach())
    check("input 0 gradient", extremes(x.grad))
    for name, parameter in module.named_parameters():
        check(f"{name} gradient", [parameter.grad / COPIES])


@pytest.mark.parametrize("backend", ["avx512", "avx2", "generic"], indirect=True)
def test_pixels_far_apart_are_found(backend, monkeypatch):
    monkeypatch.setattr(primitives, "make", primitives.make_far_apart)
    for case in (
        (2, 16, 16, 2, 3, Window((1, 1))),
        (1, 3, 16, 5, 4, Window((3, 3), (2, 2), (1, 1))),
        (1, 64, 64, 6, 6, Window((3, 3), (1, 1), (1, 1))),
    ):
        primitives.check_conv(backend, case, torch.bfloat16)
        primitives.check_conv_grad(backend, case, torch.bfloat16, "relu")
    test_primitives.test_pools_match_torch(
        backend, (2, 8, 4, 4), "last", Window((2, 2), (2, 2)), False, "relu", torch.bfloat16
    )
