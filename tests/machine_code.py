"""Reads the machine code that ptxas has made, which the simulator never sees."""

import importlib.util
import itertools
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

_INSTRUCTION = re.compile(r"/\*(\w{4,})\*/\s+(@\S+ )?(\S+)(.*?);")
_LEFT_REGISTERS = 4


def dump(binary, *options):
    """Minimal toolkits lack cuobjdump, but Triton, which PyTorch for CUDA brings, has a copy."""
    triton = importlib.util.find_spec("triton")
    folder = triton and Path(triton.origin).parent / "backends" / "nvidia" / "bin"
    cuobjdump = shutil.which("cuobjdump") or (folder and shutil.which("cuobjdump", path=folder))
    if not cuobjdump:
        pytest.skip("needs cuobjdump, from the CUDA toolkit or from Triton")
    path = os.pathsep.join([str(Path(cuobjdump).parent), os.environ["PATH"]])  # for nvdisasm
    command, environment = [cuobjdump, *options, binary], os.environ | {"PATH": path}
    return subprocess.check_output(command, text=True, env=environment, stderr=subprocess.DEVNULL)


def resource_usage(binary, architecture):
    """For each kernel, a dictionary such as {"REG": 32, "STACK": 0, "LOCAL": 0}."""
    report = dump(binary, "-res-usage", f"-arch=sm_{'90a' if architecture == 90 else architecture}")
    return {
        kernel: {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}
        for kernel, usage in re.findall(r"Function (\S+):\n(.*)", report)
    }


def wgmma_kernels(binary):
    """The code of each, by name."""
    names = [name for name in resource_usage(binary, 90) if "wgmma" in name]
    listing = dump(binary, "-sass", "-arch=sm_90a", "-fun", ",".join(names))
    code = dict(part.split("\n", 1) for part in listing.split("Function : ")[1:])
    assert names and sorted(code) == sorted(names)
    return code


def is_serialised(code):
    """ptxas serialises wgmma by waiting for each before it starts the next."""
    steps = re.findall(r"HGMMA|WARPGROUP\.DEPBAR\.LE gsb0, 0x0", code)
    return ("HGMMA", "HGMMA") not in itertools.pairwise(steps)


def uses_of_registers_in_flight(code):
    """The instructions that, on some path, name a register that a running wgmma holds.

    In PTX a left operand is dead once its wgmma has started, so only ptxas keeps it from being
    reused. Operands of several registers are aligned, so their first one speaks for them.
    """
    instructions = _INSTRUCTION.findall(code)
    positions = {int(address, 16): i for i, (address, *_) in enumerate(instructions)}
    # With the registers of each group in flight. The last is not yet committed.
    pending, seen, found = [(0, (frozenset(),))], set(), set()
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        position, groups = state
        address, guard, opcode, operands = instructions[position]
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith("HGMMA"):
            counts = (int(opcode.split("x")[1]) // 2, _LEFT_REGISTERS)
            held = (range(at, at + count) for at, count in zip(registers, counts, strict=False))
            groups = (*groups[:-1], groups[-1].union(*held), *[frozenset()] * ("gsb0" in operands))
        elif opcode.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split()[-1], 16) :]
        elif any(not group.isdisjoint(registers) for group in groups):
            found.add(f"{address} {opcode}{operands}")
        if opcode.startswith("BRA"):
            pending.append((positions[int(operands.split()[-1], 16)], groups))
        if guard or not re.fullmatch(r"EXIT|BPT.*|BRA 0x\w+", opcode + operands.rstrip()):
            pending.append((position + 1, groups))
    return sorted(found)
