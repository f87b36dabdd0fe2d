"""`train`: starts or resumes a run, and keeps its folder up to date."""

import dataclasses
import time
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from ..models import MODELS, Preprocessing
from ..models.inputs import InputError, printable, some
from ..models.weights import Source, Weights
from . import charts, folders, store
from .folders import Dataset
from .loading import CACHE_BYTES, Loader
from .loop import Trainer, steps_in
from .machine import Machine, joined, local_processes
from .modes import DEFAULT_LAYERS, adapt
from .options import Options
from .store import Checkpoint, Record, RunFolder

LEARNING_RATES = {"all": 2e-3, "last": 2e-3, "head": 5e-3}
SCRATCH_LEARNING_RATE = 1e-3
_SECONDS_BETWEEN_CHARTS = 60


class _Start(NamedTuple):
    record: Record
    data: Dataset
    model: nn.Module
    checkpoint: Checkpoint | None = None
    digests: dict[Path, str] | None = None


def train(
    data: Source | None,
    out: Source,
    *,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> list[dict[str, Any]]:
    """`pykernels train`, with its options as keywords. Gives each epoch's losses and accuracies."""
    folder, root = RunFolder(out), None if data is None else Path(data).expanduser()
    Options(**options)  # refuses bad values before anything is read
    if resume and overwrite:
        raise InputError("--resume and --overwrite exclude each other")
    with joined() as group, ExitStack() as stack:

        def prepare() -> _Start:
            stack.enter_context(folder.locked())
            with torch.random.fork_rng(devices=[]):
                if resume and folder.has(store.RECORD):
                    return _resume(folder, root, options)
                _check_room(folder, overwrite, options.get("weights"))
                if root is None:
                    raise InputError(
                        f"{folder.path} holds no run to resume; give DATA to start one"
                    )
                return _begin(root, Options(**options))

        start = group.on_first(prepare)
        record, chosen = start.record, start.record.options
        machine = Machine.choose(chosen.device, chosen.precision)
        steps_in(len(start.data.train), chosen.batch_size, group.size)
        cache = CACHE_BYTES // local_processes()
        loader = Loader(record.preprocessing, machine, cache, flip=chosen.augment == "flip")
        stack.enter_context(loader)
        group.on_first(partial(_commit, folder, start, loader, group.size))
        trainer = Trainer(start.model, start.data, chosen, loader, group)
        if start.checkpoint:
            trainer.restore(start.checkpoint)
        del start  # and with it the second copy of a checkpoint
        _run(trainer, folder, record)
        return trainer.history


def _say(line: str) -> None:
    print(printable(line), flush=True)


def _check_room(folder: RunFolder, overwrite: bool, weights: Source | None) -> None:
    if not (files := folder.files()):
        return
    if not overwrite and folder.has(store.RECORD):
        raise InputError(
            f"{folder.path} already holds a run. Continue it with --resume, replace it with "
            "--overwrite, or choose another --out"
        )
    if not overwrite:
        raise InputError(
            f"{folder.path} is not a run, but has {some(files)}, which a run would overwrite. "
            "Choose another --out"
        )
    ours = [folder.path.resolve() / name for name in ["", *files]]
    if weights and Path(weights).expanduser().resolve() in ours:
        raise InputError("--overwrite would delete the weights to start from; choose another --out")


def _begin(root: Path, options: Options) -> _Start:
    data = folders.scan(root)
    if not data.val:
        data = folders.hold_out(data, options.val_fraction, options.seed)
    weights = None if options.weights is None else Weights(options.weights)
    name = options.model or _model_for(weights)
    mode = options.mode or ("last" if weights or options.layers else "all")
    layers = options.layers or DEFAULT_LAYERS
    rate = LEARNING_RATES[mode] if weights or mode != "all" else SCRATCH_LEARNING_RATE
    options = dataclasses.replace(
        options.located(),
        model=name,
        mode=mode,
        layers=layers if mode == "last" else None,
        lr=rate if options.lr is None else options.lr,
    )

    torch.default_generator.manual_seed(options.seed)
    network = MODELS[name](num_classes=(weights and weights.num_classes) or 1000)
    if weights:
        weights.load_into(network, name, classifier=mode == "head")
    elif mode != "all":
        warnings.warn(
            f"without --weights, --mode {mode} freezes random layers; --mode all trains them",
            stacklevel=4,
        )
    record = Record(data.classes, _preprocessing(weights, options), str(root.absolute()), options)
    return _Start(record, data, adapt(network, len(data.classes), mode, layers))


def _model_for(weights: Weights | None) -> str:
    """If none fits, loading into the nearest one will say why."""
    if weights is None:
        return "resnet18"
    overlaps = {}
    for name, make in MODELS.items():
        with torch.device("meta"):
            model = make()
        if not weights.misfits(model, classifier=False):
            return name
        overlaps[name] = len(model.state_dict().keys() ^ weights.state.keys())
    return min(overlaps, key=overlaps.__getitem__)


def _preprocessing(weights: Weights | None, options: Options) -> Preprocessing:
    given: dict[str, Any] = {k: v for k in ("mean", "std") if (v := getattr(options, k))}
    if weights is None:
        base = Preprocessing()
    elif len(given) == 2:
        base = weights.preprocessing() or Preprocessing()
    else:
        base = weights.preprocessing_or_imagenet()
    base = dataclasses.replace(base, **given)
    if len(base.mean) == 1:
        base = dataclasses.replace(base, mean=base.mean * 3, std=base.std * 3)
    return base.at_size(options.image_size) if options.image_size else base


def _resume(folder: RunFolder, root: Path | None, given: dict[str, Any]) -> _Start:
    record = folder.read_record()
    options, root = record.options.resumed_with(given), root or Path(record.data)
    if not folder.has(store.CHECKPOINT):
        if folder.has(store.MODEL):
            raise InputError(f"{folder.path} cannot resume: its {store.CHECKPOINT} is gone")
        start = _begin(root, options)  # it was stopped in its first epoch
        if not folder.has(store.SPLIT):
            return start
        data, digests = folder.read_split(start.data)
        return start._replace(data=data, digests=digests)
    checkpoint = folder.read_checkpoint()
    if options.epochs < len(checkpoint.history):
        raise InputError(
            f"--epochs is {options.epochs}, but the run has done {len(checkpoint.history)} already"
        )
    data, digests = folder.read_split(folders.scan(root))
    record = dataclasses.replace(record, options=options, data=str(root.absolute()))
    model = record.model_from(checkpoint.model, folder.path / store.CHECKPOINT)
    return _Start(record, data, model, checkpoint, digests)


def _commit(folder: RunFolder, start: _Start, loader: Loader, processes: int) -> None:
    """Checks the images. Only then does anything in the folder change."""
    record, data, options = start.record, start.data, start.record.options
    train, val = ([sample.path for sample in samples] for samples in (data.train, data.val))
    digests = loader.check(*(([], train + val) if options.augment == "none" else (train, val)))
    if start.digests:
        edited = [s.name for s in data.train + data.val if digests[s.path] != start.digests[s.path]]
        store.refuse_changes(edited=edited)
        folder.write_record(record)
    else:
        folder.clear()
        folder.write_record(record)
        folder.write_split(data, digests)

    trained = sum(p.numel() for p in start.model.parameters() if p.requires_grad)
    machine, shape = loader.machine, record.preprocessing
    _say(f"{len(data.classes)} classes: {some(data.classes, 10)}")
    _say(f"{len(train)} images to train on, and {len(val)} to validate")
    if data.unused:
        _say(f"Left out: {some(data.unused)}")
    _say(f"Input {shape.size[1]}x{shape.size[0]}, mean {shape.mean}, std {shape.std}")
    _say(
        f"{options.model} from {options.weights or 'scratch'}, mode {options.mode}: {trained:,} "
        f"parameters train on {machine.device} in {machine.precision}"
        + (f", in {processes} processes" if processes > 1 else "")
    )
    if start.checkpoint:
        _say(f"Resuming after epoch {len(start.checkpoint.history)} of {options.epochs}")


def _run(trainer: Trainer, folder: RunFolder, record: Record) -> None:
    epochs, drawn = record.options.epochs, time.monotonic()

    def publish(checkpoint: Checkpoint) -> None:
        nonlocal drawn
        folder.publish(record, checkpoint)
        if len(checkpoint.history) == epochs or time.monotonic() > drawn + _SECONDS_BETWEEN_CHARTS:
            folder.write(store.CURVES, charts.curves(checkpoint.history))
            folder.write(store.CONFUSION, charts.confusion(checkpoint.confusion, record.classes))
            drawn = time.monotonic()

    def save() -> None:
        checkpoint = trainer.checkpoint()
        folder.write_checkpoint(checkpoint)
        publish(checkpoint)
        _say(
            "Epoch {epoch}/{epochs}: loss {train_loss:.3f}, validation loss {val_loss:.3f}, "
            "validation accuracy {val_accuracy:.1%}, {seconds:.1f} s".format(
                epochs=epochs, **trainer.history[-1]
            )
        )

    if trainer.history:  # the kill may have come between a checkpoint and its other files
        trainer.group.on_first(lambda: publish(trainer.checkpoint()))
    while len(trainer.history) < epochs:
        trainer.run_epoch()
        trainer.group.on_first(save)
    if trainer.group.rank == 0:
        correct, count = int(trainer.confusion.trace()), int(trainer.confusion.sum())
        _say(f"Validation accuracy {correct / count:.1%} ({correct} of {count})")
        _say(f"The weights, curves and confusion matrix are in {folder.path}")
