"""Runs one of our modules beside its stock twin, and beside that twin in float64."""

import copy
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import densenet, resnet

import pykernels
from pykernels.backends import allows_tf32
from pykernels.nn.dense import DenseBlock, DenseLayer
from pykernels.nn.patterns import Chain
from tests.accuracy import DTYPES, FLOOR, EmulatedTF32, assert_as_accurate, errors

dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype)[6:])
modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
layouts = pytest.mark.parametrize("layout", ["contiguous", "channels-last"])

STOCK_KERNELS = ("convolution", "batch_norm")


class StockLayer(nn.Sequential):
    """Layers in a row, with the residual added before the first ReLU."""

    def forward(self, x, residual=None):
        for layer in self:
            if isinstance(layer, nn.ReLU) and residual is not None:
                x, residual = x + residual, None
            x = layer(x)
        return x if residual is None else x + residual


def _norm_arguments(norm):
    statistics = (norm.running_mean, norm.running_var)
    if norm.training:
        norm.num_batches_tracked += 1
    return *statistics, norm.weight, norm.bias, norm.training, norm.momentum, norm.eps


class FunctionalNorm(nn.Sequential):
    """functional.batch_norm with the arguments of a (norm, optional ReLU)."""

    def forward(self, x, residual=None):
        return pykernels.functional.batch_norm(
            x, *_norm_arguments(self[0]), relu=len(self) > 1, residual=residual
        )


class FunctionalConv(nn.Sequential):
    """functional.conv_bn_relu with the arguments of a (conv, norm, optional ReLU)."""

    def forward(self, x, residual=None):
        conv, norm, *relu = self
        options = {key: getattr(conv, key) for key in ("stride", "padding", "dilation", "groups")}
        options |= {"conv_bias": conv.bias, "relu": bool(relu), "residual": residual}
        return pykernels.functional.conv_bn_relu(x, conv.weight, *_norm_arguments(norm), **options)


STOCK_CLASSES = {
    pykernels.nn.BatchNorm1d: nn.BatchNorm1d,
    pykernels.nn.BatchNorm2d: nn.BatchNorm2d,
    pykernels.nn.BatchNorm3d: nn.BatchNorm3d,
    pykernels.nn.ConvBNReLU2d: StockLayer,
    pykernels.nn.LinearBNReLU: StockLayer,
    FunctionalNorm: StockLayer,
    FunctionalConv: StockLayer,
    Chain: nn.Sequential,
    pykernels.models.BasicBlock: resnet.BasicBlock,
    pykernels.models.Bottleneck: resnet.Bottleneck,
    pykernels.models.ResNet: resnet.ResNet,
    DenseLayer: densenet._DenseLayer,
    DenseBlock: densenet._DenseBlock,
    pykernels.models.DenseNet: densenet.DenseNet,
}


def twin(module):
    """A copy that runs only torch's and torchvision's code."""
    stock = pykernels.unfuse(copy.deepcopy(module))
    for part in stock.modules():
        if isinstance(part, DenseLayer):
            part.memory_efficient = False
        part.__class__ = STOCK_CLASSES.get(type(part), type(part))
        assert not type(part).__module__.startswith("pykernels")
    return stock


@torch.no_grad()
def trained(module):
    """Takes the batch norms away from their initial values, at which many mistakes do not show."""
    for norm in module.modules():
        if isinstance(norm, nn.modules.batchnorm._BatchNorm):
            if norm.affine:
                norm.weight.uniform_(0.5, 1.5)[1::3].neg_()
                norm.bias.normal_(0.2, 0.3)
            if norm.track_running_stats:
                norm.running_mean.normal_(0, 0.3)
                norm.running_var.uniform_(0.5, 1.5)
    return module


# Each kind of layer for `channels` in and out, to show that a rule holds for all of them.
LAYERS = {
    "norm": lambda channels, **options: pykernels.nn.BatchNorm2d(channels, **options),
    "conv": lambda channels, **options: pykernels.nn.ConvBNReLU2d(
        channels, channels, 3, padding=1, bias=True, **options
    ),
}
kinds = pytest.mark.parametrize("kind", LAYERS)


def layer(kind, channels=8, **options):
    return trained(LAYERS[kind](channels, **options))


def norm_in(module):
    return next(m for m in module.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm))


def small_resnet(block=pykernels.models.Bottleneck, layers=(2, 1, 1, 1)):
    return trained(pykernels.models.ResNet(block, layers, num_classes=10, width=8))


def small_densenet(block_config=(2, 3), growth_rate=8, **options):
    options = {"num_init_features": 16, "bn_size": 2, "num_classes": 10, **options}
    return trained(pykernels.models.DenseNet(growth_rate, block_config, **options))


def widening_blocks():
    """For 8 channels and at least 128 pixels: a projection and two block ends that all widen."""
    blocks = (pykernels.models.Bottleneck(4, 2), pykernels.models.Bottleneck(8, 2))
    return trained(Chain(*pykernels.nn.ConvBNReLU2d(8, 4, 1), *blocks))


def dense_blocks():
    """For 8 channels: a block that ends in a transition, and one whose features leave it."""
    features = small_densenet((2, 1), growth_rate=4, num_init_features=8).features
    return Chain(features.denseblock1, features.transition1, features.denseblock2)


def arranged(x, layout):
    """The same values in another arrangement; "expanded" repeats the first sample."""
    match layout:
        case "contiguous":
            return x.contiguous()
        case "channels-last":
            return x.movedim(1, -1).contiguous().movedim(-1, 1)
        case "transposed":
            return x.mT.contiguous().mT
        case "sliced":
            return torch.stack([x, x], -1)[..., 0]
        case "channel-slice":
            return arranged(torch.cat([x, x], 1), "channels-last")[:, x.shape[1] :]
        case "expanded":
            return x[:1].expand_as(x)
        case "misaligned":
            return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
        case "misaligned-channels-last":
            return arranged(x.movedim(1, -1), "misaligned").movedim(-1, 1)
    raise ValueError(layout)


class OpLog(TorchDispatchMode):
    """The operators that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append((func, args))
        return func(*args, **(kwargs or {}))

    def arguments(self, name):
        return [args for func, args in self.calls if func.name() == name]

    def count(self, *fragments):
        return sum(any(part in func.name() for part in fragments) for func, _ in self.calls)


@contextmanager
def fp32_precision(precision):
    settings = (torch.backends.cudnn.conv, torch.backends.cuda.matmul)
    before = [setting.fp32_precision for setting in settings]
    try:
        for setting in settings:
            setting.fp32_precision = precision
        yield
    finally:
        for setting, value in zip(settings, before, strict=True):
            setting.fp32_precision = value


@contextmanager
def deterministic():
    """Also fills new tensors with NaN, so that reading what no kernel wrote shows."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def results_of(module, inputs, output):
    """A copy of everything that a step leaves behind, by name."""
    results = {"output": output.detach(), **dict(module.named_buffers())}
    leaves = [(f"input {index}", x) for index, x in enumerate(inputs)]
    for name, leaf in [*leaves, *module.named_parameters()]:
        if leaf.grad is not None:
            results[f"{name} gradient"] = leaf.grad
    return {name: torch.empty_like(value).copy_(value) for name, value in results.items()}


def assert_results_agree(ours, stock, exact):
    assert ours.keys() == stock.keys()
    for name, value in ours.items():
        assert_as_accurate(value, stock[name], exact[name], name)


def _call(module, *inputs):
    return module(*inputs)


class Trio:
    """Our module, its stock twin and the twin in float64, for several steps in a row."""

    def __init__(self, backend, module):
        self.backend = backend
        self.ours = module.to(backend.device)
        self.stock, self.exact = twin(self.ours), twin(self.ours).double()

    def __iter__(self):
        return iter((self.ours, self.stock, self.exact))

    def _forward(self, module, inputs, run, autocast):
        """Gives the leaves, the output and what entered each ReLU."""
        module.zero_grad()
        leaves = [x.detach().to(self.backend.device) for x in inputs]
        leaves = [(x.double() if module is self.exact else x).requires_grad_() for x in leaves]
        clamped = []
        hooks = [
            part.register_forward_pre_hook(lambda _, args: clamped.append(args[0].detach().clone()))
            for part in module.modules()
            if isinstance(part, nn.ReLU) and module is not self.ours
        ]
        # Where TF32 is allowed it is the yardstick, although cuDNN does not always use it.
        is_tf32 = self.backend.has_tensor_cores and autocast is None and allows_tf32(False)
        with (
            EmulatedTF32() if is_tf32 and module is self.stock else nullcontext(),
            torch.autocast(self.backend.device, autocast, enabled=autocast is not None),
        ):
            output = run(module, *leaves)
        for hook in hooks:
            hook.remove()
        return leaves, output, clamped

    def step(self, *inputs, run=_call, autocast=None, grad_layout="contiguous"):
        """The results of one forward and backward pass of each of the three."""
        passes = [self._forward(module, inputs, run, autocast) for module in self]
        (_, output, _), (_, _, rounded), (_, _, exact) = passes
        grad = torch.randn(output.shape).to(output)
        for before, exact_before in zip(rounded, exact, strict=True):
            if before.shape == grad.shape and grad.numel():
                # Next to zero, rounding decides which way a ReLU goes.
                margin = 4 * (before - exact_before).abs().max() + 1e-4
                grad *= exact_before.abs() > margin
        results = []
        for module, (leaves, output, _) in zip(self, passes, strict=True):
            if output.requires_grad:
                output.backward(arranged(grad.to(output.dtype), grad_layout))
            results.append(results_of(module, leaves, output))
        return results

    def check(self, *inputs, **options):
        """For layers. Gives our results."""
        results = self.step(*inputs, **options)
        assert_results_agree(*results)
        return results[0]

    def check_deep(self, *batches, spread=2, **options):
        """For networks, where no upstream gradient can hide the ReLUs that are next to zero.

        One that flips moves every earlier gradient, in one batch. A fault shows in all batches.
        So each result's best error must be within `spread` times stock's worst.
        """
        best, bounds = {}, {}
        states = [copy.deepcopy(module.state_dict()) for module in self]
        for batch in batches:
            for module, state in zip(self, states, strict=True):
                module.load_state_dict(state)
            ours, stock, exact = self.step(batch, **options)
            assert ours.keys() == stock.keys()
            for name, value in ours.items():
                assert (value.dtype, value.shape) == (stock[name].dtype, stock[name].shape), name
                assert value.isfinite().all(), name
                best[name] = min(best.get(name, torch.inf), errors(value, exact[name])[0])
                bounds[name] = max(
                    bounds.get(name, FLOOR), spread * errors(stock[name], exact[name])[0]
                )
            faults = [
                f"{name}: error {error:.2e} is above {bounds[name]:.2e}"
                for name, error in best.items()
                if error > bounds[name]
            ]
            if not faults:
                return
        pytest.fail("\n".join(faults))


def check(backend, module, *inputs, **options):
    return Trio(backend, module).check(*inputs, **options)


def without_grad(module, *inputs):
    with torch.no_grad():
        return module(*inputs)


class Recorder:
    """A backend like aot_eager that keeps the names of the ops in each graph."""

    def __init__(self):
        self.graphs = []
        self.backend = aot_autograd(fw_compiler=self._keep, keep_inference_input_mutations=True)

    def _keep(self, graph, _):
        self.graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    def kept_our_kernels(self):
        return self.graphs and all(
            "pykernels" in code and not any(f"aten.{name}" in code for name in STOCK_KERNELS)
            for code in self.graphs
        )


def torchscript(tool, *arguments):
    if not hasattr(torch.jit, tool):
        pytest.skip(f"torch {torch.__version__} has no torch.jit.{tool}")
    return getattr(torch.jit, tool)(*arguments)
