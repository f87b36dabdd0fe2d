"""`pykernels bench`: what it measures, what it reports, and what it survives."""

import json
import os
import re
import sys
import time
from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.optimization import fuse
from torch.utils.flop_counter import FlopCounterMode

from pykernels import backends, cli, fold, selection
from pykernels.bench import cases, command, library, shapes, steps, worker
from pykernels.bench.cases import Case, Effort
from pykernels.bench.figure import OURS, OURS_ALONE, OURS_IN_GRAPH, OURS_ONE_THREAD, Figure, Results
from pykernels.bench.peers import PEERS
from pykernels.bench.race import EAGER, Race
from pykernels.bench.roofline import Peaks
from pykernels.bench.setting import Setting
from pykernels.bench.shapes import ConvShape
from pykernels.bench.steps import FineTuning, ForwardBackward, Inference
from pykernels.bench.twins import Twins
from pykernels.nn import ConvBNReLU2d
from pykernels.selection import choice
from tests.stock import small_densenet, small_resnet, twin

TINY = Setting("cpu", "fp32", 2, 32)
LAYER = Case("layers", ConvShape(8, 16, 3, 2, 9), TINY)
BRIEF = Effort(seconds=0, least_rounds=1)


@pytest.fixture(autouse=True)
def cudnn_flags(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # steps switch it on


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["pykernels", "bench", *map(str, arguments)])
        cli.main()

    monkeypatch.chdir(tmp_path)
    return run


def test_command_gives_a_table_json_and_a_chart(bench, tmp_path, capsys):
    parts = ("--part", "layers", "forward", "norms", "--match", "1x1s2-256to512", "256-at8-NHWC")
    bench(*parts, "--device", "cpu", "--image-size", 32, "--batch", 2, "--seconds", 0.01)
    (path,) = (tmp_path / "results").glob("*.json")
    figures, output = json.loads(path.read_text())["figures"], capsys.readouterr().out
    assert [figure["library_share"] for figure in figures] == [0, 0, None]
    for figure in figures:
        ratio = figure["values"][EAGER] / figure["values"][OURS]
        assert figure["derived"]["best_peer_over_ours"] == ratio
        assert figure["derived"]["share_of_roofline"] > 0
        assert min(figure["megabytes"].values()) > 2 * 256 * 8 * 8 * 4 / 1e6  # the input
        assert f" {ratio:.2f}x " in output.split("ms, median", 1)[1]
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--match", "vgg"], "no model or layer has vgg"),
        (["--precision", "tf32"], "tf32 on cuda"),
        (["--out", "chart.png"], "must name a .json file"),
        (["--out", "/dev/null/results.json"], "cannot write"),
        (["--show", "absent.json"], "cannot read results.*absent.json"),
        (["--show", __file__], "cannot read results"),
        (["--chart", "chart.txt"], "must name a .png"),
        (["--peer", "cudnn-relu"], "no peer on cpu"),
        (["--batch", 0], "2"),
        (["--image-size", 100], "2"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(bench, tmp_path, arguments, cause):
    with pytest.raises(SystemExit, match=cause):
        bench("--device", "cpu", *arguments)
    assert not any(tmp_path.iterdir())


def test_missing_packages_are_named_with_their_extra(bench, monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=r"torchvision, rich, matplotlib.*pykernels\[bench\]"):
        bench("--device", "cpu")


def test_interruption_keeps_what_was_measured(bench, monkeypatch, tmp_path):
    def measure_all(chosen, effort, timeout):
        yield Figure("first", "ms", {OURS: 1.0, EAGER: 2.0})
        assert Results.load(tmp_path / "saved.json").figures[0].label == "first"
        raise KeyboardInterrupt

    monkeypatch.setattr(worker, "measure_all", measure_all)
    monkeypatch.setattr(command, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match="only 1 of 8 cases"):
        bench("--device", "cpu", "--part", "norms", "--json-only", "--out", "saved.json")


def test_saved_results_are_shown_with_their_text_as_it_is(bench, tmp_path, capsys):
    times = {OURS: 3.0, OURS_IN_GRAPH: 2.0, OURS_ALONE: 1.0, EAGER: 8.0, "compiled": 5.0}
    good = Figure("[/b] $x^{$ :smile:", "ms", times, "Part", "bf16", roofline=0.5)
    failed = Figure("other", "ms", {}, "Part", "bf16", failures={OURS: "out of memory"})
    Results("$\\card{$", [good, failed]).save(tmp_path / "saved.json")
    bench("--show", "saved.json")
    output = " ".join(capsys.readouterr().out.split())
    assert "[/b] $x^{$ :smile:, bf16 3 2 1 8 5 2.50x 5.00x 25%" in output
    assert "FAILED other, bf16, pykernels: out of memory" in output
    assert (tmp_path / "saved.png").exists()


def test_saved_results_are_checked_and_cannot_steer_the_terminal(bench, tmp_path, capsys):
    figure = Figure("\x1b[2J", "ms", {OURS: 1.0, "\x1b[31m": 2.0})
    Results("\x1b[0m", [figure]).save(tmp_path / "saved.json")
    bench("--show", "saved.json")
    output = capsys.readouterr().out
    assert "\x1b" not in output and "\\x1b[2J" in output
    Results("CPU", [replace(figure, megabytes={OURS: "n/a"})]).save(tmp_path / "saved.json")
    with pytest.raises(SystemExit, match="'n/a' in place of a number"):
        bench("--show", "saved.json")


def test_runs_add_up_in_one_file_and_files_in_one_table(bench, monkeypatch, tmp_path, capsys):
    def run(times, out, *options):
        def measure_all(chosen, effort, timeout):
            yield from (replace(case.empty_figure(), values=times) for case in chosen)

        monkeypatch.setattr(worker, "measure_all", measure_all)
        bench("--device", "cpu", "--part", "training", "--json-only", "--out", out, *options)

    run({OURS: 1.0, EAGER: 2.0}, "a.json")
    run({OURS: 1.0, EAGER: 3.0}, "a.json", "--model", "resnet18", "resnet50")
    run({}, "a.json", "--model", "resnet18")  # a failure takes nothing away
    run({OURS: 1.0, EAGER: 4.0}, "b.json", "--model", "resnet18", "--batch", 2)
    capsys.readouterr()
    bench("--show", "a.json", "b.json", "--chart", "all.svg")
    rows = re.findall(r"(\w+), fp32, batch (\d+) .* (\d).00x", capsys.readouterr().out)
    assert [" ".join(row) for row in rows] == [
        *("resnet50 16 3", "densenet121 16 2", "resnet18 16 3", "resnet18 2 4")
    ]
    assert "<svg" in (tmp_path / "all.svg").read_text()

    Results("another machine", []).save(tmp_path / "c.json")
    with pytest.raises(SystemExit, match=r"c\.json.* from another machine"):
        run({OURS: 1.0}, "c.json")
    assert not Results.load(tmp_path / "c.json").figures


class Scripted(NamedTuple):
    fate: str
    setting: Setting = TINY

    def empty_figure(self):
        return Figure(self.fate, "ms", {})

    def measure(self, effort):
        if self.fate == "crashes":
            os._exit(3)
        if self.fate == "raises":
            raise torch.OutOfMemoryError("no room")
        time.sleep(600 if self.fate == "hangs" else 0)
        sets = f"{backends.instruction_set()} {torch.backends.cpu.get_cpu_capability()}"
        return Figure(self.fate, "ms", {OURS: 1.0}, conditions=sets)


def test_a_case_that_raises_or_crashes_costs_no_other():
    fates = ["raises", "works", "crashes", "works"]
    limit = "avx2" if "avx2" in backends.INSTRUCTION_SETS else None
    setting = TINY._replace(instruction_set=limit)
    figures = list(worker.measure_all([Scripted(fate, setting) for fate in fates], BRIEF, 120))
    assert not limit or figures[-1].conditions == "avx2 AVX2"
    assert [figure.label for figure in figures] == fates
    assert [list(figure.failures.values()) for figure in figures] == [
        ["OutOfMemoryError: no room"],
        [],
        ["its process ended with status 3"],
        [],
    ]


def test_a_case_that_hangs_is_given_up():
    (figure,) = worker.measure_all([Scripted("hangs")], BRIEF, 0.1)
    assert figure.failures == {worker.WHOLE_CASE: "no result after 0.1 s"}


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y: y * 1.01, "output is off by 1.0e-02"),
        (lambda y: y * torch.nan, "output is off by nan"),
        (lambda y: y.detach() + 2 * (y - y.detach()), "gradients is off by 1.0e+00"),
        (lambda y: y.view(7), "RuntimeError"),
    ],
)
def test_a_wrong_or_failing_contender_gets_no_time_and_costs_no_other(spoil, cause):
    race = LAYER.race()
    race.steps["bad"] = race.stock_step(lambda module: lambda x: spoil(module(x)))
    figure = cases.measure(LAYER.empty_figure(), race, BRIEF)
    assert figure.values.keys() == figure.megabytes.keys() == {OURS, EAGER}
    assert cause in figure.failures["bad"]


def small_race(kind, **options):
    ours = small_resnet(layers=[1] * 4)
    return Race(kind, Twins(ours, twin(ours)), TINY.activations(), TINY, **options)


def test_fine_tuning_leaves_the_norms_alone():
    race = small_race(FineTuning)
    race.steps[OURS]()
    norm, conv = race.steps[OURS].module.bn1, race.steps[OURS].module.conv1
    assert (norm.num_batches_tracked, norm.weight.grad) == (0, None)
    assert conv.weight.grad.any()


def test_our_step_on_one_thread_is_no_peer(threads):
    threads(2)
    race, seen = LAYER.race(), set()
    race.twins.ours.register_forward_hook(lambda *_: seen.add(torch.get_num_threads()))
    figure = cases.measure(LAYER.empty_figure(), race, BRIEF._replace(peers=["one-thread"]))
    assert (seen, torch.get_num_threads()) == ({1}, 2)
    assert figure.best_peer == figure.values[EAGER]
    assert figure.gain_from_threads() == figure.values[OURS_ONE_THREAD] / figure.values[OURS]


@pytest.mark.parametrize("key", ["openvino", "onnxruntime"])
def test_runtimes_compute_in_fp32_and_report_nothing(key):
    if not PEERS[key].is_installed():
        pytest.skip("needs pykernels[peers]")
    figure = cases.measure(LAYER.empty_figure(), small_race(Inference), BRIEF._replace(peers=[key]))
    assert figure.errors[PEERS[key].name]["output"] < 1e-5
    assert sys.modules.get("openvino_telemetry") is None
    assert key == "openvino" or os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def test_floor_on_the_cpu_counts_whole_winograd_tiles_in_fp32():
    case = Case("forward", ConvShape(8, 16, 3, 1, 7), TINY)
    (work,) = case.work()
    assert work.seconds(Peaks(1, 1e-9, 1)) == pytest.approx(2 * 2 * (2 * 2 * 36) * 8 * 16)
    assert work.seconds(Peaks(8, 1e-9, 1)) == 2 * 2 * (7 * 7 * 9) * 8 * 16 / 8


def test_models_have_their_published_multiplications_and_the_shared_layers():
    resnet, densenet = shapes.convs_of("resnet50"), shapes.convs_of("densenet121")
    assert (len(resnet), resnet.total(), densenet.total()) == (23, 53, 120)
    assert set(shapes.CONVS) <= {*resnet, *densenet}
    for name, billions in [("resnet50", 4.09), ("densenet121", 2.83)]:  # torchvision's figures
        work = Case("inference", name, Setting("cpu", "fp32", 1)).work()
        assert sum(each.flops for each in work) / 2e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("shape", [LAYER.subject, ConvShape(3, 8, 7, 2, 12)], ids=str)
def test_roofline_counts_the_arithmetic_that_pytorch_counts(shape):
    case = LAYER._replace(subject=shape)
    with FlopCounterMode(display=False) as counter:
        case.race().steps[EAGER]()
    assert sum(work.flops for work in case.work()) == counter.get_total_flops()


def test_roofline_is_the_longer_of_arithmetic_and_traffic(bench, capsys):
    bench("--roofline", 1000, 2, "--match", "1x1s1-64to256", "3x3s1-512to512")
    output = " ".join(capsys.readouterr().out.split())
    moved = 2 * (256 * 56 * 56 * (64 + 256) + 64 * 256)
    assert f"1x1s1-64to256-at56, bf16, batch 256 {moved / 2e6:.1f} bytes" in output
    flops = 2 * 256 * 7 * 7 * 512 * 512 * 9
    assert f"batch 256 {flops / 1e9:.1f} flops {2 * flops / 1e9:.1f} flops" in output


@pytest.mark.parametrize("kind", [ForwardBackward, Inference])
def test_library_share_is_by_multiplications(kind):
    model = nn.Sequential(ConvBNReLU2d(8, 8, 1), ConvBNReLU2d(8, 8, 1, groups=4))
    assert library.library_share(kind(model, TINY.activations(8, 4), TINY)) == 1 / 5


@pytest.fixture
def fused_calls(monkeypatch):
    """cuDNN's two calls in plain PyTorch. Counts them."""
    calls = Counter()

    def add_relu(x, weight, addend, alpha, bias, *window):
        calls["add_relu" if alpha else "relu"] += 1
        return (F.conv2d(x, weight, bias, *window) + alpha * addend).relu()

    def relu(x, weight, *rest):
        return add_relu(x, weight, 0, 0, *rest)

    monkeypatch.setattr(torch, "cudnn_convolution_add_relu", add_relu)
    monkeypatch.setattr(torch, "cudnn_convolution_relu", relu)
    return calls


@pytest.mark.parametrize(
    ("make", "counts"),
    [(small_resnet, {"relu": 11, "add_relu": 5}), (small_densenet, {"relu": 6})],
)
def test_fused_calls_replace_every_convolution_before_a_relu(fused_calls, make, counts):
    model, x = twin(make()).eval(), TINY.activations()
    torch.testing.assert_close(library.with_fused_calls(fuse(model))(x), model(x))
    assert fused_calls == counts


@pytest.fixture
def mock_gpu(monkeypatch):
    """The CPU with a GPU's procedure. Selection finds the library fastest, and a graph's replay
    runs its step again."""
    monkeypatch.setattr(Setting, "on_gpu", True)
    monkeypatch.setitem(choice.TIMERS, "cpu", lambda call, plan: plan)
    monkeypatch.setitem(PEERS, "cudnn-relu", PEERS["cudnn-relu"]._replace(devices=["cpu"]))
    monkeypatch.setattr(steps, "_side_stream", lambda: None)
    monkeypatch.setattr(steps.Replay, "__call__", lambda replay: replay.results.__self__())
    for name in ("synchronize", "reset_peak_memory_stats", "graph", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, mock.create_autospec(getattr(torch.cuda, name)))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)
    with selection.policy("fastest"):
        yield
    choice.forget()


def test_on_a_gpu_we_run_with_selection_and_alone_beside_cudnn(mock_gpu, fused_calls):
    race = small_race(Inference, prepare=(fold, fuse))
    figure = cases.measure(LAYER.empty_figure(), race, BRIEF._replace(peers=["cudnn-relu"]))
    peers = {EAGER, "eager in graph", "cudnn_convolution_relu in graph"}
    assert figure.values.keys() == {OURS, OURS_IN_GRAPH, OURS_ALONE, *peers}
    assert figure.best_peer == min(figure.values[name] for name in peers)
    assert figure.library_share == 1
    assert library.library_share(race.steps[OURS_ALONE]) == 0
    pools = [call.args[1] for call in torch.cuda.graph.call_args_list]
    assert pools[0] is None and None not in pools[1:]
