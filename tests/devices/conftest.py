import pytest

from tests.devices.simulated import Device


@pytest.fixture
def device(monkeypatch):
    simulated = Device(monkeypatch)
    yield simulated
    assert not simulated.faults
