"""Tests run the kernels: on the GPU where there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it when a kernel is defined.


def pytest_configure(config):
    from ci import interpreter

    interpreter.speed_up()
    config.addinivalue_line("markers", "gpu: needs a GPU")
    config.addinivalue_line("markers", "hopper: needs an SM90 GPU")
    config.addinivalue_line("markers", "slow: an engine run or the compile matrix; `.ci/run` adds these")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not is_hopper():
        pytest.skip("needs an SM90 GPU")


def is_hopper():
    return torch.cuda.is_available() and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture(params=["auto", "portable"] if is_hopper() else ["auto"])
def kernels(request, monkeypatch):
    """Runs a test once for each family of kernels that this machine has."""
    monkeypatch.setenv("MLA_KERNELS", request.param)
    return request.param


@pytest.fixture
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["auto", "torch"])
def kernel_and_reference(request, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", request.param)


@pytest.fixture
def workers(monkeypatch):
    """Call it with a number to plan as a device with that many processors would, and so force other cuts."""
    from mla_core.runtime import devices

    describe = devices.describe
    return lambda count: monkeypatch.setattr(devices, "describe", lambda on: describe(on)._replace(processors=count))
