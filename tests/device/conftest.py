import pytest
import torch
from device.simulated import SimulatedDevice


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    """A GPU's node often has no network."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def simulated():
    """The simulated device, for a test that counts operators or injects a fault."""
    if torch.cuda.is_available():
        pytest.skip("needs the simulated device; set CUDA_VISIBLE_DEVICES to nothing")
    with SimulatedDevice() as device:
        yield device


@pytest.fixture
def device(request):
    """Trials run on the real GPU if there is one, and this is None. Else it is `simulated`."""
    return None if torch.cuda.is_available() else request.getfixturevalue("simulated")
