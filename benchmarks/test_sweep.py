"""No slow corners: random layers and models beside stock, in the same layout and precision."""

import pytest

from benchmarks.sweep.draws import PARTS, draw
from benchmarks.sweep.targets import target_of
from pykernels.bench import cases
from pykernels.bench.race import EAGER


@pytest.mark.parametrize(
    ("part", "index"), [(name, index) for name in PARTS for index in range(PARTS[name].count)]
)
def test_random(
    effort, accept, compiled, require_full_size, pytestconfig, usual_setting, seed, part, index
):
    if pytestconfig.option.quick and index >= len(PARTS[part].families):
        pytest.skip("--quick takes one of each family")
    case, device = draw(seed, part, index), usual_setting.device
    case = case._replace(compiled=case.compiled and bool(compiled))
    figure = case.empty_figure(device)
    figure.label += f" (seed {seed}, {index})"
    cases.measure(figure, case.race(device), effort())
    if EAGER in figure.failures:
        pytest.skip(f"stock itself fails here: {figure.failures[EAGER]}")
    accept(figure)
    require_full_size()
    assert figure.ratio() >= target_of(figure)
