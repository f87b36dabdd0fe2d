"""Spoils each argument of each op in turn. test_errors.py looks at the wording of the errors."""

import functools
import random
from contextlib import suppress

import pytest
import torch

from pykernels import ops
from tests.conftest import Backend
from tests.draws import Draw
from tests.fence import Fenced, arguments_by_name, outputs_of
from tests.stock import OpLog, widening_blocks
from tests.test_properties import PROPERTIES

OPS = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("pykernels::")]
every_op = pytest.mark.parametrize("name", sorted(OPS), ids=lambda name: name.split("::")[1])


@functools.cache
def right_calls():
    """For each op, calls that between them give every argument."""
    with OpLog() as log:
        for check, count in PROPERTIES.items():
            for seed in range(min(count, 10)):
                check(Draw(Backend("cpu", "cpu"), seed), 1 / 30)
        blocks = widening_blocks()
        for conv in (blocks[0], blocks[-1].conv3):
            conv.bias = torch.nn.Parameter(torch.ones(conv.out_channels))
        for training in (True, False):
            blocks.train(training)(torch.randn(2, 8, 9, 9)).sum().backward()
    calls, given = {name: [] for name in OPS}, set()
    for op, args in log.calls:
        arguments = arguments_by_name(op, args, None)
        names = {(op, name) for name, value in arguments.items() if value is not None}
        if op.name() in calls and not names <= given:
            given |= names
            calls[op.name()].append((op, arguments))
    return calls


def each_argument(name, device, kind):
    for op, arguments in right_calls()[name]:
        arguments = {key: copied(value, device) for key, value in arguments.items()}
        for key, value in arguments.items():
            if isinstance(value, kind) and not isinstance(value, bool):
                yield op, arguments, key


def copied(value, device=None):
    if not isinstance(value, torch.Tensor):
        return value
    options = {"dtype": value.dtype, "device": device or value.device}
    return torch.empty_strided(value.shape, value.stride(), **options).copy_(value.detach())


def with_storage_of(x, share):
    """FSDP, for one, frees the storage under a tensor."""
    x = copied(x.new_empty(x.shape) if 0 in x.stride() else x)
    x.untyped_storage().resize_(int(x.untyped_storage().nbytes() * share))
    return x


def resized(x, dim, change):
    shape = list(x.shape)
    shape[dim] += change
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).zero_()


NEVER_RIGHT = {
    "float64": torch.Tensor.double,
    "int32": torch.Tensor.int,
    "sparse": torch.Tensor.to_sparse,
    "one more dimension": lambda x: x[None],
    "no dimensions": lambda x: x.new_zeros([] if x.dim() else [1]),
    "no elements": lambda x: x.new_zeros([0, *x.shape[1:]]),
    "a longer first dimension": lambda x: resized(x, 0, 1) if x.dim() else x[None],
    "a longer second dimension": lambda x: resized(x, 1, 2) if x.dim() > 1 else x[None],
    "no storage": lambda x: with_storage_of(x, 0),
    "half its storage": lambda x: with_storage_of(x, 0.5),
}
# Nothing else in these calls could disagree, and pack does not read x.
HARMLESS = {
    "pykernels::moments": {"x with a longer first dimension"},
    "pykernels::pack": {
        *(f"{key} with a longer first dimension" for key in ("x", "weight")),
        *(f"x with {fault}" for fault in ("no elements", "no storage", "half its storage")),
    },
}

# These leave some calls right.
DOUBTFUL = [
    lambda x: None,
    lambda x: x.half() if x.dtype == torch.float32 else x.float(),
    lambda x: x.contiguous(),
    lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.dim() > 1 else x,
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: x.new_zeros([]).expand(x.shape),
    lambda x: x.new_zeros(sum(x.shape) + 1).as_strided(x.shape, [1] * x.dim()),
    lambda x: resized(x, -1, 1) if x.dim() else x,
    lambda x: resized(x, -1, -1) if x.dim() and x.shape[-1] > 1 else x,
    lambda x: copied(x).fill_(255),
]
EXTREMES = [-(2**63), -1, 0, 3, 2**20, 2**31, 2**32 + 1, 2**63 - 1]


def is_refused(op, arguments, **changes):
    tensors = [value for value in arguments.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    try:
        op(**arguments | changes)
    except RuntimeError:
        torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)
        return True
    return False


@every_op
def test_the_draws_give_every_tensor_of_every_op(name):
    given = {key for _, _, key in each_argument(name, "cpu", torch.Tensor)}
    schema = getattr(torch.ops.pykernels, name.split("::")[1]).default._schema
    assert given == {part.name for part in schema.arguments if "Tensor" in str(part.type)}


@every_op
def test_a_wrong_tensor_is_refused_before_anything_is_written(hardware, name):
    accepted = {
        f"{key} with {fault}"
        for op, arguments, key in each_argument(name, hardware.device, torch.Tensor)
        for fault, spoil in NEVER_RIGHT.items()
        if not is_refused(op, arguments, **{key: spoil(arguments[key])})
    }
    assert accepted <= HARMLESS.get(name, set())


@every_op
def test_a_doubtful_argument_is_refused_or_does_no_harm(hardware, name):
    def attempt(op, arguments, **changes):
        with suppress(RuntimeError), Fenced(random.Random(key), 1):
            op(**arguments | changes)

    for op, arguments, key in each_argument(name, hardware.device, torch.Tensor):
        for spoil in DOUBTFUL:
            attempt(op, arguments, **{key: spoil(arguments[key])})
    for op, arguments, key in each_argument(name, hardware.device, (int, float)):
        for value in EXTREMES + [torch.nan, torch.inf] * isinstance(arguments[key], float):
            attempt(op, arguments, **{key: value})
    for op, arguments, key in each_argument(name, hardware.device, list):
        for value in ([], [1], [1, 1, 1], *([one, 1] for one in EXTREMES)):
            attempt(op, arguments, **{key: value})
        for value in EXTREMES:
            attempt(op, arguments, **{key: [value, value]})


@every_op
def test_an_output_that_is_expanded_is_refused(hardware, name):
    for op, arguments, key in each_argument(name, hardware.device, torch.Tensor):
        if key in outputs_of(op) and (out := arguments[key]).numel() > 1:
            assert is_refused(op, arguments, **{key: out.new_zeros([]).expand(out.shape)}), key


def test_a_window_cannot_write_over_what_it_reads(hardware):
    x = ops.in_layout(torch.randn(2, 4, 5, 5, device=hardware.device))
    weight, same = torch.randn(4, 4, 3, 3, device=hardware.device), ((1, 1), (1, 1))
    window = ops.Window((3, 3), *same)
    for call in (
        lambda: ops.conv(ops.Operand(x), weight, window, x),
        lambda: ops.conv_grad(
            ops.Gradient(x), ops.Operand(x.clone()), weight, window, ops.Gate(), x, None
        ),
        lambda: torch.ops.pykernels.pool(x, None, False, (3, 3), *same, False, None, x),
        lambda: torch.ops.pykernels.transpose(x, x.as_strided(x.shape, (100, 25, 5, 1))),
    ):
        with pytest.raises(RuntimeError, match="shares its memory"):
            call()
