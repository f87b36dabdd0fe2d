import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from pykernels import cli
from pykernels.models import MODELS
from pykernels.training import charts
from tests.training import small


@pytest.fixture
def quick(monkeypatch):
    """A narrow network, and no time spent on charts."""
    monkeypatch.setitem(MODELS, "resnet18", small.narrow)
    for chart in ("curves", "confusion"):
        monkeypatch.setattr(charts, chart, lambda *_: b"")


@pytest.fixture
def data(tmp_path):
    """18 images to train on, and 9 to validate."""
    small.photos(tmp_path / "data/train", 6)
    small.photos(tmp_path / "data/val", 3, seed=100)
    return tmp_path / "data"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def publish(tmp_path):
    """Saves a model's weights as timm does, with a preprocessing that is not ImageNet's."""

    def save(model, **changes):
        folder = tmp_path / "weights"
        folder.mkdir(exist_ok=True)
        save_file(model.state_dict(), folder / "model.safetensors")
        described = {"input_size": [3, 32, 32], "crop_pct": 0.8, "interpolation": "bicubic"}
        described |= {"mean": [0.5, 0.4, 0.3], "std": [0.2, 0.3, 0.4], **changes}
        config = {"architecture": "resnet18", "pretrained_cfg": described}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return save


@pytest.fixture
def weights(publish):
    model = small.narrow(num_classes=20)
    with torch.no_grad():
        model.fc.bias -= 10  # as after training with binary cross-entropy
    return publish(model)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `pykernels`, and gives what it printed. With `fails`, that is its complaint."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["pykernels", *map(str, arguments)])
        capsys.readouterr()
        if not fails:
            cli.main()
            return capsys.readouterr().out
        with pytest.raises(SystemExit, match=r"^1$"):
            cli.main()
        return capsys.readouterr().err.rpartition(": error: ")[2]

    return run
