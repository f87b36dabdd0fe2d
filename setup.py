"""Builds the op layer (pykernels._C) and one backend library per instruction set and for CUDA.

Environment: PYKERNELS_CUDA=0 leaves CUDA out; PYKERNELS_CUDA_ARCHS="80 90" lists the GPUs to
compile for; CUDA_HOME names the toolkit when its nvcc is not on the PATH; PYKERNELS_CXXFLAGS
overrides our own flags for the C++ compiler.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from torch.utils import cpp_extension

CSRC = Path("csrc")
INCLUDE = str(CSRC.resolve())
FLAGS = ["-O3", "-g0", "-fvisibility=hidden"]
LAST_FLAGS = os.environ.get("PYKERNELS_CXXFLAGS", "").split()
OLDEST_STABLE_ABI = "0x020a000000000000"  # torch 2.10

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
INSTRUCTION_SETS: dict[str, list[str]] = {"generic": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX512}


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in (CSRC / folder).rglob(pattern))


def headers(folder: str) -> list[str]:
    return files("common", "*.h") + files(folder, "*.h") + files(folder, "*.cuh")


def find_cuda_home() -> Path | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    nvcc = shutil.which("nvcc", path=toolkit / "bin") or shutil.which("nvcc")
    if nvcc is None or os.environ.get("PYKERNELS_CUDA") == "0":
        return None
    # Ask nvcc itself: the one on the PATH is often a wrapper script outside the toolkit.
    steps = subprocess.run([nvcc, "--dryrun", "-c", "x.cu"], capture_output=True, text=True).stderr
    return Path(re.findall(r"^#\$ _HERE_=(.*)$", steps, re.MULTILINE)[0]).parent


def cuda_architectures() -> list[str]:
    given = os.environ.get("PYKERNELS_CUDA_ARCHS") or "80 90"
    numbers = given.split()
    if not numbers or not all(number.isdecimal() and int(number) >= 80 for number in numbers):
        sys.exit(f'PYKERNELS_CUDA_ARCHS takes numbers from 80 on, as in "80 90", not "{given}"')
    return numbers


def ops_extension(architectures: list[str]) -> Extension:
    extension = cpp_extension.CppExtension(
        "pykernels._C",
        files("ops", "*.cpp"),
        depends=headers("ops"),
        include_dirs=[INCLUDE, pybind11.get_include()],
        define_macros=[
            ("TORCH_TARGET_VERSION", OLDEST_STABLE_ABI),
            ("PYKERNELS_CUDA_ARCHITECTURES", "_".join(architectures)),
        ],
        extra_compile_args=[*FLAGS, "-O2", *LAST_FLAGS],
    )
    extension.libraries = ["torch_cpu", "dl"]  # all of the stable ABI that we link to
    return extension


def cpu_extension(name: str, flags: list[str]) -> Extension:
    return Extension(
        f"pykernels._backends.{name}",
        files("cpu", "*.cpp"),
        depends=headers("cpu"),
        include_dirs=[INCLUDE],
        # -fno-wrapv undoes a flag of Python's that blocks loop optimisations.
        extra_compile_args=[
            *FLAGS,
            *flags,
            "-std=c++20",  # torch 2.11 would choose C++17
            "-ffp-contract=fast",
            "-fno-wrapv",
            "-Wno-psabi",
            "-Wno-maybe-uninitialized",
            *LAST_FLAGS,
        ],
    )


def cuda_extension(cuda_home: Path, architectures: list[str]) -> Extension:
    names = ["90a" if number == "90" else number for number in architectures]  # wgmma needs the a
    targets = [f"-gencode=arch=compute_{name},code=sm_{name}" for name in names]
    oldest = min(architectures, key=int)
    targets.append(f"-gencode=arch=compute_{oldest},code=compute_{oldest}")
    return Extension(
        "pykernels._backends.cuda",
        files("cuda", "*.cu"),
        depends=headers("cuda"),
        include_dirs=[INCLUDE],
        library_dirs=[str(cuda_home / "lib64"), str(cuda_home / "lib")],
        libraries=["cudart_static", "dl", "rt", "pthread"],
        extra_compile_args={  # type: ignore[arg-type]
            "nvcc": [
                "-std=c++17",
                "-O3",
                "--expt-relaxed-constexpr",
                "-Xcompiler=-fvisibility=hidden",
                *targets,
            ]
        },
        extra_link_args=["-Wl,--exclude-libs,ALL"],
        language="c++",
    )


class BuildExtension(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        compiler = cpp_extension.get_cxx_compiler().split()[0]  # CXX may be "ccache g++"
        if not shutil.which(compiler):
            sys.exit(f"pykernels needs a C++20 compiler, and finds no {compiler}: install g++")
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        # The CPU backends share their sources, so each needs its own folder of objects.
        shared: str = self.build_temp
        self.build_temp: str = os.path.join(shared, extension.name)
        try:
            super().build_extension(extension)
        except RuntimeError:
            if not extension.name.endswith("cuda"):
                raise
            sys.exit(
                f"The nvcc in {cuda_home} failed, as it says above. pykernels needs CUDA 12 or "
                "later, which CUDA_HOME can name. PYKERNELS_CUDA=0 builds for the CPU alone."
            )
        self.build_temp = shared


cuda_home = find_cuda_home()
architectures = cuda_architectures() if cuda_home else []
extensions = [ops_extension(architectures)]
extensions += [cpu_extension(name, flags) for name, flags in INSTRUCTION_SETS.items()]
if cuda_home:
    extensions.insert(0, cuda_extension(cuda_home, architectures))  # the likeliest to fail
    # The CUDA backend carries its own runtime and links no torch, so the CUDA version of the
    # torch that builds it, if it has one at all, does not matter.
    cpp_extension.CUDA_HOME = str(cuda_home)
    cpp_extension._check_cuda_version = lambda compiler_name, compiler_version: None

setup(ext_modules=extensions, cmdclass={"build_ext": BuildExtension})
