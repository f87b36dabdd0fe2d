"""What a build that cannot succeed says, and what an unbuilt checkout says."""

import os
import runpy
import shutil
import sys
from pathlib import Path

import pytest
from torch.utils import cpp_extension

import pykernels
from pykernels import backends

ROOT = Path(__file__).parents[1]
OLD_NVCC = """#!/bin/sh
[ "$1" = --dryrun ] && echo '#$ _HERE_='"$(dirname "$0")" >&2 && exit
echo "nvcc fatal: Unsupported gpu architecture 'compute_90a'" && exit 1
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Runs setup.py in a copy of the sources, with a toolkit that compiles nothing."""
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    nvcc = tmp_path / "toolkit/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.write_text(OLD_NVCC)
    nvcc.chmod(0o755)
    for name in ("PYKERNELS_CUDA", "PYKERNELS_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("CUDA_HOME", "_check_cuda_version"):  # to undo what setup.py does to them
        monkeypatch.setattr(cpp_extension, name, getattr(cpp_extension, name))
    monkeypatch.setenv("CUDA_HOME", str(nvcc.parents[1]))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
    monkeypatch.setattr(sys, "argv", ["setup.py", "build_ext"])
    monkeypatch.chdir(tmp_path)
    return lambda: runpy.run_path(str(ROOT / "setup.py"))


def test_a_missing_compiler_is_named(build, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(
        SystemExit, match=r"needs a C\+\+20 compiler, and finds no no-such-compiler"
    ):
        build()


def test_a_failing_nvcc_is_named_with_the_way_to_do_without(build):
    with pytest.raises(SystemExit, match=r"nvcc in .*toolkit failed.*PYKERNELS_CUDA=0"):
        build()


@pytest.mark.parametrize("architectures", ["75", "8.0;9.0", "90a", " "])
def test_architectures_that_we_cannot_compile_are_refused(build, monkeypatch, architectures):
    monkeypatch.setenv("PYKERNELS_CUDA_ARCHS", architectures)
    with pytest.raises(SystemExit, match="numbers from 80 on"):
        build()


def test_an_unbuilt_checkout_says_how_to_build_it(monkeypatch):
    monkeypatch.delattr(pykernels, "_C")
    monkeypatch.setitem(sys.modules, "pykernels._C", None)
    with pytest.raises(ImportError, match="has not been built for this Python"):
        runpy.run_path(backends.__file__, run_name="pykernels.backends")
