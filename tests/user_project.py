"""A fixture with the files of a user's project."""

import pytest

FACTORY = """
import timm
import torch.nn.utils.prune
from sibling import CLASSES
from tests.images import PREPROCESS, create_small_cnn

transforms = {"val": PREPROCESS}

def make_transform():
    return PREPROCESS

def build():
    torch.manual_seed(0)
    return create_small_cnn(CLASSES).train()

def with_preprocessing():
    return build(), PREPROCESS

def loaded():
    model = build()
    model.load_state_dict(torch.load("w.pt"))
    return model

def half_loaded():
    model = loaded()
    model[4] = torch.nn.Linear(16, 5)
    return model

def pruned():
    model = build()
    torch.nn.utils.prune.identity(model[4], "weight")
    return model

def traced():
    return torch.jit.trace(loaded(), torch.zeros(1, 3, 32, 32))

def function():
    model = build()
    return lambda batch: model(batch)

def transformer():
    return timm.create_model("test_vit")

instance = build()
loaded_instance = build()
loaded_instance.load_state_dict(torch.load("w.pt"))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working directory with the model's code in my_net.py."""
    (tmp_path / "my_net.py").write_text(FACTORY)
    (tmp_path / "sibling.py").write_text("CLASSES = 2")
    monkeypatch.chdir(tmp_path)
    return tmp_path
