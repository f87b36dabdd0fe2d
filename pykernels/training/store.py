"""The run folder. docs/training.md describes its format, which every later release must open.

Each file is replaced in one step. run.json comes first, and each epoch's checkpoint comes before
the files that are made from it, so whatever a kill leaves can be resumed.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ..models import MODELS, Preprocessing
from ..models.checkpoints import State, read_safetensors
from ..models.inputs import InputError, json_file, some
from ..models.weights import PREPROCESSING_KEY
from .folders import RUN_CHARTS, RUN_MARKERS, Dataset, Sample
from .modes import adapt
from .options import Options

FORMAT_VERSION = 1

RECORD, LOCK = RUN_MARKERS
SPLIT, CHECKPOINT = "split.json", "checkpoint.safetensors"
MODEL, HEAD, RESULTS = "model.safetensors", "head.safetensors", "results.json"
CURVES, CONFUSION = RUN_CHARTS
# In the order in which they can go, so that what is left is always a run.
_FILES = (CURVES, CONFUSION, RESULTS, MODEL, HEAD, CHECKPOINT, SPLIT, RECORD)


@dataclass(frozen=True)
class Record:
    """What run.json holds. Its options name a model and a mode."""

    classes: list[str]
    preprocessing: Preprocessing
    data: str
    options: Options

    def model_from(self, state: State, path: Path) -> nn.Module:
        """The model in the run's mode, with the tensors that were read from `path`."""
        options = self.options
        assert options.model and options.mode
        outputs = len(self.classes)
        for key in ("network.fc.bias", "network.classifier.bias"):
            outputs = len(state[key]) if key in state else outputs
        network = MODELS[options.model](num_classes=outputs)
        model = adapt(network, len(self.classes), options.mode, options.layers or 1)
        try:
            model.load_state_dict(state)
        except RuntimeError as error:
            wanted = f"{options.model} with {len(self.classes)} classes"
            raise InputError(f"{path} does not fit the {wanted} in {RECORD}") from error
        return model


class Checkpoint(NamedTuple):
    model: State
    optimizer: State
    confusion: Tensor
    history: list[dict[str, Any]]
    scaler: str


def _with_prefix(prefix: str, state: State) -> State:
    return {f"{prefix}.{key}": value for key, value in state.items()}


def _under(prefix: str, state: State) -> State:
    start = f"{prefix}."
    return {key.removeprefix(start): x for key, x in state.items() if key.startswith(start)}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def files(self) -> list[str]:
        """Those that a run would write over."""
        return [name for name in _FILES if self.has(name)]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its holder dies, so none is ever stale."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and a run needs a folder")
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / LOCK).acquire(blocking=False)
        except Timeout as error:
            raise InputError(f"another process is training in {self.path}") from error
        with lock:
            try:
                yield
            finally:
                if created and not self.files():
                    with suppress(OSError):
                        (self.path / LOCK).unlink()
                        self.path.rmdir()

    def clear(self) -> None:
        """Leaves run.json, for the next one to replace."""
        for name in _FILES[:-1]:
            (self.path / name).unlink(missing_ok=True)

    def write(self, name: str, contents: bytes) -> None:
        partial = self.path / f".{name}.partial"
        try:
            with partial.open("wb") as file:
                file.write(contents)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(self.path / name)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path / name)) from error
        finally:
            partial.unlink(missing_ok=True)

    def _write_json(self, name: str, value: object) -> None:
        text = json.dumps(value, ensure_ascii=False, indent=2, allow_nan=False) + "\n"
        # A name that was not UTF-8 holds surrogates, whose Python escapes are JSON's too.
        self.write(name, text.encode(errors="backslashreplace"))

    def _write_tensors(self, name: str, state: State, metadata: dict[str, str]) -> None:
        dense = {key: value.cpu().contiguous() for key, value in state.items()}
        self.write(name, safetensors.torch.save(dense, {"format": "pt", **metadata}))

    def write_record(self, record: Record) -> None:
        self._write_json(RECORD, {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)})

    def read_record(self) -> Record:
        if not self.has(RECORD):
            raise InputError(f"{self.path} is not a run: it has no {RECORD}")
        with json_file(self.path / RECORD) as stored:
            version = stored["format_version"]
            if type(version) is not int or version < 1:
                raise InputError(f"format_version {version!r} is not a version")
            if version > FORMAT_VERSION:
                raise InputError(
                    f"it has format version {version}, and this pykernels reads up to "
                    f"{FORMAT_VERSION}. Upgrade pykernels"
                )
            classes = stored["classes"]
            if not (isinstance(classes, list) and all(isinstance(c, str) for c in classes)):
                raise InputError(f"classes must be a list of names, but is {classes!r}")
            names = [field.name for field in dataclasses.fields(Options)]
            options = Options(**{name: stored["options"][name] for name in names})
            if None in (options.model, options.mode, options.lr):
                raise InputError("its options must name a model, a mode and a learning rate")
            preprocessing = Preprocessing.from_fields(stored["preprocessing"])
            return Record(classes, preprocessing, os.fspath(stored["data"]), options)

    def write_split(self, data: Dataset, digests: dict[Path, str]) -> None:
        def entries(samples: list[Sample]) -> list[dict[str, Any]]:
            return [{"path": s.name, "label": s.label, "sha256": digests[s.path]} for s in samples]

        self._write_json(SPLIT, {"train": entries(data.train), "val": entries(data.val)})

    def read_split(self, found: Dataset) -> tuple[Dataset, dict[Path, str]]:
        """The stored split of the files that were found, and the digests that they had."""
        by_name: dict[str, list[Sample]] = {}
        for sample in found.train + found.val:
            by_name.setdefault(sample.name, []).append(sample)
        data, digests, missing = Dataset(found.classes, [], []), {}, []
        with json_file(self.path / SPLIT) as stored:
            for samples, entries in [(data.train, stored["train"]), (data.val, stored["val"])]:
                for entry in entries:
                    if not by_name.get(name := entry["path"]):
                        missing.append(name)
                        continue
                    samples.append(by_name[name].pop(0))
                    digests[samples[-1].path] = entry["sha256"]
        refuse_changes(missing=missing, new=[name for name, left in by_name.items() if left])
        return data, digests

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        tensors = _with_prefix("model", checkpoint.model) | {"confusion": checkpoint.confusion}
        tensors |= _with_prefix("optimizer", checkpoint.optimizer)
        metadata = {"history": json.dumps(checkpoint.history), "scaler": checkpoint.scaler}
        self._write_tensors(CHECKPOINT, tensors, metadata)

    def read_checkpoint(self) -> Checkpoint:
        tensors, metadata = read_safetensors(self.path / CHECKPOINT)
        if "history" not in metadata:
            raise InputError(f"{self.path / CHECKPOINT} is not a run's checkpoint")
        parts = (_under("model", tensors), _under("optimizer", tensors), tensors["confusion"])
        return Checkpoint(*parts, json.loads(metadata["history"]), metadata["scaler"])

    def publish(self, record: Record, checkpoint: Checkpoint) -> None:
        """Writes the weights and the figures in the forms that other programs read."""
        network = checkpoint.model
        if record.options.mode == "head":
            self._write_tensors(HEAD, _under("head", network), {})
            network = _under("network", network)
        preprocessing = json.dumps(dataclasses.asdict(record.preprocessing))
        self._write_tensors(MODEL, network, {PREPROCESSING_KEY: preprocessing})
        results = {"history": checkpoint.history, "confusion": checkpoint.confusion.tolist()}
        self._write_json(RESULTS, results)

    def read_model(self, record: Record) -> nn.Module:
        if not self.has(MODEL):
            raise InputError(
                f"{self.path} has no {MODEL}. If training was stopped, continue it with --resume"
            )
        state = read_safetensors(self.path / MODEL)[0]
        if record.options.mode == "head":
            head = read_safetensors(self.path / HEAD)[0]
            state = _with_prefix("network", state) | _with_prefix("head", head)
        return record.model_from(state, self.path / MODEL)


def refuse_changes(**files: list[str]) -> None:
    if changes := [
        f"{len(names)} {kind} ({some(names)})" for kind, names in files.items() if names
    ]:
        raise InputError(
            f"the images have changed since the run began: {'; '.join(changes)}. Restore them, "
            "or start a new run from this one with --weights RUN and another --out"
        )
