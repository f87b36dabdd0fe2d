"""Once a batch is past the caches, ten times the batch costs ten times as much, and no more."""

import statistics

import pytest

import pykernels
from pykernels.bench import twins
from pykernels.bench.figure import OURS, Figure
from pykernels.bench.memory import peak_megabytes
from pykernels.bench.race import seconds_of
from pykernels.bench.steps import Inference, Training

FACTOR = 10
BATCH, IMAGE_SIZE = 32, 112  # ten of these take ResNet-50 4 GB
MOST_GROWTH = 1.1
ROUNDS = 3


@pytest.mark.parametrize("part", ["training", "fold"])
@pytest.mark.parametrize("name", ["resnet18", "resnet50", "densenet121"])
def test_each_image_costs_the_same(record, require_full_size, usual_setting, name, part):
    model, steps = twins.model(name).ours, []
    small = min(BATCH, 2 * usual_setting.batch)
    for batch in (small, FACTOR * small):
        size = min(IMAGE_SIZE, usual_setting.image_size)
        setting = usual_setting._replace(batch=batch, image_size=size)
        kind, prepare = (Training, None) if part == "training" else (Inference, pykernels.fold)
        steps.append(kind(model, setting.activations(), setting, prepare=prepare))
        steps[-1]()

    megabytes = [peak_megabytes(step) for step in steps]
    rounds = [[1e3 * seconds_of(step, step.setting) for step in steps] for _ in range(ROUNDS)]
    milliseconds = list(map(statistics.median, zip(*rounds, strict=True)))
    growth = []
    for unit, costs in (("ms", milliseconds), ("MB at the peak", megabytes)):
        growth.append(costs[1] / costs[0] / FACTOR)
        for step, cost in zip(steps, costs, strict=True):
            label = f"{step.setting} {name}, {part}, batch {step.setting.batch}"
            values = {OURS: cost / step.setting.batch}
            record(Figure(label, f"{unit} per image", values, part=f"Scaling, {unit}"))
    require_full_size()
    assert max(growth) <= MOST_GROWTH
