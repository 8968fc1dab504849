"""A saved result names its score, and can be shared without revealing the user's directories."""

import numpy as np
import torch

import deepshap
from tests.images import create_image

SCRIPT = """
from torch import nn
from torchvision import transforms

val_transform = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
"""


def test_a_saved_file_names_its_score_and_holds_no_absolute_path(tmp_path):
    directory = tmp_path / "Private Name"
    (directory / "healthy").mkdir(parents=True)
    create_image().save(directory / "healthy/a.png")
    (script := directory / "train.py").write_text(SCRIPT)
    torch.save({"1.weight": torch.randn(2, 192), "1.bias": torch.zeros(2)}, directory / "best.pt")
    model = deepshap.load_model(
        f"{script}:build", weights=directory / "best.pt", preprocess=f"{script}:val_transform"
    )
    explanation = deepshap.explain(
        model, directory / "healthy/a.png", references=directory / "healthy"
    )
    explanation.save(tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as file:
        metadata = file["metadata"].item()  # NumPy stores it as UTF-32, so bytes cannot be searched
    for expected in ('"centred_logit"', '"healthy"', "train.py:build", "best.pt"):
        assert expected in metadata
    assert "Private Name" not in metadata and tmp_path.name not in metadata
