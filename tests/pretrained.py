"""Pretrained weights and real photos. A test that lacks them skips."""

import functools
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms import v2

from pykernels import models

ROOT = Path(__file__).parents[1]
PHOTOS = Path(os.environ.get("PYKERNELS_PHOTOS", ROOT.parent / "shared/data/flowers"))
# Among hundreds of tensors, two equally good sequences of roundings differ by a factor of two.
SPREAD = 4

HUB = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "densenet121": "timm/densenet121.tv_in1k",
}


@functools.cache
def weights(name):
    try:
        return load_file(hf_hub_download(HUB[name], "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs {HUB[name]} from the Hugging Face hub: {error}")


def pretrained(name):
    model = getattr(models, name)()
    model.load_state_dict(weights(name))
    return model


def photos(count, pattern="**/*.jpg", size=224):
    paths = sorted(PHOTOS.glob(pattern))
    if len(paths) < count:
        pytest.skip(f"needs {count} photos matching {pattern} in PYKERNELS_PHOTOS ({PHOTOS})")
    prepare = v2.Compose(
        [
            v2.Resize(size),
            v2.CenterCrop(size),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    chosen = paths[:: len(paths) // count][:count]
    return torch.stack([prepare(Image.open(path).convert("RGB")) for path in chosen])
