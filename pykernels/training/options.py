"""The options of a run: one list for the command line, the Python API and the run folder."""

import dataclasses
import math
import os
from dataclasses import dataclass
from typing import Any

from ..models import MODELS, checkpoints
from ..models.inputs import InputError
from ..models.preprocessing import LARGEST_SIDE
from .modes import DEFAULT_LAYERS, MODES

# A resumed run may be given other values for these.
_CHANGEABLE = ("epochs", "device", "precision")


def _option(default: Any, kind: type, help: str, **rules: Any) -> Any:
    """Rules: `choices`, `within` two inclusive bounds, and `nargs` for several values."""
    return dataclasses.field(default=default, metadata={"type": kind, "help": help, **rules})


@dataclass(frozen=True)
class Options:
    """Run folders store these fields by name. None leaves the value to be chosen."""

    model: str | None = _option(
        None, str, "default: the one that the weights fit, or resnet18", choices=tuple(MODELS)
    )
    weights: str | None = _option(
        None, str, "a hub name, a .safetensors or .pth file, or its folder (default: from scratch)"
    )
    mode: str | None = _option(
        None,
        str,
        "train everything, only the last layers, or one added linear layer "
        "(default: last, or all without weights)",
        choices=MODES,
    )
    layers: int | None = _option(
        None,
        int,
        "how many layers --mode last trains: 1 is the classifier, and each more adds a stage "
        f"(default: {DEFAULT_LAYERS})",
        within=(1, 6),
    )
    epochs: int = _option(5, int, "passes over the training images", within=(1, math.inf))
    batch_size: int = _option(16, int, "images per step and process", within=(2, math.inf))
    lr: float | None = _option(
        None, float, "AdamW's peak learning rate (default: by mode)", within=(0, math.inf)
    )
    weight_decay: float = _option(0.01, float, "AdamW's weight decay", within=(0, math.inf))
    augment: str = _option(
        "crop",
        str,
        "train on centre crops, on random crops, or on random crops that may be mirrored",
        choices=("none", "crop", "flip"),
    )
    val_fraction: float = _option(
        0.2, float, "the share of each class held out if there is no val/", within=(0.001, 0.9)
    )
    image_size: int | None = _option(
        None, int, "the input's side (default: the weights', or 224)", within=(32, LARGEST_SIDE)
    )
    mean: tuple[float, ...] | None = _option(
        None, float, "of red, green and blue, from 0 to 1 (default: the weights')", nargs=3
    )
    std: tuple[float, ...] | None = _option(
        None, float, "their standard deviations (default: the weights')", nargs=3
    )
    seed: int = _option(0, int, "of the split, new weights, order and crops", within=(0, 2**63 - 1))
    device: str = _option("auto", str, "such as cpu, cuda or cuda:1")
    precision: str = _option(
        "auto", str, "of training's activations", choices=("auto", "fp32", "bf16", "fp16")
    )

    def __post_init__(self) -> None:
        if isinstance(self.weights, os.PathLike):
            object.__setattr__(self, "weights", os.path.abspath(self.weights))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if count := field.metadata.get("nargs"):
                if not isinstance(value, list | tuple) or len(value) != count:
                    raise InputError(f"{flag(field.name)} takes {count} values, but is {value!r}")
                object.__setattr__(self, field.name, tuple(value))
            for item in value if count else [value]:
                _check(field, item)
        if self.layers is not None and self.mode not in (None, "last"):
            raise InputError(f"--layers is for --mode last, but the mode is {self.mode}")

    def located(self) -> "Options":
        """With local weights at a path that holds in any working directory."""
        if not self.weights or checkpoints.is_hub_name(self.weights):
            return self
        return dataclasses.replace(self, weights=os.path.abspath(os.path.expanduser(self.weights)))

    def resumed_with(self, given: dict[str, Any]) -> "Options":
        """Repeating the first command is fine, but a run has one set of options."""
        asked = Options(**given)
        for name in given:
            ours, theirs = getattr(self, name), getattr(asked, name)
            # The file of weights is no longer needed, and may be gone.
            same_file = name == "weights" and ours == asked.located().weights
            if name not in _CHANGEABLE and theirs not in (ours, None) and not same_file:
                raise InputError(
                    f"the run has {flag(name)} {ours}, and cannot resume with {theirs}. "
                    "Leave the option out, or start a new run with another --out"
                )
        return dataclasses.replace(self, **{k: v for k, v in given.items() if k in _CHANGEABLE})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check(field: "dataclasses.Field[Any]", value: Any) -> None:
    kind, choices = field.metadata["type"], field.metadata.get("choices")
    low, high = field.metadata.get("within", (-math.inf, math.inf))
    if choices and value not in choices:
        wanted = f"one of {', '.join(choices)}"
    elif isinstance(value, bool) or not isinstance(value, int | float if kind is float else kind):
        wanted = {int: "a whole number", float: "a number", str: "text"}[kind]
    elif kind is not str and not -math.inf < value < math.inf:
        wanted = "finite"
    elif kind is not str and not low <= value <= high:
        wanted = f"at least {low}" if high == math.inf else f"{low} to {high}"
    else:
        return
    raise InputError(f"{flag(field.name)} must be {wanted}, but is {value!r}")
