import io

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance

from deepshap import DeepShapError
from deepshap.auditing.shortcuts import AuditedImages, SearchOptions, search_shortcuts
from deepshap.auditing.shortcuts.detectors.spectrum import propose_residuals
from deepshap.auditing.shortcuts.image_tensors import convert_from_pil, convert_to_pil
from deepshap.core.filters import blur_images
from tests.auditing.shortcuts.synthetic import (
    ODD_NAMES,
    SIDE,
    Model,
    create_images,
    fit_model,
    halve_image,
    prepare_model,
    search_model,
)

RADIUS = torch.linspace(-1, 1, SIDE).square()[:, None] + torch.linspace(-1, 1, SIDE).square()


def measure_detail(x):
    return x.diff(dim=3).abs().mean((1, 2, 3))


def measure_colour_detail(x):
    return measure_detail(x[:, :1] - x[:, 2:])


def compress_images(images, quality):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        convert_to_pil(image).save(file, "jpeg", quality=quality)
    return torch.stack([convert_from_pil(Image.open(file)) for file in files])


# By predicate: the kind, the change to the odd images, and a measure that separates the classes.
INPUT_SHORTCUTS = {
    "are bluer than the others": (
        "colour",
        lambda x: x * torch.tensor([0.9, 0.9, 1.25]).view(3, 1, 1),
        lambda x: (x[:, 2] - x[:, 0]).mean((1, 2)),
    ),
    "are greyer": (
        "colour",
        lambda x: x.mean(1, keepdim=True),
        lambda x: (x[:, 2] - x[:, 0]).abs().mean((1, 2)),
    ),
    "are darker": ("brightness", lambda x: x / 2, lambda x: x.mean((1, 2, 3))),
    "have lower contrast": (
        "contrast",
        lambda x: 0.3 + 0.4 * x,
        lambda x: (x - 0.5).abs().mean((1, 2, 3)),
    ),
    "have darker corners": (
        "vignetting",
        lambda x: x * (-0.5 * RADIUS).exp(),
        lambda x: ((x + 0.01).log() * (RADIUS - RADIUS.mean())).mean((1, 2, 3)),
    ),
    "are blurrier": ("sharpness", lambda x: blur_images(x, 0.02), measure_detail),
}
SOURCE_SHORTCUTS = {
    "noise": (
        lambda x: x + 0.04 * torch.randn(x.shape, generator=torch.Generator().manual_seed(3)),
        measure_colour_detail,
    ),
    "compression": (
        lambda x: compress_images(x, 20),
        lambda x: x.diff(dim=3).abs()[..., 3::4].mean((1, 2, 3)) - measure_detail(x),
    ),
    "spectrum": (
        lambda x: x + (blur_images(x, 1 / 80) - blur_images(x, 2 / 80)) * 3,
        lambda x: measure_detail(x.mean(1, keepdim=True)),
    ),
}


def plant_shortcut(change, side=SIDE):
    images = create_images(side=side)
    images[1::2] = change(images[1::2])
    return images.clamp(0, 1)


@pytest.mark.parametrize("predicate", INPUT_SHORTCUTS)
def test_a_property_that_the_score_follows_is_one_finding_for_the_whole_gap(predicate):
    kind, change, measure = INPUT_SHORTCUTS[predicate]
    images = plant_shortcut(change)
    (finding,) = search_model(fit_model(images, measure), images)
    assert (finding.kind, finding.label, sorted(finding.images)) == (kind, "odd", ODD_NAMES)
    assert predicate in finding.sentence
    assert finding.strength == pytest.approx(1, abs=0.3)


@pytest.mark.parametrize("kind", SOURCE_SHORTCUTS)
def test_a_probe_is_calibrated_and_applied_before_the_transform(kind):
    change, measure = SOURCE_SHORTCUTS[kind]
    sources = plant_shortcut(change, 2 * SIDE)
    model = fit_model(F.avg_pool2d(sources, 2), measure)
    (finding,) = search_model(model, sources, transform=halve_image)
    assert (finding.kind, finding.label) == (kind, "odd")
    assert len(set(finding.images) ^ set(ODD_NAMES)) <= 1  # one tile is a small sample of an image
    effect = finding.strength
    if kind == "spectrum":  # its control adds detail too, which the strength subtracts
        data = finding.to_json()
        effect = data["add"]["score_change"] / data["score_gap"]
    assert effect == pytest.approx(1, abs=0.3)


def test_scan_lines_are_transferred_although_no_probe_is_named_after_them():
    angles = torch.arange(64.0)[:, None] * torch.pi / 2
    phases = 6 * torch.rand(12, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    images = plant_shortcut(lambda x: x + 0.02 * (angles + phases).sin(), side=64)

    def measure_lines(x):
        return sum((x * wave).mean((1, 2, 3)).abs() for wave in (angles.sin(), angles.cos()))

    (finding,) = search_model(fit_model(images, measure_lines), images)
    assert (finding.kind, sorted(finding.images)) == ("spectrum", ODD_NAMES)
    assert "period of 4 pixels" in finding.sentence
    assert finding.strength == pytest.approx(1, abs=0.3)


def test_a_property_that_the_score_does_not_follow_is_dismissed():
    _, add_cast, measure_cast = INPUT_SHORTCUTS["are bluer than the others"]
    images = plant_shortcut(lambda x: add_cast(x / 2))
    model = fit_model(images, lambda x: measure_cast(x) / x.mean((1, 2, 3)))
    findings = search_model(model, images)
    assert "brightness" in [finding.kind for finding in findings.dismissed]
    assert findings.get_measures()["brightness_strength"] == 0


def test_two_causes_in_the_same_images_are_two_findings():
    _, add_cast, measure_cast = INPUT_SHORTCUTS["are bluer than the others"]
    images = plant_shortcut(lambda x: add_cast(blur_images(x, 0.02)))
    by_cast, by_detail = (fit_model(images, m).log_odds for m in (measure_cast, measure_detail))
    findings = search_model(Model(lambda x: by_cast(x) + by_detail(x)), images)
    assert sorted(finding.kind for finding in findings) == ["colour", "sharpness"]


@pytest.fixture(scope="module")
def darkness_model():
    images = plant_shortcut(lambda x: x / 2)
    return prepare_model(fit_model(images, lambda x: x.mean((1, 2, 3))), images)


def test_a_users_probe_is_tested_and_reported_once(darkness_model):
    probes = {
        "dim": lambda image: ImageEnhance.Brightness(image).enhance(0.5),
        "flip": lambda image: image.rotate(180),
    }
    findings = search_shortcuts([darkness_model], SearchOptions(probes))
    (dim,) = [finding for finding in findings if finding.kind == "probe"]
    (flip,) = [finding for finding in findings.dismissed if finding.kind == "probe"]
    assert (dim.title, dim.label, flip.title) == ("the probe dim", "odd", "the probe flip")
    assert (dim.strength, flip.strength) == pytest.approx((1, 0), abs=0.05)
    assert findings.get_measures()["probe_strength"] == dim.strength


@pytest.mark.parametrize("probe", [lambda image: None, lambda image: 1 / 0])
def test_a_failing_probe_is_named(darkness_model, probe):
    with pytest.raises(DeepShapError, match="the probe 'broken' failed"):
        search_shortcuts([darkness_model], SearchOptions({"broken": probe}))


@pytest.mark.parametrize(
    ("returns", "head"),
    [
        ("logits", lambda z: torch.stack([-z / 2, z / 2], 1)),
        ("logits", lambda z: z[:, None]),
        ("probabilities", lambda z: torch.stack([-z, z], 1).sigmoid()),
        ("probabilities", lambda z: z[:, None].sigmoid()),
    ],
)
def test_swapping_a_shortcut_that_cannot_be_undone_costs_both_classes(returns, head):
    images = create_images()
    images[1::2] = images[1::2].mean(1, keepdim=True)
    model = fit_model(images, lambda x: (x[:, 2] - x[:, 0]).abs().mean((1, 2)))
    model.head = head
    findings = search_model(model, images, returns=returns)
    assert findings[0].title == "greyer images"
    # The model reads nothing but saturation, so it is wrong on every image after a true swap.
    assert findings.get_measures()["counterfactual_accuracy"] == pytest.approx(0, abs=0.1)


def test_the_detail_of_sharp_scenes_is_not_transferred_as_a_pattern():
    # White noise, so that the sharp class has more of every high frequency, as photographs do.
    images = torch.rand(24, 3, 80, 80, generator=torch.Generator().manual_seed(0))
    images[1::2] = blur_images(images[1::2], 0.6 / 80)
    prepared = AuditedImages(prepare_model(fit_model(images, measure_detail), images))
    proposals = list(propose_residuals(prepared))
    assert proposals and not any(proposal.create_candidates() for proposal in proposals)
