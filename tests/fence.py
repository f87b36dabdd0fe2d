"""Runs our ops on copies of their tensors that lie against pages which nothing may touch.

Unlike a sanitizer, this needs no special build, and it sees masked vector instructions too.
"""

import ctypes
import mmap

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_mprotect = ctypes.CDLL(None).mprotect
_mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_NAN_BYTE = 0xFF  # in every floating-point type


def fenced_bytes(count, at_end):
    """A page-sized multiple of bytes between two fences, and the `count` that touch one of them."""
    page = mmap.PAGESIZE
    size = -(-count // page) * page
    memory = mmap.mmap(-1, size + 2 * page, mmap.MAP_PRIVATE)
    room = torch.frombuffer(memory, dtype=torch.uint8, offset=page, count=size)
    for fence in (room.data_ptr() - page, room.data_ptr() + size):
        assert _mprotect(fence, page, 0) == 0
    offset = page + (size - count) * at_end
    return room, torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=count)


class _Copy:
    """A tensor with the same strides, among NaNs."""

    def __init__(self, tensor, at_end):
        span = 1 + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        count = span * tensor.element_size()
        if tensor.is_cuda:  # has no fences, but a write next to it still shows
            self.room = tensor.new_empty(count + 1024, dtype=torch.uint8)
            own = self.room[512:-512] if tensor.dtype != torch.uint8 else self.room[:count]
        else:
            self.room, own = fenced_bytes(count, at_end)
        self.room.fill_(_NAN_BYTE)
        self.original, self.is_written = tensor, False
        self.tensor = own.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        self.restore()
        self.before = self.room.clone()

    def restore(self):
        distinct = tuple(slice(None if step else 1) for step in self.tensor.stride())
        self.tensor[distinct] = self.original[distinct]


class Fenced(TorchDispatchMode):
    """Checks of each op that it keeps within its tensors, writes only to its outputs, and gives
    the same bits twice. Only the ops run on `threads`, so that an oracle stays quick."""

    def __init__(self, rng, threads):
        super().__init__()
        self.rng, self.threads = rng, threads

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "pykernels":
            return func(*args, **(kwargs or {}))
        arguments, copies = arguments_by_name(func, args, kwargs), {}
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                # Kernels look out for one tensor in two roles.
                key = (value.data_ptr(), value.dtype, value.shape, value.stride())
                if key not in copies:
                    copies[key] = name, _Copy(value, at_end=self.rng.random() < 0.6)
                copy = copies[key][1]
                copy.is_written |= name in outputs_of(func)
                arguments[name] = copy.tensor

        result = self._run(func, arguments)
        written = [
            (name, copy, copy.room.clone(), copy.tensor.clone())
            for name, copy in copies.values()
            if copy.is_written
        ]
        if self.threads > 1:
            for _, copy, _, _ in written:
                copy.restore()
            self._run(func, arguments)
        for name, copy, first, _ in written:
            assert torch.equal(copy.room, first), f"{func}: {name} differs between two runs"
            copy.restore()
        for name, copy in copies.values():
            assert torch.equal(copy.room, copy.before), f"{func}: a stray write in or near {name}"
        for _, copy, _, values in written:
            copy.original.copy_(values)
        return result

    def _run(self, func, arguments):
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            return func(**arguments)
        finally:
            torch.set_num_threads(before)


def arguments_by_name(op, args, kwargs):
    names = (argument.name for argument in op._schema.arguments)
    return dict(zip(names, args, strict=False)) | (kwargs or {})


def outputs_of(op):
    return [argument.name for argument in op._schema.arguments if argument.is_write]
