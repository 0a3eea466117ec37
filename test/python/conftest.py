import pytest
import torch

from autochunk._native import compiler
from autochunk._native.runtime import Program
from benchmarks.measure import tf32

pytest.register_assert_rewrite("streaming", "support")
from streaming import Link  # noqa: E402
from support import needs_gpu  # noqa: E402


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session", autouse=True)
def _own_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(scope="session", autouse=True)
def _exact():
    with tf32(False):
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="session", autouse=True)
def _poisoned_memory():
    """Fills the arena and the outputs with NaN, which shows any read before a write."""
    allocate = Program.allocate

    def poisoned(self, spec):
        tensor = allocate(self, spec)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "allocate", poisoned)
        yield


@pytest.fixture
def compilations(monkeypatch):
    """The flags of each run of the compiler during the test."""
    runs = []
    run = compiler._run_compiler

    def recording(text, flags, progress):
        runs.append(flags)
        run(text, flags, progress)

    monkeypatch.setattr(compiler, "_run_compiler", recording)
    return runs


@pytest.fixture
def link(device):
    with Link.to(device) as link:
        yield link
