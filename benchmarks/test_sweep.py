"""No slow corners: random layers and models beside stock, in the same layout and precision."""

import pytest

from benchmarks.sweep.draws import PARTS, draw
from pykernels.bench import cases
from pykernels.bench.figure import OURS
from pykernels.bench.race import EAGER

LEAST = {"model": 0.95, "layer": 0.9}
LEAST_IN_TRAINING = {"basic ResNet": 1.8, "bottleneck ResNet": 1.3, "DenseNet": 1.6, "VGG": 1.3}
SHORTEST_LAYER_MS = 0.1


@pytest.mark.parametrize(
    ("part", "index"), [(name, index) for name in PARTS for index in range(PARTS[name].count)]
)
def test_random(effort, accept, compiled, pytestconfig, usual_setting, seed, part, index):
    if pytestconfig.option.quick and index >= len(PARTS[part].families):
        pytest.skip("--quick takes one of each family")
    case, device = draw(seed, part, index), usual_setting.device
    case = case._replace(compiled=case.compiled and bool(compiled))
    figure = case.empty_figure(device)
    figure.label += f" (seed {seed}, {index})"
    accept(cases.measure(figure, case.race(device), effort()))
    if pytestconfig.option.quick or (part == "layer" and figure.values[EAGER] < SHORTEST_LAYER_MS):
        return
    least = LEAST[part]
    if case.mode == "training" and device == "cpu":
        least = LEAST_IN_TRAINING.get(case.subject.family, least)
    assert figure.values[EAGER] / figure.values[OURS] >= least
