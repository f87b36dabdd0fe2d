"""Times our step beside its peers, and checks what they computed."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn

from .figure import OURS
from .setting import Setting
from .steps import Context, Prepare, Replay, Step
from .twins import Twins

EAGER = "eager"
TIME_UNIT = "ms, median"
# A turn is as many steps in a row as take this long. On a GPU that hides the launches of one step
# behind the kernels of the last, as in a network. On the CPU, it gives back the caches.
TURN_SECONDS = {"cuda": 0.01, "cpu": 0.05}
REST_SECONDS = 0.01  # before a turn on the CPU, until the last contender's threads stop spinning
SHORT_SECONDS = 0.1
LEAST_GPU_STEPS = 3
# Relative errors that pass even where stock's own are far smaller.
TOLERANCES = {"fp32": 1e-4, "tf32": 1e-3, "fp16": 1e-3, "bf16": 8e-3}


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return ((actual.float() - expected).norm() / expected.norm()).item()


def seconds_of(work: Callable[[], object], setting: Setting, count: int = 1) -> float:
    setting.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        work()
    setting.synchronize()
    return (time.perf_counter() - start) / count


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


class Race:
    """Our module and its stock twin, each in a step of class `kind` on the same input.

    A contender that raises or is wrong moves from `steps` to `failures`, and the others go on.
    """

    def __init__(
        self,
        kind: type[Step],
        twins: Twins,
        x: Tensor,
        setting: Setting,
        layout: torch.memory_format = torch.channels_last,
        prepare: tuple[Prepare | None, Prepare | None] = (None, None),
    ) -> None:
        """`prepare` has a function for each twin; see Step."""
        self.kind, self.twins, self.x, self.setting = kind, twins, x, setting
        self.layout, self.prepare = layout, prepare
        self.steps: dict[str, Step | Replay] = {OURS: self.our_step(), EAGER: self.stock_step()}
        self.steps_per_turn: dict[str, int] = {}
        self.seconds: dict[str, list[float]] = {}
        self.failures: dict[str, str] = {}

    def our_step(self, context: Context = nullcontext) -> Step:
        ours, prepare = self.twins.ours, self.prepare[0]
        return self.kind(ours, self.x, self.setting, self.layout, prepare, context)

    def stock_step(
        self, then: Prepare | None = None, layout: torch.memory_format | None = None
    ) -> Step:
        def prepare(module: nn.Module) -> Callable[[Tensor], Tensor]:
            for change in filter(None, (self.prepare[1], then)):
                module = change(module)  # type: ignore[assignment]
            return module

        return self.kind(self.twins.stock, self.x, self.setting, layout or self.layout, prepare)

    def replay(self, step: Step) -> Replay:
        replays = (other for other in self.steps.values() if isinstance(other, Replay))
        return Replay(step, next(replays, None))

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.steps.pop(name, None)
            self.failures[name] = one_line(error)

    def turn(self, name: str) -> None:
        step, count = self.steps[name], self.steps_per_turn.get(name, 1)
        with self.attempt(name):
            if self.setting.on_gpu:
                seconds = [seconds_of(step, self.setting, count)]
            else:
                time.sleep(REST_SECONDS)
                seconds = [seconds_of(step, self.setting) for _ in range(count)]
            self.seconds.setdefault(name, []).extend(seconds)

    def our_turn(self) -> None:
        if OURS in self.steps:
            self.turn(OURS)

    def peers_turn(self) -> None:
        for name in [name for name in self.steps if name != OURS]:
            self.turn(name)

    def round(self) -> None:
        self.peers_turn()
        self.our_turn()

    def warm_up(self) -> float:
        """Gives the seconds that a round takes at most."""
        self.round()
        # A short step's early calls, such as the one that captures a folded model, are not typical.
        if self.setting.on_gpu or min(map(min, self.seconds.values()), default=0) < SHORT_SECONDS:
            self.round()
        least, total = LEAST_GPU_STEPS if self.setting.on_gpu else 1, 0.0
        for name in self.steps:
            seconds = self.seconds[name][-1]
            fitting = round(TURN_SECONDS[self.setting.device] / seconds)
            self.steps_per_turn[name] = max(least, fitting)
            total += seconds * self.steps_per_turn[name]
        self.seconds.clear()
        return total

    def medians(self) -> dict[str, float]:
        return {name: 1e3 * statistics.median(self.seconds[name]) for name in self.steps}

    @functools.cached_property
    def expected(self) -> dict[str, Tensor]:
        """Stock's results in strict fp32."""
        setting = self.setting._replace(precision="fp32")
        reference = self.kind(self.twins.stock, self.x, setting, self.layout)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            reference()
        return reference.results()

    def check(self) -> dict[str, dict[str, float]]:
        """Gives the errors of the last results of the contenders that are right."""
        errors: dict[str, dict[str, float]] = {}
        for name, step in list(self.steps.items()):
            with self.attempt(name):
                if isinstance(step, Replay):
                    step()
                results = step.results()
                errors[name] = {
                    key: relative_error(results[key], value) for key, value in self.expected.items()
                }
        for name in errors:
            with self.attempt(name):
                self._judge(errors[name], errors.get(EAGER, {}))
        return {name: errors[name] for name in self.steps}

    def _judge(self, errors: dict[str, float], stocks: dict[str, float]) -> None:
        tolerance = TOLERANCES[self.setting.precision]
        for key, error in errors.items():
            # An error e flips a share e of the ReLUs, which moves a gradient by the root of e.
            least = tolerance if key == "output" else math.sqrt(tolerance)
            bound = max(least, 2 * stocks.get(key, 0))
            if not error <= bound < 1:  # NaN fails, and so does a bound that would pass zeros
                raise ArithmeticError(f"{key} is off by {error:.1e}, bound {bound:.1e}")
