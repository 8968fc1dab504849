import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision import transforms

from deepshap.auditing.data.annotation_matching import match_annotations
from deepshap.auditing.data.sources import open_data
from deepshap.auditing.model_context import ModelContext
from deepshap.auditing.shortcuts.detectors.user_probe import UserProbe
from deepshap.repairing.features import ViewLoader, compute_features
from deepshap.runtime.runner import ModelRunner

TRANSFORM = transforms.Compose(
    [transforms.CenterCrop(8), transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
)


class BlackBackground(UserProbe):
    mask_field, precedes_transform = "background_mask", False

    def apply(self, image, rng, mask=None):
        return image * (1 - mask)


def crop_corner(image):
    return image.crop((0, 0, 8, 8))


def test_views_equal_the_transform_of_the_changed_file_and_unreadable_files_are_skipped(tmp_path):
    levels = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    mask = np.zeros((16, 16), np.uint8)
    mask[2:7, 6:] = 255
    for directory, array in (("images", levels), ("masks", mask)):
        (tmp_path / directory).mkdir()
        Image.fromarray(array).save(tmp_path / directory / "a.png")
    (tmp_path / "images" / "broken.png").write_bytes(b"no image")
    interventions = [BlackBackground("black"), UserProbe("crop", crop_corner)]

    with open_data(tmp_path / "images") as source:
        context = ModelContext(nn.Flatten(), source, {"preprocess": TRANSFORM})
        annotations = {"a.png": match_annotations(tmp_path / "masks", source.samples)[1][0]}
        loader = ViewLoader(context, source, annotations, interventions)
        features = compute_features(ModelRunner(nn.Flatten()), loader, source.samples)

    image, masked = Image.fromarray(levels), Image.fromarray(levels * (mask[..., None] > 0))
    views = (image, image, masked, image, crop_corner(image))
    expected = torch.stack([TRANSFORM(view).flatten() for view in views])
    assert [sample.name for sample in features.samples] == ["a.png"]
    assert features.values[0].numpy() == pytest.approx(expected.numpy(), abs=1e-4)
