"""Small photos and a narrow ResNet-18. As a script, this is `pykernels` with that network."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from pykernels import cli, models
from pykernels.models import MODELS

COLORS = {"blue": (30, 40, 220), "green": (30, 220, 40), "red": (220, 40, 30)}
QUICK = {"image_size": 32, "epochs": 1, "device": "cpu"}
narrow = functools.partial(models.resnet18, width=8)


def photo(path, color=(90, 90, 90), seed=0):
    noise = np.random.default_rng(seed).integers(-30, 30, (36, 44, 3))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((noise + color).astype(np.uint8)).save(path, "PNG")
    return path


def photos(folder, count, classes=COLORS, seed=0):
    for name, color in zip(classes, COLORS.values(), strict=False):
        for index in range(count):
            photo(folder / name / f"{index}.png", color, seed + index)
    return folder


def flags(**options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def start(*arguments, launcher=()):
    command = [sys.executable, *launcher, "-m", __spec__.name, *map(str, arguments)]
    return subprocess.Popen(
        command,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


if __name__ == "__main__":
    MODELS["resnet18"] = narrow
    cli.main()
    # One that outlives the run can abort the process at exit; see test_distributed.py.
    assert not any("gloo" in name.read_text() for name in Path("/proc/self/task").glob("*/comm"))
