"""Convolutions on the layers of real networks, through many plans."""

import itertools

import pytest
import torch

from pykernels.bench.shapes import CONVS
from tests import test_cuda_hopper
from tests.primitives import GATES, case_of, check_conv, check_conv_grad, plans_of

HOPPER_CONVS = test_cuda_hopper.CONVS | test_cuda_hopper.SPECIAL_CONVS


@pytest.mark.parametrize("shape", CONVS, ids=str)
def test_real_layers_match_float64(hardware, shape):
    case = case_of(shape, 2)
    check_conv(hardware, case, torch.float32)
    check_conv_grad(hardware, case, torch.float32, "block-end")


def check_every_candidate(backend, case, dtype):
    for plan in range(len(plans_of(backend, case, dtype))):
        check_conv(backend, case, dtype, plan=plan)
    for plan, kind in itertools.product(range(len(plans_of(backend, case, dtype, True))), GATES):
        check_conv_grad(backend, case, dtype, kind, plan=plan)


@pytest.mark.parametrize("hardware", ["cuda"], indirect=True)
@pytest.mark.parametrize("shape", CONVS, ids=str)
def test_every_candidate_is_right_on_a_busy_gpu(hardware, shape):
    """Blocks take several tiles and run side by side, which the simulator cannot show."""
    check_every_candidate(hardware, case_of(shape, min(250, 1400 // shape.size)), torch.bfloat16)


@pytest.mark.parametrize("hardware", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", HOPPER_CONVS)
def test_every_candidate_is_right_on_a_gpu_with_ragged_tiles(hardware, name):
    check_every_candidate(hardware, HOPPER_CONVS[name], torch.float16)
