"""pykernels.fold against the stock model in eval mode."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import pykernels
from pykernels import fold
from pykernels.models import BasicBlock
from tests.accuracy import assert_as_accurate
from tests.stock import (
    STOCK_KERNELS,
    OpLog,
    Trio,
    dtypes,
    layer,
    small_densenet,
    small_resnet,
    twin,
    without_grad,
)

MODELS = {
    "basic": lambda: small_resnet(BasicBlock),
    "bottleneck": small_resnet,
    "dense": lambda: small_densenet(drop_rate=0.2),
}
models = pytest.mark.parametrize("name", MODELS)


def check(backend, model, *inputs, prepare=fold, **options):
    trio = Trio(backend, model.eval())
    folded = prepare(trio.ours)

    def run(module, x):
        return without_grad(folded if module is trio.ours else module, x)

    for x in inputs:
        trio.check_deep(x, x.flip(2), x.flip(3), run=run, **options)
    return folded


@models
@dtypes
def test_one_folded_model_serves_any_batch_and_image_size(backend, name, dtype):
    shapes = [(1, 3, 33, 47), (3, 3, 32, 32)]
    check(backend, MODELS[name]().to(dtype), *(torch.randn(shape).to(dtype) for shape in shapes))


@models
def test_folded_models_follow_autocast(hardware, name):
    check(hardware, MODELS[name](), torch.randn(2, 3, 40, 40), autocast=torch.bfloat16)


def test_wide_layers_are_right_from_packed_weights(hardware, threads):
    threads(3)
    model = nn.Sequential(layer("conv", 272), pykernels.nn.ConvBNReLU2d(272, 1100, 1))
    check(hardware, model, torch.randn(1, 272, 7, 7), torch.randn(5, 272, 20, 20))


@pytest.mark.parametrize("options", [{"groups": 2}, {"dilation": 2}, {"padding_mode": "reflect"}])
def test_convolutions_outside_our_kernels_fold_or_stay(hardware, options):
    check(hardware, layer("conv", **options), torch.randn(2, 8, 9, 9))


@models
def test_weights_are_packed_once_and_the_epilogue_does_the_rest(name):
    folded = fold(MODELS[name]())
    folded(torch.randn(1, 3, 32, 32))
    with OpLog() as log:
        folded(torch.randn(2, 3, 48, 40))
    assert all(arguments[4] is not None for arguments in log.arguments("pykernels::conv"))
    assert log.count("pykernels::pack", "aten::relu", "aten::add.", *STOCK_KERNELS) == 0
    if name != "dense":
        assert log.count("pykernels::activate", "affine") == 0


@models
def test_fold_is_a_snapshot_that_leaves_the_model_alone(name):
    model, x = MODELS[name](), torch.randn(2, 3, 32, 32)
    before = copy.deepcopy(model.state_dict())
    folded = fold(model)
    expected = folded(x)
    assert model.training and all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert torch.equal(folded(x), expected)
    assert not expected.requires_grad


@models
def test_a_folded_model_refuses_to_train(name):
    folded = fold(MODELS[name]())
    for module in (folded, nn.Sequential(copy.deepcopy(folded))):
        with pytest.raises(RuntimeError, match="inference only"):
            module.train()
    assert folded.eval() is folded
    assert not any(part.training for part in folded.modules())


def test_no_part_of_a_folded_model_is_left_training_by_a_refusal():
    folded = fold(small_densenet())
    features = folded.features
    for part in (features, features.denseblock1, features.transition1, features.conv0):
        with pytest.raises(RuntimeError, match="inference only"):
            part.train()
    assert not any(part.training for part in folded.modules())


def test_a_norm_without_running_statistics_is_left_alone(hardware):
    folded = check(hardware, layer("conv", track_running_stats=False), torch.randn(4, 8, 6, 6))
    assert isinstance(folded[1], nn.BatchNorm2d)


def test_a_hooked_layer_is_left_alone_and_a_folded_one_can_be_hooked(hardware):
    def hooked_after(model):
        folded = fold(model)
        folded.layer2[0].conv3.register_forward_hook(lambda _, inputs, y: y.clone())
        return folded

    model = small_resnet()
    model.layer1[0].bn2.register_forward_hook(lambda _, inputs, y: y * 2)
    check(hardware, model, torch.randn(2, 3, 32, 32), prepare=hooked_after)


@models
def test_gradients_at_the_input_still_flow(name):
    model, x = MODELS[name]().eval(), torch.randn(2, 3, 32, 32, requires_grad=True)
    ours, stock = (torch.autograd.grad(m(x).sum(), x)[0] for m in (fold(model), twin(model)))
    assert (ours - stock).norm() <= 1e-4 * stock.norm()


def test_packed_weights_follow_loading_conversion_and_copying():
    first, second, x = fold(small_resnet()), fold(small_resnet()), torch.randn(2, 3, 32, 32)
    assert not torch.allclose(first(x), second(x))
    first.load_state_dict(second.state_dict())
    assert torch.equal(first(x), second(x))
    assert torch.equal(pickle.loads(pickle.dumps(first))(x), second(x))
    exact = copy.deepcopy(first).double()(x.double())
    assert_as_accurate(first(x), second(x), exact)
    assert (first.bfloat16()(x.bfloat16()) - exact).norm() <= 0.05 * exact.norm()


@models
def test_folded_models_compile_and_export(name):
    folded, x = fold(MODELS[name]()), torch.randn(2, 3, 32, 32)
    torch.compiler.reset()
    compiled = torch.compile(folded, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), folded(x))
    program = torch.export.export(folded, (x,))
    assert "ops.pykernels" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x), folded(x))


def test_norms_are_matched_by_use_and_not_by_order_of_registration(hardware):
    model = small_resnet(BasicBlock)
    block = model.layer1[0]
    for name in ("conv1", "conv2", "bn1", "bn2"):
        block._modules[name] = block._modules.pop(name)
    check(hardware, model, torch.randn(2, 3, 32, 32))


def test_a_pruned_model_folds():
    model, x = small_resnet().eval(), torch.randn(2, 3, 32, 32)
    prune.l1_unstructured(model.layer1[0].conv2, "weight", 0.5)
    torch.testing.assert_close(fold(model)(x), model(x))


def test_synchronised_norms_fold(hardware):
    def converted(model):
        return fold(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model)))

    folded = check(hardware, small_resnet(), torch.randn(2, 3, 32, 32), prepare=converted)
    assert not any(isinstance(part, nn.SyncBatchNorm) for part in folded.modules())


class TrainReturnsNothing(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)


@pytest.mark.parametrize(
    "wrap",
    [TrainReturnsNothing, lambda model: torch.compile(model, backend="eager"), fold],
    ids=["own-train", "compiled", "folded"],
)
def test_a_wrapped_model_folds_and_stays_in_eval(wrap):
    model, x = small_resnet(BasicBlock, (1, 1, 1, 1)), torch.randn(2, 3, 32, 32)
    folded = fold(wrap(model))
    folded.eval()
    with pytest.raises(RuntimeError, match="inference only"):
        folded.train()
    assert not any(part.training for part in folded.modules())
    torch.testing.assert_close(folded(x), model.eval()(x))


def test_a_converted_model_lets_go_of_its_old_weights():
    folded = fold(layer("conv"))
    folded(torch.randn(2, 8, 6, 6))
    weight = weakref.ref(folded[0].weight)
    folded.half()
    assert weight() is None


@pytest.mark.parametrize(
    "shape, columns",
    [((1, 200, 7, 7), 136), ((1, 128, 14, 13), 32), ((3, 70, 5, 6), 97), ((1, 128, 27, 28), 24)],
)
@pytest.mark.parametrize("count", [1, 2, 7])
def test_few_tiles_are_right_from_packed_taps(hardware, threads, shape, columns, count):
    threads(count)
    model = pykernels.nn.ConvBNReLU2d(shape[1], columns, 3, padding=1)
    check(hardware, model, torch.randn(shape))


@pytest.mark.parametrize("fuses", [False, True])
def test_a_wide_classifier_runs_one_row_on_our_kernels(fuses):
    model, x = small_resnet().eval(), torch.randn(1, 3, 32, 32)
    features = model.fc.in_features
    model.fc = nn.Linear(features, (1 << 18) // features + 3)
    if fuses:
        model = nn.Sequential(nn.Conv2d(3, features, 32), nn.Flatten(), model.fc)
    folded = fold(model)
    with OpLog() as log:
        y = folded(x)
    assert log.count("aten::addmm") == 0
    torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)
