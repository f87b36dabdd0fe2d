from collections.abc import Callable, Sequence
from typing import Any

longest_step: int
most_pool_taps: int
compiler: str
cuda_architectures: str

class DType:
    float32: DType
    bfloat16: DType
    float16: DType

class Captured:
    def addresses(self) -> list[int]: ...

class Program:
    def __init__(self, steps: Sequence[tuple[Captured, Sequence[tuple[int, int]]]], /) -> None: ...
    def run(self, bases: Sequence[int], /) -> None: ...

def contents_of(holders: list[Any], addresses: Sequence[int], /) -> tuple[list[Any], bytes]: ...
def still_hold(holders: list[Any], contents: list[Any], addresses: bytes, /) -> bool: ...
def capture(op: Callable[[], object], /) -> Captured | None: ...
def prefer_huge_pages(address: int, bytes: int, /) -> None: ...
def instruction_sets() -> list[str]: ...
def load_backend(for_cuda: bool, path: str, /) -> None: ...
def conv_plans(
    cuda_device: int,
    dtype: DType,
    x: Sequence[int],
    weight: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] | None,
    groups: int,
    input_grad: bool,
    weight_grad: bool,
    /,
) -> list[str]: ...
