from dataclasses import dataclass

import pytest
import torch

from pykernels import _C, backends, convolution, coverage, selection
from tests import simulator


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    @property
    def has_tensor_cores(self):
        return self.name in ("simulator", "cuda")


@pytest.fixture(autouse=True)
def fixed_random_state():
    """Not called `seed`: a test's parameter of that name would replace it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def first_plans():
    """On a GPU, selection would hand a wrong or slow kernel's test to cuDNN."""
    with selection.policy("first"):
        yield


@pytest.fixture(autouse=True)
def small_linear_layers(monkeypatch):
    """The tests' layers are too small to be run as convolutions otherwise."""
    monkeypatch.setattr(coverage, "LEAST_LINEAR_WORK", 0)


@pytest.fixture(scope="session")
def simulator_library():
    if missing := simulator.missing_tools():
        pytest.skip(missing)
    library = simulator.build_backend()
    device = simulator.Simulator(library)
    device.capability = simulator.H100.capability
    device.shared_memory_limit = simulator.H100.shared_memory_limit
    return library


@pytest.fixture
def gpu(backend, simulator_library):
    """A simulated sm_86 so small that small problems get the plans of large ones."""
    device = simulator.Simulator(simulator_library)
    before = {name: getattr(device, name) for name in simulator.SETTINGS}
    device.multiprocessors, device.shared_memory_limit, device.capability = 1, 99 << 10, 86
    device.reset_counters()
    yield device
    for name, value in before.items():
        setattr(device, name, value)


def pytest_addoption(parser):
    parser.addoption("--generic-library", help="a backend that stands in for the generic one")


def pytest_collection_modifyitems(items):
    """Marks the tests that need a GPU, so that `-m gpu` selects them."""
    for item in items:
        if getattr(item, "callspec", None) and "cuda" in item.callspec.params.values():
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))


def is_native_to_cuda(x, weight, window, is_native=convolution.is_native):
    return (window.groups, window.dilation) == (1, (1, 1)) and is_native(x, weight, window)


def activate(request):
    name, default = request.param, backends.instruction_set()
    if name == "simulator":
        # CPU tensors go to the CUDA backend's own host code, and its kernels to the simulator.
        _C.load_backend(False, str(request.getfixturevalue("simulator_library")))
        request.getfixturevalue("monkeypatch").setattr(convolution, "is_native", is_native_to_cuda)
    elif name == "cuda":
        assert backends.cuda_problem(0) is None
    elif name != "cpu":
        if name not in backends.INSTRUCTION_SETS:
            pytest.skip(f"this processor has no {name}")
        backends.use_instruction_set(name)
        if name == "generic" and (library := request.config.getoption("generic_library")):
            _C.load_backend(False, library)
    yield Backend(name, "cuda" if name == "cuda" else "cpu")
    backends.use_instruction_set(default)


@pytest.fixture(params=["avx512", "avx2", "generic", "simulator", "cuda"])
def backend(request):
    """Every set of kernels in turn."""
    yield from activate(request)


@pytest.fixture(params=["cpu", "cuda"])
def hardware(request):
    """For tests too large for the simulator, or that are about Python and not about kernels."""
    yield from activate(request)


@pytest.fixture
def threads():
    """Gives torch.set_num_threads, and undoes it."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
