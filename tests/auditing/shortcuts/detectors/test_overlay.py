import numpy as np
import pytest
import torch
from torch import nn

from tests.auditing.shortcuts.synthetic import SIDE, create_images, search_model

COUNT = 80
CLEAN = create_images(COUNT)
STENCIL = torch.zeros(SIDE, SIDE)
GLYPHS = torch.rand(4, 14, generator=torch.Generator().manual_seed(0)) > 0.5
STENCIL[16:24, 6:34] = GLYPHS.repeat_interleave(2, 0).repeat_interleave(2, 1)


def add_text(images):
    return images.lerp(torch.ones(()), 0.4 * STENCIL)


class NearestImage(nn.Module):
    """Has one class per image. The text shifts a third of its predictions to the next class."""

    def __init__(self, text_weight):
        super().__init__()
        self.keys = nn.functional.normalize((CLEAN - 0.5)[..., :12, :].flatten(1))
        self.kernel = (STENCIL - STENCIL.roll(10, 0)) / STENCIL.sum()
        self.weights = text_weight * (torch.arange(COUNT) % 3 == 0)

    def forward(self, x):
        scores = (x - 0.5)[..., :12, :].flatten(1) @ self.keys.T
        text = ((x.mean(1) * self.kernel).sum((1, 2))[:, None] - 0.08).relu()
        return scores + text * self.weights * scores.roll(1, 1)


def search_text(model):
    images = torch.cat([add_text(CLEAN[: COUNT // 2]), CLEAN[COUNT // 2 :]])
    return search_model(model, images, labels=None, true_classes=list(range(COUNT)))


def test_faint_text_in_all_classes_is_tested_by_its_effect_on_accuracy():
    model = NearestImage(text_weight=20)
    findings = search_text(model)
    (mark,) = findings
    assert (mark.label, mark.title) == (None, "a translucent mark (centre, white)")
    assert sorted(map(int, mark.images)) == list(range(COUNT // 2))
    expected = (model(add_text(CLEAN)).argmax(1) == torch.arange(COUNT)).float().mean().item()
    assert 0.6 < expected < 0.8
    assert mark.strength == pytest.approx(1 - expected, abs=0.08)
    assert findings.get_measures()["counterfactual_accuracy"] == pytest.approx(expected, abs=0.05)

    rng, image = np.random.default_rng(0), CLEAN[0]
    text_size = (add_text(image) - image).norm()
    assert (mark.intervention.apply(image, rng) - add_text(image)).norm() < 0.3 * text_size
    assert (mark.intervention.remove(add_text(image), rng) - image).norm() < 0.4 * text_size
    assert torch.equal(mark.intervention.remove(image, rng), image)


def test_text_that_the_model_ignores_is_dismissed_and_small_classes_give_no_verdict():
    findings = search_text(NearestImage(text_weight=0))
    assert not findings and [finding.label for finding in findings.dismissed] == [None]
    assert findings.get_measures()["strength"] is None
