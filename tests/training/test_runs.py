"""The run folder: kills, resuming, overwriting, and the stored format."""

import errno
import functools
import json
import os
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from pykernels import models
from pykernels.models import MODELS
from pykernels.training import Classifier, InputError, train
from pykernels.training.store import RunFolder
from tests.training.small import QUICK, flags, photo, start

pytestmark = pytest.mark.usefixtures("quick")
STORED = Path(__file__).with_name("format_1")


def contents(run):
    return {path.name: path.read_bytes() for path in run.glob("[!.]*")}


def assert_same_result(run, expected):
    for path in expected.glob("*.safetensors"):
        torch.testing.assert_close(load_file(run / path.name), load_file(path), rtol=0, atol=0)
    results = [json.loads((folder / "results.json").read_text()) for folder in (run, expected)]
    losses, wanted = ([entry["val_loss"] for entry in each["history"]] for each in results)
    assert losses == wanted


@pytest.mark.parametrize("mode", ["last", "head"])
def test_kill_at_any_write_resumes_to_the_same_bits(monkeypatch, data, weights, out, mode):
    """Only replacing a file changes a run. So these are all the states that a kill can leave."""
    options, states, replace = {"weights": weights, "mode": mode, "epochs": 2}, [], Path.replace

    def copy_and_replace(partial, target):
        states.append(shutil.copytree(out, out.with_name(f"killed {len(states)}")))
        (states[-1] / partial.name).write_bytes(b"half written")
        return replace(partial, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        train(data, out, device="cpu", **options)
    assert len(states) >= 10
    for state in states:
        train(data, state, resume=True, device="cpu", **options)
        assert_same_result(state, out)
        assert contents(state).keys() == contents(out).keys()


def test_killed_process_is_resumed_by_the_folder_alone(command, threads, data, out, tmp_path):
    options = QUICK | {"epochs": 8}
    with start("train", data, *flags(out=out, **options)) as process:
        next(line for line in process.stdout if "validation accuracy" in line)
        process.kill()
    threads(1)
    assert "Resuming after epoch" in command("train", "--resume", "--out", out)
    train(data, tmp_path / "whole", **options)
    assert_same_result(out, tmp_path / "whole")


def test_ctrl_c_says_how_to_go_on(monkeypatch, capsys, command, data, out):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(SystemExit, match="130"):
        command("train", data, *flags(out=out, **QUICK))
    assert "--resume continues" in capsys.readouterr().err


def test_full_disk_keeps_the_last_checkpoint(monkeypatch, command, data, out):
    def no_space(descriptor):
        if os.fstat(descriptor).st_size > 100_000:
            raise OSError(errno.ENOSPC, "No space left on device")

    train(data, out, **QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", no_space)
        message = command("train", "--resume", "--epochs=2", "--out", out, fails=True)
    assert "No space left" in message and not list(out.glob(".*.partial"))
    assert len(train(None, out, resume=True)) == 2


def test_earlier_run_is_replaced_only_on_request(data, weights, out):
    train(data, out, weights=weights, mode="head", epochs=1)
    (out / "notes.txt").write_text("mine")
    before = contents(out)
    for arguments, message in [
        ({"data": data}, "already holds a run.*--resume.*--overwrite"),
        ({"data": data, "overwrite": True, "weights": out}, "would delete the weights"),
        ({"data": data / "absent", "overwrite": True}, "is not a folder"),
        ({"data": data, "resume": True, "mode": "all"}, "has --mode head, and cannot resume"),
    ]:
        with pytest.raises(InputError, match=message):
            train(out=out, **arguments)
        assert contents(out) == before
    train(data, out, overwrite=True, **QUICK)
    assert contents(out).keys() == before.keys() - {"head.safetensors"}


def test_other_files_are_not_overwritten(data, weights):
    with pytest.raises(InputError, match=r"is not a run, but has model\.safetensors"):
        train(data, weights, **QUICK)
    with pytest.raises(InputError, match="is a file, and a run needs a folder"):
        train(data, weights / "config.json", **QUICK)


def test_two_trainers_cannot_share_a_run(data, out):
    with RunFolder(out).locked(), pytest.raises(InputError, match="another process is training"):
        train(data, out, **QUICK)


def test_finished_run_goes_on_after_its_data_moved_and_its_weights_went(data, weights, out):
    first = train(data, out, weights=weights, epochs=2)
    shutil.rmtree(weights)
    moved = data.rename(data.with_name("moved"))
    assert train(moved, out, resume=True, weights=weights) == first
    assert train(None, out, resume=True, epochs=3)[:-1] == first
    with pytest.raises(InputError, match="--epochs is 1, but the run has done 3"):
        train(None, out, resume=True, epochs=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: photo(folder / "new.png"), r"1 new \(val/red/new\.png"),
        (lambda folder: photo(folder / "0.png"), r"1 edited \(val/red/0\.png"),
        (lambda folder: (folder / "0.png").unlink(), r"1 missing \(val/red/0\.png"),
    ],
)
def test_changed_images_are_not_resumed_on(data, out, change, message):
    train(data, out, **QUICK)
    change(data / "val/red")
    with pytest.raises(InputError, match=message):
        train(None, out, resume=True, epochs=2)


def test_run_inside_its_data_resumes(data):
    train(data / "train", data / "train/runs/first", **QUICK)
    assert len(train(None, data / "train/runs/first", resume=True, epochs=2)) == 2


@pytest.fixture
def stored(monkeypatch, tmp_path):
    """Written by the first release, with a ResNet-18 of width 2. Never write it again."""
    monkeypatch.setitem(MODELS, "resnet18", functools.partial(models.resnet18, width=2))
    return shutil.copytree(STORED, tmp_path / "stored")


@pytest.mark.parametrize("mode", ["last", "head"])
def test_run_of_format_1_predicts_and_resumes(stored, mode):
    expected = json.loads((stored / "predictions.json").read_text())[mode]
    predictions = Classifier(stored / mode).predict(stored / "data")
    assert [entry["label"] for entry in predictions] == expected["labels"]
    probabilities = [entry["probability"] for entry in predictions]
    assert probabilities == pytest.approx(expected["probabilities"], abs=1e-3)

    before = json.loads((stored / mode / "results.json").read_text())["history"]
    history = train(stored / "data", stored / mode, resume=True, epochs=len(before) + 1)
    assert history[:-1] == before
    assert history[-1]["val_loss"] == pytest.approx(before[-1]["val_loss"], abs=0.02)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2.*Upgrade"),
        ({"classes": ["one"]}, "does not fit the resnet18 with 1 classes"),
        ({"classes": "abc"}, "classes must be a list"),
        ({"preprocessing": {}}, "it has no 'size'"),
    ],
)
def test_newer_or_damaged_record_is_refused(stored, change, message):
    path = stored / "last/run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=message):
        Classifier(path.parent)


def test_damaged_or_lost_checkpoint_leaves_the_weights(stored):
    run, checkpoint = stored / "last", stored / "last/checkpoint.safetensors"
    for damage, message in [
        (lambda: os.truncate(checkpoint, 99), "damaged"),
        (checkpoint.unlink, "gone"),
    ]:
        damage()
        with pytest.raises(InputError, match=f"checkpoint.safetensors is {message}"):
            train(stored / "data", run, resume=True)
        assert len(Classifier(run).classes) == 3
