"""Kernels run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# Streams that stand for ranks wait for each other, so each needs a hardware queue of its own.
# An H100 holds only about six processes with this many, so `make test-gpu` gives other tests 2.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

torch.set_num_threads(1)  # tests and ranks run side by side

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--newest-triton", metavar="FOLDER", help="holds another release of Triton")
    parser.addoption("--interpret-hopper", action="store_true", help="in every test of a backend")


def pytest_configure():
    import interpreter  # it imports Triton, so not before the lines above

    interpreter.quicken()
    if not torch.cuda.is_available():
        import interpreted_gluon

        interpreted_gluon.install()


def pytest_itemcollected(item):
    """Each test that would use a GPU goes to one of the runs of `make test-gpu`."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    is_host = "torch" in (given.get("where"), given.get("backend"))
    wants_device = "device" in item.fixturenames and not is_host
    if item.get_closest_marker("interpreter"):
        return
    if item.module.__name__ == "test_cli":  # its commands find a GPU by themselves
        item.add_marker("gpu_processes")
    elif item.get_closest_marker("gpu") or wants_device:
        has_streams = hasattr(item.module, "StreamWorld") or hasattr(item.module, "ThreadWorld")
        kind = "processes" if "setup" in given else "streams" if has_streams else "alone"
        item.add_marker(f"gpu_{kind}")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("interpreter") and torch.cuda.is_available():
        pytest.skip("runs only without a GPU")


@pytest.fixture(scope="session")
def device():
    """Where Triton kernels run."""
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def _torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    return torch.device("cpu")


@pytest.fixture(params=["torch", "triton"])
def where(request, device, monkeypatch):
    """The device on which each implementation runs."""
    return _torch_back_end(monkeypatch) if request.param == "torch" else device


@pytest.fixture
def hopper(device, monkeypatch):
    """The Hopper kernels, on such a GPU or on the model of one."""
    import machine
    from cases import Backend

    from epmoe.compute import MAIN_LOOPS

    if device.type == "cpu":
        machine.chance.seed(0)
        monkeypatch.setattr(MAIN_LOOPS["hopper"], "obstacle", lambda *_: None)
    elif torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper GPU")
    return Backend(device, "hopper")


@pytest.fixture(params=["torch", "portable", "hopper"])
def backend(request, device, monkeypatch):
    """The same, with each main loop that this machine can run."""
    from cases import Backend  # it defines the kernels, so not before the lines above

    if request.param == "torch":
        return Backend(_torch_back_end(monkeypatch), None)
    if request.param == "portable":
        return Backend(device, "portable")
    if device.type == "cpu" and not request.config.getoption("--interpret-hopper"):
        pytest.skip("needs a GPU, or --interpret-hopper")
    return request.getfixturevalue("hopper")


@pytest.fixture(autouse=True)
def _free_gpu_memory():
    """Other workers, and the ranks that tests start, need what this process has cached."""
    yield
    torch.cuda.empty_cache()
