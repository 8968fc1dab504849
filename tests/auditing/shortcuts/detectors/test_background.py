import numpy as np
import pytest
import torch

from tests.auditing.shortcuts.synthetic import (
    ODD_NAMES,
    SIDE,
    Model,
    create_images,
    fit_model,
    search_model,
)

OBJECT = torch.zeros(SIDE, SIDE)
OBJECT[5:-5, 5:-5] = 1
STRIPES = 0.2 * (torch.arange(SIDE) // 2 % 2 - 0.5) * (1 - OBJECT)


def measure_darkness(x):
    return (0.1 - x).relu().mean((1, 2, 3))


@pytest.mark.parametrize("mask", [None, OBJECT])
def test_a_textured_surrounding_is_one_finding(mask):
    images = create_images()
    phases = torch.randn(12, 1, 1, 1, generator=torch.Generator().manual_seed(0)).sign()
    images[1::2] += phases * STRIPES
    model = fit_model(images, lambda x: (x.diff(dim=3).abs() * (1 - OBJECT[:, 1:])).mean((1, 2, 3)))
    findings = search_model(model, images, mask=mask)
    (finding,) = findings
    assert (finding.kind, sorted(finding.images)) == (
        "border" if mask is None else "background",
        ODD_NAMES,
    )
    assert finding.strength == pytest.approx(1, abs=0.2)
    assert (findings.get_measures()["background_strength"] is None) == (mask is None)


def test_a_flat_background_is_removed_in_its_own_shape():
    images, generator = create_images(), torch.Generator().manual_seed(0)
    grid = torch.stack(torch.meshgrid(*[torch.arange(SIDE)] * 2, indexing="ij"))
    centres = torch.randint(12, 28, (12, 2, 1, 1), generator=generator)
    is_object = ((grid - centres).square().sum(1, keepdim=True) < 13**2).float()
    images[1::2] *= is_object
    (finding,) = search_model(fit_model(images, measure_darkness), images)
    assert (finding.kind, finding.title) == ("border", "a flat black area at the edge")
    restored = finding.intervention.remove(images[1], np.random.default_rng(0))
    assert measure_darkness(restored[None]) == 0
    is_unchanged = (restored == images[1]).all(0)
    assert is_unchanged.sum() > 0.75 * is_object[0].sum()


def test_letterbox_bars_are_not_reported_again_for_the_other_classes():
    images = create_images(36)
    images[1::3, :, :6], images[1::3, :, -6:] = 0, 0
    images[2::3, 0] += 0.1

    def compute_logits(x):
        redness = (x[:, 0] - x[:, 1]).mean((1, 2))
        return torch.stack([0 * redness, 300 * measure_darkness(x) - 4, 80 * redness - 4], 1)

    model = Model(compute_logits, head=lambda logits: logits)
    findings = search_model(model, images, labels=["plain", "bars", "red"], true_classes=None)
    assert sorted((f.kind, f.label) for f in findings) == [("border", "bars"), ("colour", "red")]
