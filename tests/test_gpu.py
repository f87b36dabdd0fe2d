"""What holds on a GPU besides the numbers: streams, graphs, synchronisation and fallbacks."""

import copy
import gc
import runpy
import warnings

import pytest
import torch
from torch import nn

from pykernels import backends
from pykernels.nn import BatchNorm1d, LinearBNReLU
from tests.stock import (
    OpLog,
    Trio,
    deterministic,
    fp32_precision,
    layer,
    norm_in,
    small_resnet,
    trained,
)

on_gpu = pytest.mark.parametrize("hardware", ["cuda"], indirect=True)


def model_and_input(device="cuda", **options):
    model = nn.Sequential(layer("norm", 3, **options), small_resnet(), BatchNorm1d(10))
    return model.to(device), torch.randn(8, 3, 64, 64, device=device)


def step(model, x):
    y = model(x)
    grads = torch.autograd.grad(y.tanh().sum(), list(model.parameters()))
    return [y.detach(), *grads, *model.buffers()]


@pytest.mark.gpu
@deterministic()
def test_kernels_run_on_the_current_stream():
    model, x = model_and_input()
    expected = step(copy.deepcopy(model), x)
    late, side = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)  # a kernel on any other stream would read the zeros
        results = step(model, late.copy_(x))
    side.synchronize()
    torch.testing.assert_close(results, expected)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@deterministic()
def test_kernels_run_on_the_device_of_their_input():
    model, x = model_and_input()
    results = step(copy.deepcopy(model).to("cuda:1"), x.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(results[0].to("cuda:0"), model(x), rtol=1e-2, atol=1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
@deterministic()
def test_each_replay_of_a_cuda_graph_advances_the_statistics(momentum):
    model, x = model_and_input(momentum=momentum)
    eager, side, graph = copy.deepcopy(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(copy.deepcopy(model), x)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side):
        results = step(model, x)
    for _ in range(3):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(results, step(eager, x), rtol=1e-4, atol=1e-4)
    assert norm_in(model).num_batches_tracked == 3


@pytest.mark.gpu
@pytest.mark.parametrize("momentum", [0.1, None])
def test_step_does_not_wait_for_the_gpu(momentum):
    model, x = model_and_input(momentum=momentum)
    for _ in range(2):  # fills the allocator's cache
        step(model, x)
    torch.cuda._sleep(4 * 10**9)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()  # the debug mode sees only the waits that PyTorch itself makes


@pytest.mark.gpu
def test_memory_returns_to_pytorchs_allocator():
    model, x = model_and_input()
    step(model, x)
    gc.collect()  # or a collection during the step could free an earlier test's tensors
    before = torch.cuda.memory_allocated()
    step(model, x)
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_follows_pytorchs_flags(precision, linear):
    with fp32_precision(precision):
        assert backends.allows_tf32(linear) == (precision == "tf32")


def test_tf32_follows_nvidias_override(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    fresh = runpy.run_path(backends.__file__, run_name="pykernels.backends")
    with fp32_precision("tf32"):
        assert not fresh["allows_tf32"](False) and not fresh["allows_tf32"](True)


@on_gpu
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
@pytest.mark.parametrize("name", ["conv", "linear"])
def test_strict_fp32_takes_the_library_plan(hardware, name, precision):
    module = layer("conv", 64) if name == "conv" else trained(LinearBNReLU(64, 64))
    x = torch.randn((8, 64, 16, 16) if name == "conv" else (512, 64), device="cuda")
    with fp32_precision(precision):
        Trio(hardware, module).check(x)
        with OpLog() as log:
            module(x).sum().backward()
    assert log.count("pykernels::conv") == (2 if precision == "tf32" else 0)
    assert log.count("batch_norm") == 0


@pytest.fixture
def old_gpu(monkeypatch):
    monkeypatch.setattr(backends, "CUDA_ARCHITECTURES", [80, 90])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    backends._covers_gpu.cache_clear()
    yield
    backends._covers_gpu.cache_clear()


@pytest.mark.parametrize(("built", "cause"), [([80], "sm_75.*sm_80"), ([], "without nvcc")])
def test_uncovered_gpu_gets_one_warning(old_gpu, monkeypatch, built, cause):
    monkeypatch.setattr(backends, "CUDA_ARCHITECTURES", built)
    with pytest.warns(UserWarning, match=cause):
        assert not backends.covers(torch.device("cuda", 0))
    with warnings.catch_warnings(action="error"):
        assert not backends.covers(torch.device("cuda", 0))


@on_gpu
@pytest.mark.filterwarnings("ignore:pykernels uses PyTorch's kernels")
def test_uncovered_gpu_gets_the_fallback(hardware, old_gpu):
    with OpLog() as log:
        Trio(hardware, layer("conv")).check(torch.randn(4, 8, 6, 6))
    assert log.count("pykernels") == 0
