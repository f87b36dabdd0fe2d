"""`pykernels train` on the flower photos: its accuracy, its time, and an epoch beside stock's."""

import json
import statistics
import subprocess
import sys
import time

import pytest
import torchvision

from pykernels import models
from pykernels.bench.figure import OURS, Figure
from pykernels.training import adapt, folders
from pykernels.training.loading import Loader
from pykernels.training.loop import Trainer
from pykernels.training.machine import Group, Machine
from pykernels.training.options import Options
from tests.pretrained import HUB, PHOTOS, weights

ACCURACIES = {"last": 0.83, "all": 0.83, "head": 0.80}  # at least
SECONDS = 180  # at most, for the whole command on two cores
EPOCH_SPEEDUP = 1.5  # at least, on the CPU
STOCK = "eager channels_last"

pytestmark = pytest.mark.skipif(
    not PHOTOS.is_dir(), reason=f"needs the flower photos in PYKERNELS_PHOTOS ({PHOTOS})"
)


@pytest.mark.parametrize("mode", ACCURACIES)
def test_default_options_are_accurate_and_quick(record, require_full_size, tmp_path, mode):
    require_full_size()
    weights("resnet18")  # downloads them, or skips
    command = [sys.executable, "-m", "pykernels", "train", PHOTOS, "--model", "resnet18"]
    command += ["--weights", HUB["resnet18"], "--mode", mode, "--out", tmp_path / "run"]
    start = time.perf_counter()
    subprocess.run(command, check=True)
    seconds = time.perf_counter() - start
    history = json.loads((tmp_path / "run/results.json").read_text())["history"]
    accuracy = history[-1]["val_accuracy"]
    record(Figure(f"train --mode {mode}, to {accuracy:.1%}", "s", {OURS: seconds}, "transfer"))
    assert accuracy >= ACCURACIES[mode]
    assert seconds < SECONDS


def test_epoch_with_image_loading(pytestconfig, record, require_full_size, setting):
    """The command's own loop, validation included. No decoded image is kept between epochs."""
    rounds = 1 if pytestconfig.option.quick else 3
    options = Options(weights="equal", mode="all", lr=1e-4, epochs=rounds)
    ours, stock = adapt(models.resnet18(), 5, "all"), torchvision.models.resnet18(num_classes=5)
    stock.load_state_dict(ours.state_dict())
    preprocessing, data = models.Preprocessing().at_size(setting.image_size), folders.scan(PHOTOS)
    machine = Machine.choose(setting.device, setting.precision.replace("tf32", "fp32"))
    with Loader(preprocessing, machine, cache_bytes=0) as loader:
        trainers = {
            name: Trainer(model, data, options, loader, Group())
            for name, model in {STOCK: stock, OURS: ours}.items()
        }
        for trainer in [*trainers.values()] * rounds:
            trainer.run_epoch()
    epochs = {name: trainer.history for name, trainer in trainers.items()}
    seconds = {name: statistics.median(e["seconds"] for e in epochs[name]) for name in epochs}
    label = "epoch of resnet18, with image loading"
    record(figure := Figure(label, "s", seconds, "transfer", str(setting), setting.conditions()))
    assert epochs[OURS][0]["train_loss"] == pytest.approx(epochs[STOCK][0]["train_loss"], rel=0.02)
    if not setting.on_gpu:
        require_full_size()
        assert figure.ratio() >= EPOCH_SPEEDUP
