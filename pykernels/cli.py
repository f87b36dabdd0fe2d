"""The `pykernels` command."""

import argparse
from importlib import metadata

import torch

from . import backends
from .bench import command as bench
from .training import command as training


def _version() -> str:
    try:
        return metadata.version("pykernels")
    except metadata.PackageNotFoundError:  # built in place
        return "not installed"


def info() -> None:
    architectures = ", ".join(f"sm_{number}" for number in backends.CUDA_ARCHITECTURES)
    lines = {
        "pykernels": _version(),
        "torch": torch.__version__,
        "compiler": backends.COMPILER,
        "instruction set": f"{backends.instruction_set()} "
        f"(this processor runs {', '.join(backends.INSTRUCTION_SETS)})",
        "threads": torch.get_num_threads(),
        "CUDA kernels": architectures or "not built",
    }
    for index in range(torch.cuda.device_count()):
        problem = backends.cuda_problem(index)
        status = f"falls back to PyTorch: {problem}" if problem else "runs our kernels"
        lines[f"GPU {index}"] = f"{torch.cuda.get_device_name(index)}, {status}"
    if not torch.cuda.device_count():
        lines["GPU"] = "none found" if torch.version.cuda else "none (this torch has no CUDA)"
    for name, value in lines.items():
        print(f"{name + ':':<17}{value}")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pykernels")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="print the build, instruction set and GPUs").set_defaults(
        run=lambda _: info()
    )
    bench.add_parsers(commands)
    training.add_parsers(commands)
    return parser


def main() -> None:
    arguments = make_parser().parse_args()
    arguments.run(arguments)
