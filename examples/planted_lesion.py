"""Train a small 3-d network to find a bright spot in a brain scan, and explain its prediction.

The scan is one of nibabel's samples. The figure is written to planted_lesion.png.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel
import torch
from nibabel.testing import data_path
from torch import Tensor, nn

import deepshap

SCAN = nibabel.load(data_path / "anatomical.nii")
WHITE = 16_000
BRAIN = torch.from_numpy(SCAN.get_fdata() / WHITE).float().clamp(0, 1)
VOXELS = torch.stack(torch.meshgrid(*map(torch.arange, BRAIN.shape), indexing="ij"), -1)
LESION = (22, 12, 15)


def add_lesion(centre: Tensor) -> Tensor:
    return BRAIN + 0.7 * torch.exp(-(VOXELS - centre).square().sum(-1) / 8)


def train_model() -> nn.Module:
    torch.manual_seed(0)
    features = [nn.Conv3d(1, 8, 5, stride=2), nn.ReLU(), nn.AdaptiveMaxPool3d(1), nn.Flatten()]
    model = nn.Sequential(*features, nn.Linear(8, 2))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        centres = 4 + torch.rand(2, 3) * (torch.tensor(BRAIN.shape) - 8)
        scans = torch.stack([BRAIN, BRAIN, *map(add_lesion, centres)])[:, None]
        loss = nn.functional.cross_entropy(model(scans - 0.5), torch.tensor([0, 0, 1, 1]))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return model


def explain_lesion() -> deepshap.Explanation:
    with TemporaryDirectory() as directory:
        path = Path(directory, "brain.nii.gz")
        voxels = add_lesion(torch.tensor(LESION)) * WHITE
        nibabel.save(nibabel.Nifti1Image(voxels.numpy(), SCAN.affine), path)
        return deepshap.explain(
            train_model(),
            path,
            preprocess=lambda scan: scan - 0.5,
            white=WHITE,
            labels=["healthy", "lesion"],
            returns="logits",
        )


if __name__ == "__main__":
    explanation = explain_lesion()
    deepshap.plot.sheet(explanation).save("planted_lesion.png")
