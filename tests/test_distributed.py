"""Two real processes on loopback, against one process on the joined batch."""

import copy
import datetime
import os
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pykernels
from pykernels.nn import SyncBatchNorm
from tests.accuracy import assert_within, errors
from tests.fused import Net, fused_densenet, fused_resnet, stock_kernels
from tests.stock import small_densenet, small_resnet, trained, twin
from tests.zoo import tamed

SPLITS = [(3, 5), (0, 6), (5, 0), (1, 4)]  # the two ranks' batch sizes, step by step


def mlp():
    layers = pykernels.nn.LinearBNReLU(3 * 32 * 32, 8, bias=True), nn.BatchNorm1d(8, momentum=None)
    return nn.Sequential(nn.Flatten(), *layers)


def hooked_on_one_rank():
    model = small_resnet(layers=(1, 1, 1, 1))
    if dist.get_rank():
        for module in model.modules():
            module.register_forward_hook(lambda *_: None)
    return model


MODELS = {
    "our-resnet": lambda: small_resnet(layers=(1, 1, 1, 1)),
    "our-densenet": small_densenet,
    "fused-resnet": fused_resnet,
    "fused-densenet": fused_densenet,
    "hooked-on-one-rank": hooked_on_one_rank,
    "mlp": mlp,
}


def agree(actual, stock, exact, name):
    assert_within(actual, exact, max(1e-5, 4 * errors(stock, exact)[0]), name)


def equals_the_joined_batch(name):
    model, rank = tamed(MODELS[name]()), dist.get_rank()
    stock, exact = twin(model), twin(model).double()
    model = SyncBatchNorm.convert_sync_batchnorm(model)
    parallel = DistributedDataParallel(model)
    for sizes in SPLITS:
        x, weights = torch.randn(sum(sizes), 3, 32, 32), torch.randn(sum(sizes), 10)
        results = []
        for module, part, factor in ((parallel, rank, 2), (stock, None, 1), (exact, None, 1)):
            dtype = next(module.parameters()).dtype
            own = [t.to(dtype) if part is None else t.split(sizes)[part] for t in (x, weights)]
            module.zero_grad()
            y = module(own[0])
            (y * own[1][:, : y.shape[1]]).sum().mul(factor).backward()
            grads = torch.cat([parameter.grad.flatten() for parameter in module.parameters()])
            buffers = torch.cat([buffer.flatten() for buffer in module.buffers()])
            results.append([grads, buffers, y if part is not None else y.split(sizes)[rank]])
        assert results[0][2].shape[0] == sizes[rank]
        for what, *values in zip(("gradients", "statistics", "output"), *results, strict=True):
            if values[0].numel():
                agree(*values, f"{what} of {sizes}")


def keeps_the_fusion_with_one_collective_each_way(name):
    model, x = SyncBatchNorm.convert_sync_batchnorm(MODELS[name]()), torch.randn(4, 3, 32, 32)
    norms = sum(isinstance(module, SyncBatchNorm) for module in model.modules())
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        y = model(x)
        assert collective.call_count == norms
        y.sum().backward()
        assert collective.call_count == 2 * norms
        model.eval()(x)
        assert collective.call_count == 2 * norms
    assert stock_kernels(model.train(), x) == 0
    assert "BN" not in [site.stages for site in pykernels.explain(model, x).sites]


def trains_like_stock(wrapper):
    def wrapped(model):
        if wrapper == "ddp":
            return DistributedDataParallel(model)
        mesh = init_device_mesh("cpu", (2,))
        for part in (model.tail, model):
            fully_shard(part, mesh=mesh)
        return model

    stock = trained(Net(lambda self, x: self.tail(self.norm(self.conv(x)).relu()) + x))
    before, after = copy.deepcopy(stock), copy.deepcopy(stock)
    variants = wrapped(stock), wrapped(pykernels.fuse(before)), pykernels.fuse(wrapped(after))
    inputs, results = torch.randn(2, 3, 4, 4, 6, 6)[dist.get_rank()], []
    for model in variants:
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in inputs:
            optimizer.zero_grad()
            (y := model(x)).square().mean().backward()
            optimizer.step()
        results.append(y)
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=1e-4, atol=1e-4)
    assert [stock_kernels(model, x) for model in variants] == [4, 0, 0]


CHECKS = [
    *[(equals_the_joined_batch, name) for name in MODELS],
    *[(keeps_the_fusion_with_one_collective_each_way, name) for name in list(MODELS)[:4]],
    *[(trains_like_stock, wrapper) for wrapper in ("ddp", "fsdp2")],
]


def serve(rank, folder):
    """Each check gets a new group, so that one failure does not spoil the rest."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    torch.set_num_threads(1)
    for index, (check, argument) in enumerate(CHECKS):
        store = dist.FileStore(str(folder / f"store-{index}"), 2)
        timeout = datetime.timedelta(minutes=3)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
        torch.manual_seed(0)
        try:
            check(argument)
            report = "passed"
        except Exception:
            report = traceback.format_exc()
        (folder / f"{index}-{rank}").write_text(report)
        dist.destroy_process_group()
    # Stock FSDP2 keeps its group alive, and so gloo's threads. One that frees a tensor needs the
    # GIL, and asking for that while the interpreter shuts down aborts the process.
    os._exit(0)


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    mp.spawn(serve, (folder,), nprocs=2)
    return folder


@pytest.mark.parametrize(
    "index", range(len(CHECKS)), ids=[f"{check.__name__}-{name}" for check, name in CHECKS]
)
def test_two_ranks(reports, index):
    for rank in range(2):
        report = (reports / f"{index}-{rank}").read_text()
        assert report == "passed", f"rank {rank}: {report}"


def test_sync_batch_norm_alone_is_batch_norm():
    stock, x = trained(nn.BatchNorm2d(4)), torch.randn(3, 4, 5, 5)
    ours = SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock))
    torch.testing.assert_close((ours(x), ours.state_dict()), (stock(x), stock.state_dict()))


def test_conversion_refuses_to_drop_an_activation():
    import timm

    with pytest.raises(TypeError, match="BatchNormAct2d has a forward of its own"):
        SyncBatchNorm.convert_sync_batchnorm(timm.layers.BatchNormAct2d(4))
