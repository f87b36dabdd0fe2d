"""Our layers and models under PyTorch's compilers, tracers and serialisers."""

import copy
import io
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor

from pykernels import fold, fuse
from pykernels.models import BasicBlock, Bottleneck
from pykernels.nn import BatchNorm1d, BatchNorm2d, BatchNorm3d, ConvBNReLU2d, LinearBNReLU
from pykernels.nn.patterns import Chain
from tests.stock import (
    FunctionalNorm,
    OpLog,
    Recorder,
    Trio,
    arranged,
    dense_blocks,
    layer,
    modes,
    small_resnet,
    torchscript,
    trained,
    twin,
    widening_blocks,
    without_grad,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(trio, call=nn.Module.__call__, **options):
    """A `run` that compiles our module and leaves the twins alone."""
    function = torch.compile(lambda *args: call(*args), fullgraph=True, **options)
    return lambda module, *inputs: (function if module is trio.ours else call)(module, *inputs)


def blocks():
    stem = (*ConvBNReLU2d(8, 8, 3, padding=1), nn.MaxPool2d(3, 2, 1))
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten())
    return trained(Chain(*stem, Bottleneck(8, 4), BasicBlock(16, 16), *head))


def own_residual(module, x):
    return module(x, x)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: layer("norm", momentum=None), lambda m, x: m(x)),
        (lambda: layer("norm").eval(), lambda m, x: m(x).sum(0)),
        (lambda: FunctionalNorm(layer("norm"), nn.ReLU()), own_residual),
        (lambda: layer("conv"), own_residual),
        (lambda: layer("conv").eval(), lambda m, x: m(x)),
        (lambda: layer("conv").eval(), without_grad),
        (blocks, lambda m, x: m(x)),
        (lambda: blocks().eval(), lambda m, x: m(x)),
        (widening_blocks, lambda m, x: m(x)),
        (dense_blocks, lambda m, x: m(x)),
        (lambda: dense_blocks().eval(), without_grad),
    ],
    ids=[
        "norm",
        "sum",
        "residual",
        "conv",
        "conv-eval",
        "inference",
        "blocks",
        "blocks-eval",
        "widening",
        "dense",
        "dense-inference",
    ],
)
def test_compile_keeps_our_kernels_in_one_graph(hardware, make, call):
    trio, recorder = Trio(hardware, make()), Recorder()
    run = compiled(trio, call, backend=recorder.backend)
    trio.check_deep(*torch.randn(3, 4, 8, 7, 6), run=run)
    assert recorder.kept_our_kernels()


def test_compile_works_under_autocast_and_on_the_library_plan(hardware):
    parts = (ConvBNReLU2d(8, 8, 3, groups=2), nn.Flatten(), LinearBNReLU(72, 16))
    trio = Trio(hardware, trained(nn.Sequential(*parts)))
    run = compiled(trio, backend="aot_eager")
    trio.check_deep(*torch.randn(3, 16, 8, 5, 5), run=run, autocast=torch.bfloat16)


def test_one_compiled_graph_serves_every_batch_size(hardware):
    trio, recorder = Trio(hardware, nn.Sequential(layer("norm"), layer("conv"))), Recorder()
    run = compiled(trio, backend=recorder.backend, dynamic=True)
    for batch in (3, 4, 9):
        trio.check(torch.randn(batch, 8, 7, 6), run=run)
    assert len(recorder.graphs) == 2  # forward and backward
    assert recorder.kept_our_kernels()


def test_inductor_matches_stock(hardware):
    trio = Trio(hardware, nn.Sequential(layer("norm"), widening_blocks(), dense_blocks()))
    x = arranged(torch.randn(12, 8, 7, 6), "channels-last")
    trio.check_deep(*x.chunk(3), run=compiled(trio))


def test_every_op_passes_opcheck(hardware):
    model = nn.Sequential(layer("norm"), blocks(), BatchNorm1d(16).eval()).to(hardware.device)
    with OpLog() as log:
        model(torch.randn(4, 8, 7, 6, device=hardware.device, requires_grad=True)).sum().backward()
        x = torch.randn(4, 8, 7, 6, device=hardware.device)
        fold(layer("conv")).to(hardware.device)(x)
        others = nn.Sequential(widening_blocks(), nn.BatchNorm2d(8), nn.SiLU())
        fuse(others).to(hardware.device)(x).sum().backward()
    calls = {op.name(): (op, args) for op, args in log.calls if op.namespace == "pykernels"}
    names = torch._C._dispatch_get_all_op_names()
    assert calls.keys() == {name for name in names if name.startswith("pykernels::")}
    for op, args in calls.values():
        torch.library.opcheck(op, [a.detach() if isinstance(a, torch.Tensor) else a for a in args])


def assert_same_step(module, stock, x):
    torch.testing.assert_close(module(x), stock(x), rtol=1e-4, atol=1e-4)
    if stock.training:
        torch.testing.assert_close(dict(module.named_buffers()), dict(stock.named_buffers()))


def mixed_model():
    head = (LinearBNReLU(10, 6), BatchNorm1d(6))
    return trained(nn.Sequential(ConvBNReLU2d(3, 3, 3), small_resnet(layers=[1] * 4), *head))


@pytest.mark.parametrize(("training", "strict"), [(True, False), (False, False), (False, True)])
def test_export_gives_standard_ops(training, strict):
    model, x = mixed_model().train(training), torch.randn(8, 3, 40, 40)
    stock, program = twin(model), torch.export.export(model, (x,), strict=strict)
    assert "ops.pykernels" not in program.graph_module.code
    assert_same_step(program.module(), stock, x)


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_jit_trace_gives_standard_ops_for_any_batch():
    model = mixed_model().eval()
    traced = torchscript("trace", model, torch.randn(2, 3, 40, 40))
    assert "pykernels::" not in str(traced.inlined_graph)
    assert_same_step(traced, twin(model), torch.randn(5, 3, 48, 40))


@pytest.mark.parametrize(("cls", "rank"), [(BatchNorm1d, 3), (BatchNorm2d, 4), (BatchNorm3d, 5)])
@pytest.mark.parametrize(
    "tool", [partial(torchscript, "script"), torch.fx.symbolic_trace], ids=["script", "fx"]
)
def test_scripted_and_fx_traced_batch_norms_keep_their_mode_live(tool, cls, rank):
    model = nn.Sequential(trained(cls(4)))
    stock, recorded = twin(model), tool(model)
    for training in (True, False):
        assert_same_step(recorded.train(training), stock.train(training), torch.randn([4] * rank))
    assert type(model[0]) is cls


@modes
def test_feature_extractor_finds_torchvisions_nodes(training):
    model, x = small_resnet(), torch.randn(4, 3, 64, 64)
    nodes = ["maxpool", "layer1.0.bn2", "layer1.1.add", "layer1.1.relu_2", "layer2"]
    ours, stock = (create_feature_extractor(m, nodes).train(training) for m in (model, twin(model)))
    assert_same_step(ours, stock, x)


def pickled(module):
    torch.save(module, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_copies_are_independent_and_alike(duplicate):
    model, x = mixed_model(), torch.randn(4, 3, 40, 40)
    model(x).sum().backward()
    other = duplicate(model)
    y = other(x)
    assert model[0][1].num_batches_tracked == 1
    assert torch.equal(model(x), y)


def test_meta_device_gives_shapes_and_can_be_filled_later():
    model, x = mixed_model(), torch.randn(4, 3, 40, 40)
    with torch.device("meta"):
        late = mixed_model()
    y = late(x.to("meta"))
    assert y.is_meta and y.shape == (4, 6)
    late.to_empty(device="cpu").load_state_dict(model.state_dict())
    assert torch.equal(late(x), model(x))


def test_tensor_subclasses_see_standard_ops():
    class Tagged(torch.Tensor):
        pass

    model, x = mixed_model().eval(), torch.randn(2, 3, 40, 40).as_subclass(Tagged)
    assert type(model(x)) is Tagged
    assert_same_step(model, twin(model), x)
