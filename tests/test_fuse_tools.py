"""PyTorch's tools, round a fused model and inside its `forward`."""

import functools
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    checkpoint_sequential,
    create_selective_checkpoint_contexts,
)

import pykernels
from pykernels import interception
from tests.fused import Net, check, fused_densenet, fused_net, fused_resnet, images, stock_kernels
from tests.stock import (
    STOCK_KERNELS,
    Recorder,
    Trio,
    deterministic,
    modes,
    torchscript,
    trained,
    twin,
)

reentrancy = pytest.mark.parametrize("reentrant", [True, False])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@reentrancy
def test_checkpoint_round_the_model(hardware, reentrant):
    check(hardware, fused_net(), run=lambda model, x: checkpoint(model, x, use_reentrant=reentrant))


@reentrancy
@pytest.mark.parametrize("part", ["module", "function", "sequential"])
def test_checkpoint_inside_forward(hardware, part, reentrant):
    def forward(self, x):
        y = self.tail(x)
        if part == "sequential":
            layers = [self.conv, self.norm, self.tail]
            return checkpoint_sequential(layers, 3, y, use_reentrant=reentrant)
        inner = self.tail if part == "module" else lambda y: self.norm(self.conv(y)).relu()
        return self.tail(checkpoint(inner, y, use_reentrant=reentrant))

    check(hardware, fused_net(forward))


def test_selective_checkpointing(hardware):
    def policy(context, op, *args, **kwargs):
        return CheckpointPolicy["MUST_SAVE" if "conv" in str(op) else "PREFER_RECOMPUTE"]

    def run(model, x):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        with deterministic():
            return checkpoint(model, x, use_reentrant=False, context_fn=contexts)

    check(hardware, fused_net(), run=run)


def test_torchvisions_memory_efficient_densenet(hardware):
    model = fused_densenet()

    def run(model, x):
        for part in model.modules():
            part.memory_efficient = True
        return model(x)

    Trio(hardware, model).check_deep(*images(3, 32), run=run)


def test_double_backward(hardware):
    def penalty(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    check(hardware, fused_net(), run=penalty)


def test_gradient_taken_inside_forward(hardware):
    def forward(self, x):
        y = self.tail(x)
        return torch.autograd.grad(self.conv(y).square().sum(), y, create_graph=True)[0]

    check(hardware, fused_net(forward))


def test_per_sample_gradients():
    def gradients(model):
        def loss(parameters, x):
            return torch.func.functional_call(model, parameters, x[None]).sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), x)

    model, x = fused_net().eval(), images()[0]
    assert_close(gradients(model), gradients(twin(model)))


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


def shifted(x):
    return x * 2 + 1


def with_autocast_off(x):
    with torch.autocast(x.device.type, enabled=False):
        return x + 1


def with_saved_tensor_hooks(x):
    with torch.autograd.graph.save_on_cpu():
        return x * x


def on_another_device_by_default(x):
    with torch.device("meta"):
        return x + 1


INSIDE = {
    "function": lambda: ReversedGradient.apply,
    "vmap": lambda: torch.vmap(shifted),
    "func.grad": lambda: torch.func.grad(lambda x: x.square().sum()),
    "func.jvp": lambda: lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1],
    "script": lambda: torchscript("script", shifted),
    "script-module": lambda: torchscript("script", nn.Tanh()),
    "compiled": lambda: torch.compile(shifted, backend="aot_eager", fullgraph=True),
    "compiled-module": lambda: torch.compile(nn.Tanh(), backend="aot_eager", fullgraph=True),
    "variable": lambda: lambda x: x * torch.autograd.Variable(x),
    "aten": lambda: torch.ops.aten.tanh.default,
    "numpy": lambda: lambda x: x * x.detach().cpu().numpy().max().item(),
    "print": lambda: lambda x: x if "grad_fn" in repr(x) else None,
    "parameter": lambda: lambda x: x * nn.Parameter(x).detach(),
    "as_tensor": lambda: torch.as_tensor,
    "subclass": lambda: lambda x: x.as_subclass(torch.Tensor),
    "einsum": lambda: lambda x: torch.einsum("nchw->ncwh", [x]),
    "autocast": lambda: with_autocast_off,
    "saved-tensor-hooks": lambda: with_saved_tensor_hooks,
    "default-device": lambda: on_another_device_by_default,
}


@pytest.mark.parametrize("tool", INSIDE)
def test_any_tool_gets_a_real_tensor_inside_forward(hardware, tool):
    function = INSIDE[tool]()
    check(hardware, fused_net(lambda self, x: self.tail(function(self.norm(self.conv(x))))))


def test_a_functions_setup_context_can_still_be_replaced(monkeypatch):
    fused_net()
    child, inherited = type("Child", (ReversedGradient,), {}), ReversedGradient.setup_context
    with monkeypatch.context() as patch:
        patch.setattr(child, "setup_context", staticmethod(print))
        assert (child.setup_context, ReversedGradient.setup_context) == (print, inherited)
    assert child.setup_context is inherited


@pytest.mark.parametrize("tool", ["function", "vmap", "func.grad"])
def test_those_tools_still_compile_elsewhere(tool):
    fused_net()
    function, x = INSIDE[tool](), images()[0].requires_grad_()
    compiled = torch.compile(lambda x: function(x.sin()), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), function(x.sin()))


@pytest.mark.parametrize("tool", ["function", "vmap"])
def test_those_tools_compile_inside_forward(hardware, tool):
    function = INSIDE[tool]()
    model = fused_net(lambda self, x: self.tail(function(self.norm(self.conv(x)))))
    check(hardware, model, run=compiled_by("aot_eager", fullgraph=True))


def test_a_block_of_linear_layers_runs_outside_the_mode(hardware):
    model, modes = Net(lambda self, x: self.tail(self.block(self.norm(self.conv(x))))), []
    model.block = nn.Sequential(*[nn.Linear(6, 6) for _ in range(4)])
    check(hardware, pykernels.fuse(model))
    model.block[1].register_forward_hook(lambda *_: modes.append(interception.current()))
    assert stock_kernels(model, images()[0]) == 0
    assert modes == [None]


def test_a_transformer_keeps_its_fast_path():
    def forward(self, x):
        return self.encoder(self.tail(x).flatten(2).mT)

    model = fused_net(forward)
    model.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    with torch.no_grad(), torch.profiler.profile() as profile:
        pykernels.fuse(model).eval()(images()[0])
    assert "aten::_transformer_encoder_layer_fwd" in {event.name for event in profile.events()}


def has_only_our_kernels(recorder):
    code = "".join(recorder.graphs)
    return "pykernels.conv" in code and not any(f"aten.{k}" in code for k in STOCK_KERNELS)


def compiled_by(backend, **options):
    def run(model, x):
        is_ours = "_call_impl" in vars(model)
        return torch.compile(model, backend=backend, **options)(x) if is_ours else model(x)

    return run


@pytest.mark.parametrize("make", [fused_resnet, fused_densenet])
def test_compiled_network_keeps_our_kernels(hardware, make):
    recorder = Recorder()
    run = compiled_by(recorder.backend, fullgraph=True)
    Trio(hardware, make()).check_deep(*images(3, 32), run=run)
    assert len(recorder.graphs) == 2 and has_only_our_kernels(recorder)
    assert "aten.cat" not in recorder.graphs[0] and "aten.relu" not in recorder.graphs[0]


@modes
@pytest.mark.parametrize("backend_name", ["inductor", "eager"])
def test_compiled_with_any_backend(hardware, backend_name, training):
    check(hardware, fused_net().train(training), run=compiled_by(backend_name, fullgraph=True))


def test_compiled_for_any_size(hardware):
    recorder = Recorder()
    trio, run = Trio(hardware, fused_net()), compiled_by(recorder.backend, dynamic=True)
    for size in (6, 9, 11):
        trio.check_deep(*images(size=size), run=run)
    assert len(recorder.graphs) == 2 and has_only_our_kernels(recorder)


def test_compiled_with_graph_breaks_hooks_and_autocast(hardware):
    def forward(self, x):
        y = self.relu(self.norm(self.conv(x)))
        torch._dynamo.graph_break()
        return self.tail(y)

    model, recorder, kept = fused_net(forward), Recorder(), []
    model.conv.register_forward_hook(lambda _, __, y: kept.append(y))
    check(hardware, model, run=compiled_by(recorder.backend), autocast=torch.bfloat16)
    assert has_only_our_kernels(recorder) and {type(y) for y in kept} == {torch.Tensor}


def test_stock_and_fused_models_of_one_class_share_no_graph():
    model, x, recorder = fused_net().tail, images()[0], Recorder()
    for variant in (twin(model), model):
        recorder.graphs.clear()
        torch.compile(variant, backend=recorder.backend)(x)
    assert has_only_our_kernels(recorder)


def test_fuse_after_compile():
    recorder, model = Recorder(), twin(fused_net())
    pykernels.fuse(torch.compile(model, backend=recorder.backend, fullgraph=True))(images()[0])
    assert has_only_our_kernels(recorder)


TRACERS = {
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "strict-export": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "trace": lambda model, x: torchscript("trace", model, x),
    "script": lambda model, _: torchscript("script", model),
    "fx": lambda model, _: torch.fx.symbolic_trace(model),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_tracers_get_standard_ops(tracer):
    model, x = fused_resnet().eval(), images(3, 32)[0]
    traced = TRACERS[tracer](model, x)
    assert "pykernels" not in str(getattr(traced, "inlined_graph", traced.code))
    assert_close(traced(x), twin(model)(x), rtol=1e-4, atol=1e-4)


def test_onnx_export_has_standard_ops():
    pytest.importorskip("onnxscript")
    program = torch.onnx.export(fused_net().eval(), (images()[0],), verbose=False)
    assert {node.op_type for node in program.model.graph} == {"Conv", "Relu"}


def test_folded_stock_model_is_a_snapshot_for_inference(hardware):
    model, x = twin(fused_resnet()).to(hardware.device), images(3, 32)[0].to(hardware.device)
    folded, expected = pykernels.fold(model), twin(model).eval()(x)
    trained(model)
    tolerance = 1e-4 if hardware.device == "cpu" else 2e-2  # TF32
    assert_close(folded(x), expected, rtol=tolerance, atol=tolerance)
    assert model.training and stock_kernels(folded, x) == 0
    assert not any("BN" in site.stages for site in pykernels.explain(folded, x).sites)
    with pytest.raises(RuntimeError, match="inference only"):
        folded.train()


def test_folded_stock_model_follows_load_state_dict_to_and_pickle():
    stock, x = twin(fused_densenet()).eval(), images(3, 32)[0]
    folded = pykernels.fold(stock)
    with torch.inference_mode():
        folded(x)
    folded.load_state_dict(trained(stock).state_dict())
    assert_close(folded(x), stock(x), rtol=1e-4, atol=1e-4)
    torch.save(folded, file := io.BytesIO())
    folded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(folded(x), stock(x), rtol=1e-4, atol=1e-4)
    assert_close(folded.double()(x.double()), stock.double()(x.double()))
