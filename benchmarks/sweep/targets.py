"""What a figure of the sweep must reach, as stock's time over ours."""

from pykernels.bench.race import EAGER

LEAST = {"Random models": 0.95, "Random layers": 0.9}
LEAST_IN_TRAINING = {"basic ResNet": 1.8, "bottleneck ResNet": 1.3, "DenseNet": 1.6, "VGG": 1.3}
SHORTEST_LAYER_MS = 0.1


def family_of(figure):
    """Those with a target for training on the CPU are a family of their own."""
    family = figure.label.partition(":")[0]
    trains = figure.setting.startswith("training") and figure.conditions
    return f"{family}, training" if trains and family in LEAST_IN_TRAINING else family


def target_of(figure):
    if figure.values[EAGER] < SHORTEST_LAYER_MS:
        return 0
    family, _, trains = family_of(figure).partition(",")
    return LEAST_IN_TRAINING[family] if trains else LEAST[figure.part]
