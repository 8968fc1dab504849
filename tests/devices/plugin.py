"""Runs tests that were written for the CPU with their models on `--device`.

Each model gets its inputs there, and whatever it reads from the CPU is moved as it is used. So to
deepshap the model is on the device, while the tests' own data and expected values stay as they are.
"""

import pytest
import torch
from hypothesis import settings
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from deepshap.runtime.array_adapter import ArrayModel
from deepshap.runtime.runner import ModelRunner
from tests.devices import simulated


def pytest_addoption(parser):
    parser.addoption("--device", default=simulated.NAME, help="such as cuda or mps")


def pytest_configure(config):
    if config.getoption("device") == simulated.NAME:
        simulated.register_device()
    config.addinivalue_line("markers", "moves_its_models: the test uses the device by itself")


def pytest_sessionstart():
    """Properties get few examples here, since the simulated device is slow."""
    settings.register_profile("device", settings(), max_examples=3)
    settings.load_profile("device")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("device"), 0)


class OnDevice(TorchFunctionMode):
    """Moves whatever meets a tensor of the device."""

    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        if func in (Tensor.numpy, Tensor.__array__):
            args = args[0].cpu(), *args[1:]
        elif any(isinstance(leaf, Tensor) and leaf.device == self._device for leaf in leaves):
            args, kwargs = tree_map_only(Tensor, lambda t: t.to(self._device), (args, kwargs))
        return func(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def models_on_the_device(request, device, monkeypatch):
    if request.node.get_closest_marker("moves_its_models"):
        return
    original_copy, original_run = ModelRunner.copy_to_model, ModelRunner.call_model

    def stays_on_cpu(runner):  # no mode reaches into scripted code, and arrays have no device
        scripted = any(isinstance(m, torch.jit.ScriptModule) for m in runner.module.modules())
        return scripted or isinstance(runner.model, ArrayModel)

    def copy_to_device(runner, batch):
        placed = original_copy(runner, batch)
        return placed if stays_on_cpu(runner) else tuple(part.to(device) for part in placed)

    def run_on_device(runner, batch):
        with OnDevice(device):
            return original_run(runner, batch)

    monkeypatch.setattr(ModelRunner, "copy_to_model", copy_to_device)
    monkeypatch.setattr(ModelRunner, "call_model", run_on_device)
