"""The kernels in a process that runs out of memory, has several threads, or forks."""

import copy
import multiprocessing
import re
import resource
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import pykernels
from pykernels import ops
from pykernels.nn import BatchNorm2d, ConvBNReLU2d
from pykernels.specs import Window
from tests.stock import small_densenet, small_resnet, trained, twin

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc, and limits that hold")


def workloads():
    """Modules, each with an input. Between them they use every kind of scratch memory."""
    resnet = small_resnet(layers=(1, 1, 1, 1))
    pairs = [
        (ConvBNReLU2d(96, 128, 3, padding=1), (4, 96, 20, 20)),
        (ConvBNReLU2d(3, 32, 7, 2, 3), (4, 3, 90, 90)),
        (ConvBNReLU2d(40, 40, 3, groups=40), (4, 40, 40, 40)),
        (BatchNorm2d(19), (5, 19, 60, 60)),
        (small_densenet(), (4, 3, 96, 96)),
        (pykernels.fuse(twin(resnet)), (4, 3, 96, 96)),
        (pykernels.fold(resnet), (4, 3, 96, 96)),
    ]
    return [(trained(module), torch.randn(shape, requires_grad=True)) for module, shape in pairs]


def step(module, x):
    if not module.training:
        with torch.no_grad():
            return [module(x)]
    y = module(x)
    return [y.detach(), *torch.autograd.grad(y.square().sum(), [x, *module.parameters()])]


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def address_space():
    return int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextmanager
def room_for(more_bytes):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (address_space() + more_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def run_short_of_memory():
    """Gives each workload more and more room, so that it fails at one allocation after another.
    A new thread has kept no scratch memory, so it has to ask for that too."""

    def squeeze(module, x):
        torch.ones(1 << 20).sum()  # OpenMP ends the process if it cannot start its threads
        for room in (int(2 ** (power / 4)) for power in range(72, 108)):
            try:
                with room_for(room):
                    return step(module, x)
            except (RuntimeError, MemoryError) as error:
                errors.append(str(error))

    torch.set_num_threads(2)
    errors = []
    for module, x in workloads():
        expected, count = step(module, x), len(errors)
        with ThreadPoolExecutor(1) as thread:
            assert_same_bits(thread.submit(squeeze, module, x).result(), expected)
            assert_same_bits(thread.submit(step, module, x).result(), expected)
        assert len(errors) > count

    x = torch.zeros(1, 1 << 18, 1, 1)
    weight, window = x.expand(1 << 18, -1, -1, -1), Window((1, 1))  # 256 GB once it is packed
    with room_for(1 << 30), pytest.raises((RuntimeError, MemoryError), match="alloc"):
        ops.pack(x, weight, window)
    return errors


@on_linux
def test_a_process_carries_on_after_a_failed_allocation(monkeypatch):
    # Otherwise glibc has room in reserve: that of freed tensors, and a heap for each thread.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        errors = process.submit(run_short_of_memory).result()
    ours = [error for error in errors if "bytes of scratch memory" in error]
    assert 0 < len(ours) < len(errors)
    assert all("alloc" in error for error in errors)


@pytest.mark.parametrize("count", [1, 3])
def test_threads_that_run_different_layers_at_once_do_not_disturb_each_other(threads, count):
    threads(count)
    work = workloads()
    expected = [step(*pair) for pair in work]
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(step, *copy.deepcopy(pair)) for pair in work * 3]
        assert_same_bits([job.result() for job in jobs], expected * 3)


@on_linux
def test_a_thread_that_ends_gives_its_scratch_memory_back(threads):
    def run_in_new_threads(count):
        for _ in range(count):
            with ThreadPoolExecutor(1) as thread:
                thread.submit(step, module, x).result()
        return address_space()

    threads(1)
    module, x = workloads()[0]
    before = run_in_new_threads(2)
    assert run_in_new_threads(20) - before < 200 << 20  # each of them reserves over 12 MB


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers_run_the_kernels_after_their_parent_has(threads):
    work = workloads()
    threads(1)  # as a worker has
    expected = [step(*pair) for pair in work]
    threads(3)
    before = [step(*pair) for pair in work]
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 300}
    loader = DataLoader(work, None, collate_fn=lambda pair: step(*pair), **options)
    for pair, result, alone, parents in zip(work, loader, expected, before, strict=True):
        assert_same_bits(result, alone)
        assert_same_bits(step(*pair), parents)
