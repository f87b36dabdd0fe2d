"""The simulator's hardest shapes on a GPU, with every candidate plan."""

import pytest

from tests import test_cuda_hopper, test_cuda_kernels
from tests.primitives import check_conv, check_conv_grad, plans_of
from tests.stock import dtypes

CONVS = {
    **{f"mma-{name}": case for name, case in test_cuda_kernels.CONVS.items()},
    **test_cuda_hopper.CONVS,
    **test_cuda_hopper.SPECIAL_CONVS,
}


@dtypes
@pytest.mark.parametrize("name", CONVS)
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_every_candidate_is_right(backend, name, dtype):
    for plan in range(len(plans_of(backend, CONVS[name], dtype))):
        check_conv(backend, CONVS[name], dtype, plan=plan)
    for plan in range(len(plans_of(backend, CONVS[name], dtype, True))):
        check_conv_grad(backend, CONVS[name], dtype, "block-end", plan=plan)
