"""`pykernels bench` and its options."""

import argparse
import math
import sys
import time
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import backends
from ..models import MODELS
from ..models.inputs import InputError
from . import cases, roofline, shapes, worker
from .cases import MODEL_PARTS, PARTS, Case, Effort
from .figure import Figure, Results
from .peers import PEERS
from .setting import DTYPES, LIMITS, PRECISIONS, Setting, describe, gpu_problem

BATCHES: dict[str, dict[str, tuple[int, ...]]] = {
    "cuda": dict.fromkeys(PARTS, (256,)) | dict.fromkeys(("training", "inference"), (256, 32, 1)),
    "cpu": dict.fromkeys(PARTS, (16,)) | {"inference": (16, 1)},
}


def add_parsers(commands: Any) -> None:
    """Each parser sets `run` to a function of the parsed arguments."""
    summary = "time layers and models beside stock PyTorch, on the GPU if there is one"
    parser = commands.add_parser("bench", help=summary, description=summary.capitalize())
    parser.set_defaults(run=run)
    add = parser.add_argument_group("what to measure").add_argument
    add("--part", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    add(
        "--model",
        nargs="+",
        choices=MODELS,
        default=["resnet50", "densenet121"],
        metavar="NAME",
        help="whose steps and layers, of %(choices)s (default: resnet50 densenet121)",
    )
    add("--match", nargs="+", default=[""], metavar="TEXT", help="only names with one of these")
    add("--device", choices=PRECISIONS, help="default: cuda if our kernels run there")
    add("--precision", nargs="+", choices=DTYPES, help="default: bf16 fp16 tf32; fp32 on the CPU")
    add("--batch", nargs="+", type=positive_integer, help="default: by device and part")
    add("--image-size", type=multiple_of_32, default=shapes.IMAGE_SIZE, help="default: %(default)s")
    add("--isa", choices=LIMITS, help="hold us and PyTorch to this instruction set of the CPU")
    add(
        "--peer",
        nargs="*",
        choices=PEERS,
        metavar="NAME",
        help="who runs beside us and eager PyTorch, of %(choices)s (default: compile cudnn-relu on "
        "a GPU; nchw and the installed runtimes on the CPU)",
    )
    add("--rounds", type=positive_integer, default=3, help="at least (default: %(default)s)")
    add("--seconds", type=positive, default=0.5, help="of timing a case (default: %(default)s)")
    add("--timeout", type=positive, default=900, help="seconds for a case (default: %(default)s)")
    add = parser.add_argument_group("output").add_argument
    add("--out", type=Path, metavar="FILE.json", help="is added to (default: new, in results/)")
    add("--chart", type=Path, metavar="FILE", help=".png, .svg or .pdf (default: beside the JSON)")
    add("--json-only", action="store_true", help="no table or chart, and no need of their packages")
    add = parser.add_argument_group("measure nothing").add_mutually_exclusive_group().add_argument
    add(
        "--show",
        nargs="+",
        type=Path,
        metavar="FILE.json",
        help="one table and chart of these",
    )
    add(
        "--roofline",
        nargs=2,
        type=positive,
        metavar=("TFLOP/S", "TB/S"),
        help="calculate each layer's least time on a GPU with these peaks",
    )


def positive(text: str) -> float:
    if not 0 < float(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text} is not between 0 and a million")
    return float(text)


def positive_integer(text: str) -> int:
    positive(text)
    return int(text)


def multiple_of_32(text: str) -> int:
    if positive_integer(text) % 32:
        raise argparse.ArgumentTypeError(f"{text} is not a multiple of 32")
    return int(text)


def run(options: argparse.Namespace) -> None:
    if options.chart and options.chart.suffix not in (".png", ".svg", ".pdf"):
        sys.exit(f"pykernels bench: --chart must name a .png, .svg or .pdf, not {options.chart}")
    if options.roofline:
        _require("rich")
        _print_rooflines(options)
    elif options.show:
        _require("rich", "matplotlib")
        results = _load(options.show[0])
        for path in options.show[1:]:
            for figure in _load(path, results.hardware).figures:
                results.add(figure)
        _show(results, options.chart or options.show[0].with_suffix(".png"))
    else:
        _bench(options)


def _load(path: Path, hardware: str | None = None) -> Results:
    try:
        return Results.load(path, hardware)
    except (OSError, InputError) as error:
        sys.exit(f"pykernels bench: cannot read results: {error}")


def _require(*packages: str, extra: str = "bench") -> None:
    if missing := [name for name in packages if not find_spec(name)]:
        sys.exit(f"pykernels bench needs {', '.join(missing)}: pip install 'pykernels[{extra}]'")


def _peers(options: argparse.Namespace, device: str) -> list[str]:
    if options.peer is None and device == "cuda":
        return ["cudnn-relu", "compile"]
    if options.peer is None:  # compiling a model for the CPU takes minutes
        return [key for key in ("nchw", "openvino", "onnxruntime") if PEERS[key].is_installed()]
    for key in options.peer:
        if device not in PEERS[key].devices:
            sys.exit(f"pykernels bench: {key} is no peer on {device}")
        _require(*PEERS[key].packages, extra="peers")
    return list(dict.fromkeys(options.peer))


def _device(options: argparse.Namespace) -> str:
    if options.isa and (options.device == "cuda" or options.isa not in backends.INSTRUCTION_SETS):
        sys.exit(f"pykernels bench: --isa {options.isa} needs a CPU that runs it")
    if options.device == "cpu" or options.isa:
        return "cpu"
    problem = gpu_problem()
    if problem and options.device:
        sys.exit(f"pykernels bench: --device cuda: {problem}")
    if problem:
        print(f"Measuring the CPU: {problem}")
    return "cpu" if problem else "cuda"


def _cases(options: argparse.Namespace, device: str) -> list[Case]:
    precisions = options.precision or PRECISIONS[device]
    foreign = "fp32" if device == "cuda" else "tf32"
    if foreign in precisions:
        sys.exit(f"pykernels bench: float32 is tf32 on cuda and fp32 on cpu, and this is {device}")
    chosen = dict.fromkeys(
        Case(part, subject, Setting(device, precision, batch, options.image_size, options.isa))
        for precision in precisions
        for part in options.part
        for batch in options.batch or BATCHES[device][part]
        for subject in cases.subjects(part, options.model, options.image_size)
        if any(text in str(subject) for text in options.match)
    )
    if not chosen:
        sys.exit(f"pykernels bench: no model or layer has {' or '.join(options.match)} in its name")
    return list(chosen)


def _bench(options: argparse.Namespace) -> None:
    path = options.out or Path("results", time.strftime("bench-%Y%m%d-%H%M%S.json"))
    if path.suffix != ".json":
        sys.exit(f"pykernels bench: --out must name a .json file, not {path}")
    device = _device(options)
    chosen = _cases(options, device)
    has_models = any(case.part in MODEL_PARTS for case in chosen)
    _require(*["torchvision"] * has_models, *["rich", "matplotlib"] * (not options.json_only))
    effort = Effort(_peers(options, device), options.seconds, options.rounds)
    hardware = describe(device)
    results = _load(path, hardware) if path.is_file() else Results(hardware, [])
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        results.save(path)
    except OSError as error:
        sys.exit(f"pykernels bench: cannot write {path}: {error}")

    measured = []
    print(f"{results.hardware}\nResults go to {path} as they come.", flush=True)
    try:
        with closing(worker.measure_all(chosen, effort, options.timeout)) as figures:
            for figure in figures:
                measured.append(figure)
                results.add(figure)
                results.save(path)
                print(f"[{len(measured)}/{len(chosen)}] {_outcome(figure)}", flush=True)
    except KeyboardInterrupt:
        print("Interrupted")
    if measured and not options.json_only:
        _show(results, options.chart or path.with_suffix(".png"))
    whole = sum(not figure.failures for figure in measured)
    if whole < len(chosen):
        sys.exit(f"pykernels bench: only {whole} of {len(chosen)} cases were measured in full")


def _outcome(figure: Figure) -> str:
    notes = [f"FAILED {name}: {failure}" for name, failure in figure.failures.items()]
    if not math.isnan(figure.ratio()):
        notes.insert(0, f"{figure.ours:.4g} ms, {figure.ratio():.2f}x the best peer's speed")
    return f"{figure.part}: {figure.label}, {figure.setting}: {'; '.join(notes)}"


def _show(results: Results, chart_path: Path) -> None:
    from . import chart, report

    if not results.figures:
        sys.exit("pykernels bench: there are no results to show")
    print(f"\n{results.hardware}\n")
    report.print_figures(results.figures)
    try:
        chart.save_chart(results, chart_path)
    except OSError as error:
        sys.exit(f"pykernels bench: cannot write {chart_path}: {error}")
    print(f"The chart is {chart_path}")


def _print_rooflines(options: argparse.Namespace) -> None:
    from . import report

    peaks = roofline.Peaks(*(1e12 * rate for rate in options.roofline))
    options.part, options.precision = ["layers"], options.precision or ["bf16"]

    def cell(work: roofline.Work) -> str:
        limit = "flops" if work.flops / peaks.flops > work.bytes / peaks.bytes else "bytes"
        return f"{1e6 * work.seconds(peaks):.1f} {limit}"

    rows = [
        [f"{case.subject}, {case.empty_figure().setting}", *map(cell, case.work())]
        for case in _cases(options, "cuda")
    ]
    title = f"Calculated, not measured, for {peaks}"
    report.print_table(title, ["least microseconds, and their limit", "forward", "backward"], rows)
