"""`pykernels train` and `pykernels predict`, from photos to labels."""

import json
import os
import sys

import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torch import nn

from pykernels import models, training
from pykernels.models import MODELS
from pykernels.training import Classifier, InputError, charts, train
from pykernels.training.loop import schedule, steps_in
from pykernels.training.machine import Machine
from tests.training.small import COLORS, QUICK, flags, photo, photos


def read(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("mode", ["all", "last", "head"])
def test_each_mode_learns_and_predicts_in_order(quick, command, data, weights, out, mode):
    options = flags(weights=weights, mode=mode, epochs=8, batch_size=6, out=out)
    printed = command("train", data, *options)
    assert printed.count("validation accuracy") == 8
    assert "Validation accuracy 100.0% (9 of 9)" in printed
    assert read(out / "results.json")["confusion"] == [[3, 0, 0], [0, 3, 0], [0, 0, 3]]
    assert read(out / "run.json")["preprocessing"]["mean"] == [0.5, 0.4, 0.3]

    labels = ["red", "blue", "green", "red"] * 9  # more than one batch
    paths = [f"{data}/val/{label}/./0.png" for label in labels]
    predictions = json.loads(command("predict", out, *paths, "--json"))
    assert [list(entry) for entry in predictions] == [["path", "label", "probability"]] * 36
    assert [(e["path"], e["label"]) for e in predictions] == list(zip(paths, labels, strict=True))


@pytest.mark.parametrize(
    ("name", "mode"), [("resnet18", "last"), ("resnet18", "head"), ("densenet121", "head")]
)
def test_run_loads_into_stock_torchvision(quick, monkeypatch, data, out, tmp_path, name, mode):
    monkeypatch.setitem(MODELS, name, getattr(models, name))
    make = getattr(torchvision.models, name)
    source = make()
    torch.save(source.state_dict(), path := tmp_path / "stock.pth")
    train(data, out, weights=path, mode=mode, mean=[0.1, 0.2, 0.3], std=[0.5] * 3, **QUICK)
    assert read(out / "run.json")["options"]["model"] == name

    stock = make(num_classes=1000 if mode == "head" else 3)
    stock.load_state_dict(load_file(out / "model.safetensors"))
    if mode == "head":
        torch.testing.assert_close(stock.state_dict(), source.state_dict(), rtol=0, atol=0)
        stock = nn.Sequential(stock, nn.Linear(1000, 3))
        stock[1].load_state_dict(load_file(out / "head.safetensors"))
    classifier, image = Classifier(out), data / "val/red/0.png"
    assert classifier.preprocessing.mean == (0.1, 0.2, 0.3)
    probability, label = (
        stock.eval()(classifier.preprocessing(Image.open(image))[None]).softmax(1).max(1)
    )
    (prediction,) = classifier.predict(image)
    assert prediction["label"] == list(COLORS)[label]
    assert prediction["probability"] == pytest.approx(probability.item(), abs=1e-4)


def test_short_run_from_scratch_ends_with_statistics_of_its_own(quick, data, out):
    photos(data / "val", 6)  # the training images again
    last = train(data, out, **QUICK | {"epochs": 5, "batch_size": 18, "augment": "none"})[-1]
    assert last["val_accuracy"] == 1
    assert last["val_loss"] == pytest.approx(last["train_loss"], abs=0.1)


def test_run_serves_as_weights_for_the_next(quick, data, weights, out, tmp_path):
    train(data, out, weights=weights, epochs=1)
    train(data, tmp_path / "next", weights=out, epochs=1)
    assert Classifier(tmp_path / "next").preprocessing == Classifier(out).preprocessing


def test_any_name_survives_and_stays_text(monkeypatch, command, tmp_path, out):
    monkeypatch.setitem(MODELS, "resnet18", lambda **options: models.resnet18(width=2, **options))
    classes = ["$5 or $\\x", "a\x1b[2J\tb" + os.fsdecode(b"\xe9"), "猫 ねこ"]
    data = photos(tmp_path / "my photos", 3, classes)
    printed = command("train", data, *flags(out=out, **QUICK))
    assert "a\\x1b[2J\\tb\\udce9, 猫 ねこ" in printed
    assert Classifier(out).classes == classes
    for chart in ("curves.png", "confusion.png"):
        assert len(Image.open(out / chart).getcolors(1 << 16)) > 10
    lines = command("predict", out, data).splitlines()
    assert [line.count("\t") for line in lines] == [2] * 9


def test_name_that_a_chart_cannot_show_gets_its_number():
    labels = charts.labels_for(["café", "x" * 50, "\U000f4321"])[0]
    assert labels == ["café", "x" * 31 + "… (class 1)", "? (class 2)"]


def test_last_batch_of_one_is_trained_on(quick, data, out):
    """At 32x32 the last stage has one pixel, where batch norm refuses a single image."""
    (entry,) = train(data, out, batch_size=17, **QUICK)
    assert load_file(out / "model.safetensors")["bn1.num_batches_tracked"] == 2
    assert entry["train_accuracy"] * 18 == pytest.approx(round(entry["train_accuracy"] * 18))


def test_every_process_gets_two_images_in_every_step():
    for processes in (1, 2, 3):
        for images in range(2 * processes, 40):
            for batch in (2, 3, 8):
                assert images // steps_in(images, batch, processes) // processes >= 2
    with pytest.raises(InputError, match="2 processes need 4 training images, not 3"):
        steps_in(3, 8, 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_each_precision_learns_and_saves_fp32(quick, hardware, data, weights, out, precision):
    options = {"device": hardware.device, "precision": precision, "batch_size": 6}
    assert (
        train(data, out, weights=weights, mode="all", epochs=8, **options)[-1]["val_accuracy"] == 1
    )
    assert load_file(out / "model.safetensors")["conv1.weight"].dtype == torch.float32


@pytest.mark.parametrize("backend", ["avx512", "avx2"], indirect=True)
def test_cpu_trains_in_bf16_where_that_is_faster(backend):
    cpu = torch.cpu.get_capabilities()
    gains = backend.name == "avx512" and "AMD" in cpu["cpu_name"] and cpu["avx512_bf16"]
    gains = gains and not os.environ.get("PYKERNELS_CPU")
    assert Machine.choose("cpu").precision == ("bf16" if gains else "fp32")


@pytest.mark.parametrize(("major", "precision"), [(6, "fp32"), (7, "fp16"), (8, "bf16")])
def test_gpu_and_its_best_precision_are_chosen(monkeypatch, major, precision):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert Machine.choose() == Machine(torch.device("cuda:1"), precision)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(InputError, match="each of 3 processes needs a cuda device"):
        Machine.choose()


@pytest.mark.parametrize("size", [0, 500])
def test_damaged_images_are_all_named_before_training(quick, command, data, out, size):
    paths = [data / "train/red/1.png", data / "val/blue/0.png"]
    for path in paths:
        os.truncate(path, size)
    message = command("train", data, *flags(out=out, **QUICK), fails=True)
    assert all(f"{path}: damaged" in message for path in paths)
    assert not out.exists()


def test_nan_loss_is_named_and_never_saved(quick, command, data, out):
    message = command("train", data, *flags(out=out, lr=1e30, batch_size=4, **QUICK), fails=True)
    assert "the loss became NaN" in message and "--lr" in message
    assert not list(out.glob("*.safetensors"))
    assert "has no model.safetensors" in command("predict", out, data, fails=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epochs 0", "--epochs must be at least 1"),
        ("--batch-size 1", "--batch-size must be at least 2"),
        ("--lr nan", "--lr must be finite"),
        ("--image-size 100000", "--image-size must be 32 to 4096"),
        ("--mode head --layers 2", "--layers is for --mode last"),
        ("--std 1 0 1", "std must be a positive number"),
        ("--mean 124 116 104", "from 0 to 1"),
        ("--device gpu", "--device gpu is not a device"),
        ("--device cuda:99", "--device cuda:99: this machine has"),
        ("--weights absent.pth", "no weights at 'absent.pth'"),
        ("--resume --overwrite", "exclude each other"),
    ],
)
def test_bad_option_is_named_and_leaves_no_folder(quick, command, data, out, options, message):
    assert message in command("train", data, "--out", out, *options.split(), fails=True)
    assert not out.exists()


def test_predict_names_what_it_cannot_use(quick, command, data, out, tmp_path):
    assert "is not a run" in command("predict", data, data, fails=True)
    train(data, out, **QUICK)
    (tmp_path / "empty").mkdir()
    photo(tmp_path / "text.jpg").write_text("text")
    for name, message in [
        ("a.png", "no such file"),
        ("empty", "no images"),
        ("text.jpg", "damaged"),
    ]:
        complaint = command("predict", out, data, tmp_path / name, fails=True)
        assert name in complaint and message in complaint


def test_missing_extra_is_named(monkeypatch, command, data, out):
    monkeypatch.delitem(sys.modules, training.prediction.__name__)
    monkeypatch.setitem(sys.modules, "tqdm", None)
    assert "pip install 'pykernels[train]'" in command("predict", out, data, fails=True)


@pytest.mark.parametrize(("pretrained", "paces"), [(True, [0.09, 1, 10]), (False, [1, 1, 1])])
def test_early_pretrained_layers_move_least(quick, data, weights, out, pretrained, paces):
    """Adam's first step moves a weight by its learning rate, whatever the gradient."""
    options = QUICK | {"weights": weights if pretrained else None, "mode": "all", "batch_size": 18}
    states = []
    for lr in (0, 1e-3):
        train(data, out, overwrite=True, lr=lr, **options)
        states.append({key: x.clone() for key, x in load_file(out / "model.safetensors").items()})
    keys = ["layer2.0.bn1.bias", "layer4.0.bn1.bias", "fc.bias"]
    moved = [(states[1][key] - states[0][key]).abs().max().item() for key in keys]
    assert moved == pytest.approx([1e-3 * schedule(0.5) * pace for pace in paces], rel=0.01)
