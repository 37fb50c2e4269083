import pytest


@pytest.fixture
def quick(device, monkeypatch):
    """On a CPU, one round of the references: the interpreter is slow, and the kernels have tests of their own."""
    if device.type == "cpu":
        monkeypatch.setenv("MLA_KERNELS", "torch")
        monkeypatch.setattr("mla_core.bench.timer.ROUNDS", 1)
