"""The machine code that ships, as ptxas left it in the built library."""

import re
import shutil
import subprocess

import pytest

from pykernels import backends
from tests.machine_code import (
    dump,
    is_serialised,
    resource_usage,
    uses_of_registers_in_flight,
    wgmma_kernels,
)
from tests.simulator import build

LIBRARY = backends.library_path("cuda")

pytestmark = pytest.mark.skipif(
    not backends.CUDA_ARCHITECTURES, reason="pykernels was built without nvcc"
)


@pytest.fixture(scope="module")
def wgmma_code():
    if 90 not in backends.CUDA_ARCHITECTURES:
        pytest.skip("pykernels was built without sm_90")
    return wgmma_kernels(LIBRARY)


@pytest.mark.parametrize("architecture", backends.CUDA_ARCHITECTURES)
def test_no_kernel_spills_registers_or_uses_local_memory(architecture):
    kernels = resource_usage(LIBRARY, architecture)
    assert any("direct_kernel" in kernel for kernel in kernels)
    # Spilled registers live on the stack.
    assert not {name: usage for name, usage in kernels.items() if usage["STACK"] or usage["LOCAL"]}


@pytest.mark.parametrize("architecture", backends.CUDA_ARCHITECTURES)
def test_all_shared_memory_is_dynamic(architecture):
    """Launches opt in to the device's whole limit. sm_90 lists the driver's own kilobyte here."""
    reserved = 1024 if architecture >= 90 else 0
    kernels = resource_usage(LIBRARY, architecture).values()
    assert {usage["SHARED"] for usage in kernels} <= {0, reserved}


def test_no_load_can_move_above_the_wait_for_the_previous_kernel():
    """ptxas takes memory that is read as `.nc` to be constant. `__restrict__` would ask for it."""
    ptx = dump(LIBRARY, "-ptx")
    assert "ld.global." in ptx and not re.search(r"ld\.global\S*\.nc|ldu\.", ptx)


def test_hopper_kernels_use_tma_and_overlap_their_wgmma(wgmma_code):
    for name, code in wgmma_code.items():
        assert "HGMMA" in code and "UTMALDG" in code, name
        assert not is_serialised(code), name
        # The main loop leaves one group in flight, and ptxas has added no wait of its own.
        assert re.findall(r"DEPBAR\.LE gsb0, 0x(\d)", code) == ["1", "1", "0"], name


def test_ptxas_leaves_the_registers_of_a_running_wgmma_alone(wgmma_code):
    for name, code in wgmma_code.items():
        assert not uses_of_registers_in_flight(code), name
    assert uses_of_registers_in_flight(code.replace("gsb0, 0x1", "gsb0, 0x2"))


def test_warpgroups_ask_for_no_more_registers_than_their_block_has(wgmma_code):
    """Otherwise a consumer would wait for them for ever."""
    usage = resource_usage(LIBRARY, 90)
    for name, code in wgmma_code.items():
        producer = int(re.search(r"USETMAXREG\.DEALLOC\S* (0x\w+)", code)[1], 16)
        consumer = int(re.search(r"USETMAXREG\.TRY_ALLOC\S* \w+, (0x\w+)", code)[1], 16)
        groups = 4 if "weight_grad_kernel" in name and "ELi9E" in name else 3
        assert producer + (groups - 1) * consumer <= groups * usage[name]["REG"] <= 512, name
        assert max(map(int, re.findall(r"\bR(\d+)\b", code))) < consumer, name


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_what_ptxas_reports_as_serialised_is_seen_in_the_code(tmp_path):
    source, binary = build.PACKAGE / "samples" / "serialised.cu", tmp_path / "serialised.cubin"
    command = [*build.NVCC, "-arch=sm_90a", "-cubin", source, "-o", binary]
    report = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "instructions are serialized" in report.stdout + report.stderr
    assert is_serialised(dump(binary, "-sass"))
