"""Plan selection, with injected timings and wrong candidates; and on a GPU, with the real ones."""

import copy
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import pykernels
from pykernels import ops, selection
from pykernels.bench.memory import cpu_peak
from pykernels.calls import LIBRARY, Backward, Forward
from pykernels.models import Bottleneck
from pykernels.nn import ConvBNReLU2d
from pykernels.selection import choice, expected
from pykernels.selection.trial import Trial
from pykernels.specs import Gradient, Operand
from tests.primitives import CONVS, GATES, make, make_gate, make_table
from tests.stock import (
    OpLog,
    Trio,
    arranged,
    dense_blocks,
    deterministic,
    dtypes,
    layer,
    small_densenet,
    small_resnet,
    trained,
    twin,
    widening_blocks,
)

pytestmark = pytest.mark.filterwarnings("error:pykernels will not use")
on_cpu = pytest.mark.parametrize("hardware", ["cpu"], indirect=True)
on_gpu = pytest.mark.parametrize("hardware", ["cuda"], indirect=True)
simulated = pytest.mark.parametrize("backend", ["simulator"], indirect=True)
NAMES = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def no_trials_yet():
    choice.forget()
    with selection.policy("fastest"):
        yield
    choice.forget()


class Rig:
    """Makes the CPU select. It gives each plan a time, and can spoil a plan's results."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.order, self.spoilers, self.timed, self.ran = [], {}, [], []
        self.has_aliases = False
        monkeypatch.setitem(choice.TIMERS, "cpu", self.seconds)
        for kind in (Forward, Backward):
            monkeypatch.setattr(kind, "run", self.watched(kind.run))

    def seconds(self, call, plan):
        self.timed.append(plan)
        call.run(plan)
        return self.order.index(plan) if plan in self.order else 9

    def watched(self, run):
        def watched_run(call, plan):
            self.ran.append(plan)
            result = run(call, min(plan, 0) if self.has_aliases else plan)
            self.spoilers.get(plan, lambda call: None)(call)
            return result

        return watched_run

    def with_aliases(self):
        """The CPU's one plan under three names."""
        self.has_aliases = True
        self.monkeypatch.setattr(ops, "conv_plans", lambda *_: NAMES)
        return self

    def plans_of(self, work, *arguments):
        self.ran.clear()
        work(*arguments)
        return self.ran.copy()


@pytest.fixture
def real_rig(monkeypatch):
    return Rig(monkeypatch)


@pytest.fixture
def rig(real_rig):
    return real_rig.with_aliases()


def images(size=6, batch=4):
    return arranged(torch.randn(batch, 8, size, size), "channels-last").requires_grad_()


def step(module, x):
    module(x).square().sum().backward()


def main_output(call):
    return call.out if isinstance(call, Forward) else call.input_grad


def spoil_one_element(call):
    if (out := main_output(call)) is not None:
        out[-1, -1, -1, -1] += 1


@on_cpu
@pytest.mark.parametrize("fastest", [0, 2, LIBRARY])
def test_fastest_plan_is_kept_after_one_trial(hardware, rig, fastest):
    rig.order, trio = [fastest], Trio(hardware, layer("conv"))
    trio.check(images())  # running statistics and counters included
    assert rig.timed == [0, 1, 2, LIBRARY] * 2
    assert rig.plans_of(trio.check, images()) == [fastest] * 2
    assert f", {[*NAMES, 'library'][fastest]}" in str(pykernels.explain(trio.ours, images()))


def test_trials_leave_no_trace(rig):
    model, x = nn.Sequential(widening_blocks(), dense_blocks()), images(7)

    def run(policy):
        module = copy.deepcopy(model)
        with selection.policy(policy), OpLog() as log:
            step(module, x.detach())
        names = [op.name() for op, _ in log.calls]
        return names, [*module.buffers(), *(p.grad for p in module.parameters())]

    state = torch.get_rng_state()
    (ops_with, tensors_with), (ops_without, tensors_without) = run("fastest"), run("first")
    assert rig.timed and ops_with == ops_without
    assert all(map(torch.equal, tensors_with, tensors_without))
    assert torch.equal(state, torch.get_rng_state())


SPOILERS = {
    "one element": (Forward, "output", spoil_one_element),
    "NaN": (Forward, "output", lambda call: call.out[0, 0, 0].fill_(torch.nan)),
    "mean": (Forward, "mean", lambda call: call.moments[ops.MEAN].zero_()),
    "variance": (Forward, "variance", lambda call: call.moments[ops.VARIANCE].mul_(1.05)),
    "crash": (Forward, "it failed: .*invalid for input", lambda call: call.out.view(7)),
    "border": (Backward, "input gradient", spoil_one_element),
    "sums": (Backward, "sum of gradients", lambda call: call.gate.affine_grad[ops.SCALE].zero_()),
    "taps": (Backward, "weight gradient", lambda c: c.weight_grad.copy_(c.weight_grad.mT.clone())),
}


@on_cpu
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_wrong_candidate_is_reported_once_and_never_used(hardware, rig, spoiler):
    kind, cause, spoil = SPOILERS[spoiler]
    rig.order = [0, 2]
    rig.spoilers[0] = lambda call: isinstance(call, kind) and spoil(call)
    trio = Trio(hardware, trained(pykernels.models.BasicBlock(8, 8)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (6, 12):
            trio.check_deep(*images(size, 6).detach().chunk(3))
        with deterministic():
            trio.check_deep(*images(6, 6).detach().chunk(3))
    (warning,) = caught
    assert re.search(f"plan 'a': in the {kind.__name__.lower()} .*{cause}", str(warning.message))
    ran = rig.plans_of(trio.check_deep, *images(6, 6).detach().chunk(3))
    assert ran[:4] == ([2, 2, 0, 0] if kind is Forward else [0, 0, 2, 2])


def test_candidate_that_writes_nothing_does_not_pass_on_the_last_ones_results(rig, monkeypatch):
    run, rig.order = Forward.run, [1]
    monkeypatch.setattr(Forward, "run", lambda call, plan: plan == 1 or run(call, plan))
    with pytest.warns(UserWarning, match="plan 'b'.* by nan"):
        layer("conv")(images())


def test_plan_found_wrong_on_one_layer_leaves_the_layers_that_had_it(rig):
    first, second = layer("conv"), ConvBNReLU2d(8, 4, 1)
    first(images())
    rig.spoilers[0] = spoil_one_element
    with pytest.warns(UserWarning, match="plan 'a'"):
        second(images())
    assert 0 not in rig.plans_of(first, images())


def test_no_result_is_given_if_every_plan_is_wrong(rig):
    rig.spoilers = dict.fromkeys((0, 1, 2, LIBRARY), spoil_one_element)
    module = layer("conv")
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="no plan that agrees"):
        module(images())
    assert module[1].num_batches_tracked == 0


def test_a_fault_of_the_gpu_is_blamed_on_one_plan(rig):
    def fault(call):
        raise torch.AcceleratorError("an illegal memory access")

    rig.spoilers[0] = fault
    with pytest.raises(torch.AcceleratorError, match="trying the plan 'a'"):
        layer("conv")(images())
    assert not choice._wrong


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_verdicts_do_not_depend_on_the_first_batch(rig, value):
    rig.order, rig.spoilers[0] = [0, 1], lambda call: main_output(call).zero_()
    module = layer("conv")
    with pytest.warns(UserWarning, match="plan 'a'") as caught:
        step(module, images() * 0 + value)
    assert len(caught) == 2  # forward and backward
    assert rig.plans_of(step, module, images()) == [1, 1]


def test_varying_image_sizes_cause_few_trials_and_fill_no_memory(rig, monkeypatch):
    monkeypatch.setattr(choice, "_MOST_SHAPES", 8)
    module, sizes = layer("conv"), [(h, w) for h in range(8, 16) for w in range(8, 16)]
    for size in sizes * 2:
        module(torch.randn(2, 8, *size))
    assert len(rig.timed) == 2 * 4  # from 128 to 450 pixels
    assert len(choice._by_shape) == 8


def test_trial_needs_few_times_the_memory_of_its_call(rig, monkeypatch):
    monkeypatch.setattr(expected, "_CHUNK_ELEMENTS", 1)
    module, x = layer("conv"), images(16, 64)
    with torch.no_grad():
        first, later = cpu_peak(lambda: module(x)), cpu_peak(lambda: module(x))
    assert later < first < later + 4 * x.nbytes


def test_lack_of_memory_is_no_fault_and_is_not_met_again(rig, monkeypatch):
    rig.order, rig.spoilers[1] = [1, 2], mock.Mock(side_effect=torch.OutOfMemoryError)
    assert rig.plans_of(layer("conv"), images())[-1] == 2
    monkeypatch.setattr(choice, "Trial", trial := mock.Mock(side_effect=torch.OutOfMemoryError))
    assert [rig.plans_of(layer("conv"), images(12)) for _ in range(2)] == [[0], [0]]
    assert trial.call_count == 1


@pytest.mark.parametrize(
    "mode", [deterministic, lambda: torch.backends.cudnn.flags(enabled=True, deterministic=True)]
)
def test_deterministic_mode_takes_the_first_right_plan_whatever_was_timed(rig, mode):
    rig.order, module = [2], layer("conv")
    module(images())
    rig.timed.clear()
    rig.spoilers[0] = spoil_one_element
    with mode(), pytest.warns(UserWarning, match="plan 'a'"):
        assert rig.plans_of(module, images()) == [0, 1, 1]  # two checks, and the call
    assert not rig.timed


def test_capture_runs_no_trial_and_uses_an_earlier_one(rig):
    rig.order, module = [2], layer("conv")
    capture = mock.patch.object(choice, "_is_capturing", lambda x: True)
    with capture:
        assert rig.plans_of(module, images()) == [0]
    assert rig.plans_of(module, images())[-1] == 2
    with capture:
        assert rig.plans_of(module, images()) + rig.plans_of(module, images(7)) == [2, 2]


def test_threads_share_one_trial(rig):
    rig.order, module, x = [1], layer("conv").eval(), images()
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(module, [x] * 8))
    assert len(rig.timed) == 4
    torch.testing.assert_close(outputs, [twin(module)(x)] * 8)


def test_policy_ours_and_widening_leave_the_library_out_while_a_candidate_is_right(rig):
    rig.order, module, block = [LIBRARY, 1], layer("conv"), trained(Bottleneck(8, 2))
    step(block, images(8))
    assert rig.plans_of(block, images(8)) == [LIBRARY, LIBRARY, 1, 1]
    with selection.policy("ours"):
        assert LIBRARY not in rig.plans_of(module, images())
        rig.spoilers = dict.fromkeys((0, 1, 2), spoil_one_element)
        with pytest.warns(UserWarning):
            assert rig.plans_of(module, images(12))[-1] == LIBRARY
    with pytest.raises(ValueError, match="fastest, ours, first"), selection.policy("best"):
        pass


@on_cpu
@pytest.mark.parametrize("fused", [False, True])
def test_compiled_graphs_select_when_they_run(hardware, rig, fused):
    torch.compiler.reset()
    rig.order, rig.spoilers[0] = [0, LIBRARY], spoil_one_element
    trio, compiler = Trio(hardware, layer("conv")), "aot_eager" if fused else "inductor"
    if fused:
        trio.ours = pykernels.fuse(twin(trio.ours))
    function = torch.compile(trio.ours, fullgraph=True, backend=compiler)

    def check():
        trio.check_deep(
            *images(6, 9).detach().chunk(3), run=lambda m, x: (function if m is trio.ours else m)(x)
        )

    with pytest.warns(UserWarning, match="plan 'a'"):
        check()
    assert set(rig.plans_of(check)) == {LIBRARY}


@on_cpu
def test_compiled_graphs_follow_a_later_ban_on_tf32(hardware, rig):
    torch.compiler.reset()
    function = torch.compile(layer("conv"), fullgraph=True, backend="aot_eager")
    step(function, images())
    assert rig.plans_of(step, function, images()) == [0, 0]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert rig.plans_of(step, function, images()) == [LIBRARY, LIBRARY]


@simulated
@pytest.mark.parametrize("fastest", [1, LIBRARY])
def test_cuda_candidates_train_and_infer_with_packed_weights(backend, real_rig, fastest):
    real_rig.order, real_rig.spoilers[0] = [0, fastest], spoil_one_element
    trio, x = Trio(backend, layer("conv")), images()
    with pytest.warns(UserWarning, match="will not use") as caught:
        trio.check(x, autocast=torch.bfloat16)
    assert len(caught) == 2
    folded, x = pykernels.fold(trio.ours.bfloat16()), x.detach().bfloat16()
    torch.testing.assert_close(folded(x), twin(trio.ours).eval()(x), atol=0.05, rtol=0.02)
    with OpLog() as log:
        assert real_rig.plans_of(folded, x) == [fastest]
    assert all(arguments[4] is not None for arguments in log.arguments("pykernels::conv"))


def calls_of(case, dtype, device, layout, gate):
    batch, in_channels, out_channels, height, width, window = case
    sizes = (batch, out_channels, *window.output_size(height, width))

    def inputs():
        return make((batch, in_channels, height, width), dtype, device, layout)

    def outputs():
        return make(sizes, dtype, device, layout)

    weight = torch.randn(out_channels, in_channels, *window.kernel, device=device)
    operand = Operand(inputs(), make_table(in_channels, device, layout), True)
    table, packed = make_table(out_channels, device, layout), ops.pack(operand.x, weight, window)
    yield Forward(operand, weight, window, table[:2], None, None, False, None, outputs())
    yield Forward(Operand(operand.x), weight, window, None, table, outputs(), True, packed, None)
    gradient, gate = Gradient(outputs(), outputs(), table), make_gate(gate, inputs)
    yield Backward(gradient, operand, weight, window, gate, inputs(), weight.clone())


@dtypes
@pytest.mark.parametrize("backend", ["cpu", "simulator", "cuda"], indirect=True)
def test_right_plans_pass_their_trials(backend, dtype):
    names = ["1x1-stride-2", "3x3-overpadded", "oblong", "one-channel"]
    for name, layout, gate in zip(names, ["sliced", "last"] * 2, GATES, strict=True):
        for call in calls_of(CONVS[name], dtype, backend.device, layout, gate):
            trial, plans = Trial(call), [*range(len(call.candidates())), LIBRARY]
            assert [trial.fault(plan) for plan in plans] == [None] * len(plans), name


@on_gpu
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make_model", [small_resnet, small_densenet])
def test_models_are_right_on_the_plans_that_a_gpu_times(hardware, make_model, autocast):
    Trio(hardware, make_model()).check_deep(*torch.randn(3, 16, 3, 64, 64), autocast=autocast)
    assert choice._winners


@on_gpu
@pytest.mark.parametrize("is_warm", [True, False])
def test_gpu_waits_for_no_trial_under_capture_or_after_the_first(hardware, is_warm):
    model, x = small_resnet().cuda(), torch.randn(8, 3, 64, 64, device="cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), nullcontext() if is_warm else selection.policy("first"):
        step(model, x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            step(model, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    model.zero_grad()
    trials = len(choice._winners)
    with torch.cuda.graph(graph, stream=stream):
        step(model, x)
    graph.replay()
    assert (model.bn1.num_batches_tracked, len(choice._winners)) == (3, trials)


def test_gpu_timer_gives_the_shortest_run_between_events(monkeypatch):
    clock, durations = [0], iter([5, 2, 3])

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = mock.Mock()

        def record(self):
            self.milliseconds = clock[-1]

        def elapsed_time(self, end):
            return end.milliseconds - self.milliseconds

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: clock.append(1))
    call = mock.Mock(run=lambda plan: clock.append(clock[-1] + next(durations)))
    assert choice.TIMERS["cuda"](call, 0) == 0.002
