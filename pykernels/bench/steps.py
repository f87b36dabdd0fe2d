"""The work that is measured. Calling a step again gives the same results again."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from .setting import Setting

Prepare = Callable[[nn.Module], Callable[[Tensor], Tensor]]
Context = Callable[[], AbstractContextManager[object]]


class Step:
    """Owns a copy of the module. `prepare` turns that into what runs: torch.compile, say.

    Each call runs inside `context`.
    """

    def __init__(
        self,
        module: nn.Module,
        x: Tensor,
        setting: Setting,
        layout: torch.memory_format = torch.channels_last,
        prepare: Prepare | None = None,
        context: Context = nullcontext,
    ) -> None:
        torch.backends.cudnn.benchmark = True
        self.setting, self.context = setting, context
        self.output: Tensor | None = None
        self.module: nn.Module = copy.deepcopy(module)
        self.module.to(setting.device, memory_format=layout)  # type: ignore[call-overload]
        self.x = x.detach().contiguous(memory_format=layout)
        self.set_up()
        self.forward = prepare(self.module) if prepare else self.module

    def set_up(self) -> None:
        raise NotImplementedError

    def run(self) -> None:
        raise NotImplementedError

    def __call__(self) -> None:
        with self.context():
            self.run()

    def clear(self) -> None:
        """Frees all that the last call left."""
        self.output = self.x.grad = None
        self.module.zero_grad()

    def results(self) -> dict[str, Tensor]:
        """Of the last call."""
        assert self.output is not None
        results = {"output": self.output}
        if grads := [p.grad.flatten() for p in self.module.parameters() if p.grad is not None]:
            results["parameter gradients"] = torch.cat(grads)
        if self.x.grad is not None:
            results["input gradient"] = self.x.grad
        return results


class Training(Step):
    """A classifier's forward pass, loss, backward pass and SGD update, under autocast."""

    def set_up(self) -> None:
        self.labels = torch.arange(len(self.x), device=self.x.device) % 1000
        # A rate of zero costs the same, and leaves the last step as easy to check as the first.
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(trained, lr=0, momentum=0.9)
        # Creates the momentum buffers now, so that the first call needs no more memory than others.
        for parameter in trained:
            parameter.grad = torch.zeros_like(parameter)
        self.optimizer.step()

    def run(self) -> None:
        self.clear()
        with self.setting.autocast():
            logits = self.forward(self.x)
            # Unlike a mean, a sum needs no scaling to keep fp16 gradients from underflowing.
            loss = F.cross_entropy(logits, self.labels, reduction="sum")
        loss.backward()
        self.optimizer.step()
        self.output = logits.detach()


def freeze_norms(model: nn.Module) -> None:
    """In eval mode, and their parameters not trained."""
    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.eval().requires_grad_(False)


class FineTuning(Training):
    def set_up(self) -> None:
        freeze_norms(self.module)
        super().set_up()


class Forward(Step):
    """A layer's forward pass, as it runs inside a network that trains under autocast."""

    def set_up(self) -> None:
        is_image = self.x.shape[1] == 3 and isinstance(next(self.module.children()), nn.Conv2d)
        self.x = self.x.to(self.setting.dtype).requires_grad_(not is_image)

    def run(self) -> None:
        self.clear()
        with self.setting.autocast():
            y = self.forward(self.x)
        self.backward(y)
        self.output = y.detach()

    def backward(self, y: Tensor) -> None:
        pass


class ForwardBackward(Forward):
    grad: Tensor | None = None

    def backward(self, y: Tensor) -> None:
        if self.grad is None:
            generator = torch.Generator(y.device).manual_seed(1)
            values = torch.randn(y.shape, generator=generator, device=y.device)
            self.grad = torch.empty_like(y).copy_(values)
        y.backward(self.grad)


class Inference(Step):
    """In eval mode, with the weights converted once instead of by autocast at each call."""

    def set_up(self) -> None:
        self.module.eval().to(self.setting.dtype)
        self.x = self.x.to(self.setting.dtype)

    @torch.inference_mode()
    def run(self) -> None:
        self.output = self.forward(self.x)


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextmanager
def capturable_stream() -> Iterator[None]:
    """One stream for all steps and graphs, since memory is cached and shared only within one."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream()):
        yield
    torch.cuda.synchronize()


class Replay:
    """A whole step in a CUDA graph, to be made inside capturable_stream().

    It shares its memory with `other`, or a few of a large model would not fit. So its results are
    valid only until another replay.
    """

    def __init__(self, step: Step, other: "Replay | None") -> None:
        self.graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        self.results = step.results  # which also keeps alive all that the graph reads
        for _ in range(2):  # compiling and tuning cannot be captured
            step()
        step.clear()
        with torch.cuda.graph(self.graph, other.graph.pool() if other else None, _side_stream()):
            step()

    def __call__(self) -> None:
        self.graph.replay()
