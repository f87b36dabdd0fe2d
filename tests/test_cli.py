"""The `pykernels` command, and the choice of instruction set."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pykernels import backends, cli


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["pykernels", *arguments])
    cli.main()
    lines = (line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    return {name: value.strip() for name, value in lines}


def test_info_prints_the_build_and_the_instruction_set(monkeypatch, capsys):
    info = run(monkeypatch, capsys, "info")
    assert info["torch"] == torch.__version__
    assert info["compiler"] == backends.COMPILER
    assert info["instruction set"].startswith(backends.instruction_set())
    assert ("GPU 0" if torch.cuda.is_available() else "GPU") in info


def test_info_says_why_a_gpu_falls_back(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "Card")
    monkeypatch.setattr(backends, "cuda_problem", [None, "it is old"].__getitem__)
    info = run(monkeypatch, capsys, "info")
    assert info["GPU 0"] == "Card, runs our kernels"
    assert info["GPU 1"] == "Card, falls back to PyTorch: it is old"


def test_info_works_from_a_tree_that_is_not_installed(monkeypatch, capsys):
    monkeypatch.setattr(cli.metadata.Distribution, "discover", lambda **query: iter(()))
    assert run(monkeypatch, capsys, "info")["pykernels"] == "not installed"


@pytest.mark.parametrize("arguments", [(), ("unknown",)])
def test_missing_or_unknown_command_prints_the_usage(monkeypatch, capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        run(monkeypatch, capsys, *arguments)
    assert "usage: pykernels" in capsys.readouterr().err


def test_environment_chooses_the_instruction_set():
    result = subprocess.run(
        [sys.executable, "-m", "pykernels", "info"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYKERNELS_ISA": "generic"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "instruction set: generic" in result.stdout


@pytest.mark.parametrize(("name", "words"), [("xeon", "winograd 4x4"), ("z80", "must be xeon")])
def test_environment_chooses_the_processor_to_plan_for(name, words):
    program = "import pykernels as p, torch; layer = p.nn.ConvBNReLU2d(128, 128, 3);"
    result = subprocess.run(
        [sys.executable, "-c", program + "print(p.explain(layer, torch.ones(8, 128, 18, 18)))"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYKERNELS_CPU": name},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert words in result.stdout
    assert "paired" not in result.stdout


def test_unknown_instruction_set_is_refused_with_the_choices():
    before = backends.instruction_set()
    with pytest.raises(ValueError, match=r"'mmx'.*generic"):
        backends.use_instruction_set("mmx")
    assert backends.instruction_set() == before
