import gc
import io
from pathlib import Path

import pytest
import torch

from pykernels.bench import cases
from pykernels.bench.figure import Figure, Results
from pykernels.bench.race import TIME_UNIT
from pykernels.bench.setting import PRECISIONS, Setting, describe, gpu_problem

CPU_BATCH = 16
ALL_PRECISIONS = PRECISIONS | {"cpu": ["fp32", "bf16"]}
QUICK_BATCH, QUICK_IMAGE_SIZE = 4, 64
FIGURES = pytest.StashKey[list]()


def pytest_addoption(parser):
    add = parser.getgroup("pykernels").addoption
    add("--device", choices=list(PRECISIONS), help="only this one (default: all that are present)")
    add("--cuda-batch", type=int, default=256, help="default: %(default)s")
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    add("--out", type=Path, help="add each figure at once to this JSON of `pykernels bench`")
    add("--seeds", type=int, nargs="+", default=[0], help="of the sweep (default: 0)")
    add("--quick", action="store_true", help="only see that all runs: tiny sizes, no targets")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.option.device == "cuda" and (problem := gpu_problem()):
        raise pytest.UsageError(f"--device=cuda: {problem}")
    config.stash[FIGURES] = []
    config.option.benchmark_quiet = True  # its own table would show our times without the peers'


def devices(config):
    if config.option.device:
        return [config.option.device]
    return ["cpu"] if gpu_problem() else ["cpu", "cuda"]


def hardware(config):
    return "; ".join(describe(device) for device in devices(config))


def pytest_generate_tests(metafunc):
    """`setting` is each device in each precision, and `usual_setting` each device once."""
    option = metafunc.config.option

    def make(device, precision):
        if option.quick:
            return Setting(device, precision, QUICK_BATCH, QUICK_IMAGE_SIZE)
        batch = option.cuda_batch if device == "cuda" else CPU_BATCH
        return Setting(device, precision, batch)

    present = devices(metafunc.config)
    usual = [make(device, PRECISIONS[device][0]) for device in present]
    settings = {
        "setting": [make(device, each) for device in present for each in ALL_PRECISIONS[device]],
        "usual_setting": usual,
        "cpu_setting": [setting for setting in usual if not setting.on_gpu],
        "gpu_setting": [setting for setting in usual if setting.on_gpu],
    }
    for name in settings.keys() & metafunc.fixturenames:
        metafunc.parametrize(name, settings[name], ids=str)
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", option.seeds, ids="seed{}".format)


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def record(pytestconfig):
    """Puts a figure in the table and the JSON."""

    def record_figure(figure):
        pytestconfig.stash[FIGURES].append(figure)
        if path := pytestconfig.option.out:
            machine = hardware(pytestconfig)
            results = Results.load(path, machine) if path.exists() else Results(machine, [])
            results.add(figure)
            results.save(path)

    return record_figure


@pytest.fixture
def require_full_size(pytestconfig):
    """To be called before a target is asserted."""

    def require():
        if pytestconfig.option.quick:
            pytest.skip("ran, but targets do not hold at the sizes of --quick")

    return require


@pytest.fixture
def compiled(pytestconfig):
    """torch.compile's name among the peers, unless it is left out."""
    return [] if pytestconfig.option.no_compile or pytestconfig.option.quick else ["compile"]


@pytest.fixture
def effort(benchmark, pytestconfig):
    """A close target takes `patience` times the rounds.

    pytest-benchmark's own statistics are those of our turns. Before each, the peers have theirs.
    """
    option = pytestconfig.option

    def take_turns(race, rounds):
        benchmark.pedantic(race.our_turn, setup=race.peers_turn, rounds=rounds)

    def make(peers=(), patience=1):
        seconds = 0 if option.quick else patience * float(option.benchmark_max_time)
        rounds = 1 if option.quick else patience * option.benchmark_min_rounds
        return cases.Effort(peers, seconds, rounds, take_turns)

    return make


@pytest.fixture
def accept(benchmark, record):
    """Records a figure, and fails if a contender did."""

    def accept_figure(figure):
        benchmark.extra_info.update(figure.as_json())
        record(figure)
        assert not figure.failures
        return figure

    return accept_figure


@pytest.fixture
def run_case(effort, accept):
    """Measures one of the cases of `pykernels bench`."""
    return lambda case, *peers: accept(case.measure(effort(peers)))


@pytest.fixture
def run(effort, accept):
    """Measures any other race in the same way."""

    def run_race(label, race, patience=1):
        figure = Figure(f"{race.setting} {label}, batch {race.setting.batch}", TIME_UNIT, {})
        return accept(cases.measure(figure, race, effort(patience=patience)))

    return run_race


def pytest_benchmark_update_json(config, output_json):
    output_json["hardware"] = hardware(config)
    output_json["figures"] = [figure.as_json() for figure in config.stash[FIGURES]]


def pytest_terminal_summary(terminalreporter, config):
    if (figures := config.stash[FIGURES]) and not config.option.no_summary:
        from pykernels.bench.report import print_figures  # --no-summary does without rich

        print_figures(figures, tables := io.StringIO())
        terminalreporter.section("pykernels beside its peers")
        lines = [hardware(config)]
        if not config.option.device and (problem := gpu_problem()):
            lines.append(f"Nothing ran on a GPU: {problem}")
        if config.option.quick:
            lines.append("--quick: these figures mean nothing")
        for line in lines + tables.getvalue().splitlines():
            terminalreporter.write_line(line)
