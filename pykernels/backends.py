"""Chooses and loads the compiled backends: one instruction set, and CUDA."""

import functools
import os
import sysconfig
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

try:
    import pykernels._C as _C
except ModuleNotFoundError:
    raise ImportError(
        f"the pykernels in {Path(__file__).parents[1]} has not been built for this Python. Run "
        "`make` there and use its .venv, or run `pip install .` and leave that folder"
    ) from None

COMPILER = _C.compiler
INSTRUCTION_SETS = _C.instruction_sets()  # those that this processor runs, best first
CUDA_ARCHITECTURES = [int(number) for number in _C.cuda_architectures.split("_") if number]

T = TypeVar("T")

# The CUDA runtime's names for the ways in which a driver or a GPU cannot run this build.
_LASTING_ERRORS = (
    "cudaErrorInsufficientDriver",
    "cudaErrorCallRequiresNewerDriver",
    "cudaErrorSystemDriverMismatch",
    "cudaErrorCompatNotSupportedOnDevice",
    "cudaErrorNoKernelImageForDevice",
    "cudaErrorInvalidKernelImage",
    "cudaErrorInvalidDeviceFunction",
    "cudaErrorInvalidPtx",
    "cudaErrorUnsupportedPtxVersion",
    "cudaErrorJitCompil",  # the compiler is missing, or switched off
)

# Intel's AMX multiplies these several times as fast as vectors do, and only PyTorch uses it.
_MATRIX_DTYPES = (torch.bfloat16,) * torch.cpu._is_amx_tile_supported()
_MATRIX_DTYPES += (torch.float16,) * torch.cpu._is_amx_fp16_supported()

# cuDNN and cuBLAS obey this, whatever PyTorch's flags say.
_TF32_IS_OVERRIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"

_instruction_set = ""


def library_path(name: str) -> Path:
    return Path(__file__).parent / "_backends" / (name + sysconfig.get_config_var("EXT_SUFFIX"))


def instruction_set() -> str:
    return _instruction_set


def use_instruction_set(name: str) -> None:
    """Runs CPU tensors on one of INSTRUCTION_SETS from now on, in every thread."""
    global _instruction_set
    if name not in INSTRUCTION_SETS:
        choices = ", ".join(INSTRUCTION_SETS)
        raise ValueError(f"instruction set {name!r} is not one that this processor runs: {choices}")
    _C.load_backend(False, str(library_path(name)))
    _instruction_set = name


def cuda_problem(index: int) -> str | None:
    """Why our kernels cannot run on this GPU, if they cannot."""
    if not CUDA_ARCHITECTURES:
        return "pykernels was built without nvcc"
    if torch.version.hip:
        return "ROCm is not supported"
    major, minor = torch.cuda.get_device_capability(index)
    if 10 * major + minor < min(CUDA_ARCHITECTURES):
        return (
            f"it is sm_{major}{minor}, and the kernels need sm_{min(CUDA_ARCHITECTURES)} or later"
        )
    try:
        _launch_a_kernel(torch.device("cuda", index))
    except RuntimeError as error:
        # Any other error, such as a lack of memory or an earlier kernel's fault, may pass.
        if not any(cause in str(error) for cause in _LASTING_ERRORS):
            raise
        return str(error)
    return None


def _launch_a_kernel(device: torch.device) -> None:
    """A first launch finds what only the driver knows: that it is older than our toolkit, say."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch():
        x, out = torch.empty(2, 1, 1, dtype=torch.float32, device=device)
        torch.ops.pykernels.activate(x, None, None, None, False, out)


def _constant_when_compiled(function: Callable[[T], bool]) -> Callable[[T], bool]:
    return torch.compiler.assume_constant_result(function)


@functools.cache
def _covers_gpu(index: int) -> bool:
    problem = cuda_problem(index)
    if problem:
        warnings.warn(f"pykernels uses PyTorch's kernels on GPU {index}: {problem}", stacklevel=2)
    return problem is None


@_constant_when_compiled
def covers(device: torch.device) -> bool:
    return device.type == "cpu" or (device.type == "cuda" and _covers_gpu(device.index))


@_constant_when_compiled
def allows_tf32(linear: bool) -> bool:
    """Whether PyTorch's own convolution, or linear layer, would multiply fp32 as TF32."""
    if _TF32_IS_OVERRIDDEN:
        return False
    if linear or not torch.backends.cudnn.enabled:
        return torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


@_constant_when_compiled
def has_matrix_unit(dtype: torch.dtype) -> bool:
    """Whether PyTorch would multiply this type on such a unit of the CPU. A narrower instruction
    set is one that the user has asked for, and so stays in use."""
    return (
        dtype in _MATRIX_DTYPES and _instruction_set == "avx512" and torch._C._get_mkldnn_enabled()
    )


use_instruction_set(os.environ.get("PYKERNELS_ISA") or INSTRUCTION_SETS[0])
if CUDA_ARCHITECTURES and torch.version.cuda:
    _C.load_backend(True, str(library_path("cuda")))
