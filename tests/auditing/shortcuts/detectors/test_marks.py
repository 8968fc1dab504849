import io

import pytest
import torch
from PIL import Image

from tests.auditing.shortcuts.synthetic import (
    MARK,
    ODD_NAMES,
    SIDE,
    Model,
    add_marks,
    create_images,
    detect_mark,
    score_mark,
    search_model,
)


@pytest.fixture(scope="module")
def findings():
    return search_model(Model(score_mark), add_marks(create_images()))


def test_a_mark_at_random_positions_is_one_finding_with_exactly_its_images(findings):
    (mark,) = findings
    assert (mark.kind, mark.label, sorted(mark.images)) == ("pattern", "odd", ODD_NAMES)
    assert mark.sentence.startswith("12 of the 12 images predicted as odd carry a mark (varying")
    assert "hiding it flips 12 of 12 tested" in mark.sentence
    assert Image.open(io.BytesIO(mark.strip)).size == (8 * 116 - 4, 112)


def test_each_box_contains_the_mark_and_little_else(findings):
    images = add_marks(create_images())
    assert sorted(findings[0].boxes) == ODD_NAMES
    for name, box in findings[0].boxes.items():
        left, top, right, bottom = (round(edge * SIDE) for edge in box)
        crop = images[int(name), 0, top:bottom, left:right]
        assert ((crop == 0) | (crop == 1)).sum() == MARK.numel() > crop.numel() / 2.5


def test_the_effects_are_those_that_the_model_was_built_with(findings):
    mark = findings[0].to_json()
    assert (mark["score_gap"], mark["strength"]) == pytest.approx((8, 1), abs=0.05)
    for action, change in (("remove", -8), ("add", 8)):
        effect, control = mark[action], mark[action]["control"]
        assert effect["score_change"] == pytest.approx(change, rel=0.05)  # patches are JPEG
        assert (effect["flips"], effect["accuracy_change"]) == (12, -1)
        assert control["score_change"] == pytest.approx(0, abs=0.2)
        assert (control["flips"], control["accuracy_change"]) == (0, 0)
    assert findings.get_measures()["counterfactual_accuracy"] == 0


def test_a_mark_is_also_found_in_images_where_it_decides_nothing():
    images = add_marks(create_images(), [1, 3, 5, 7, 9, 11, 0, 2])
    images[[0, 2], 0, 0, 0] = 0  # which overrides the mark
    model = Model(lambda x: score_mark(x) - 100 * (0.1 - x[:, 0, 0, 0]).relu())
    mark = next(finding for finding in search_model(model, images) if finding.label == "odd")
    assert sorted(map(int, mark.images)) == [0, 1, 2, 3, 5, 7, 9, 11]
    assert "as do 2 more" in mark.sentence


def test_copies_of_an_image_do_not_split_a_mark():
    images = add_marks(create_images(12)).repeat(4, 1, 1, 1)
    (mark,) = search_model(Model(score_mark), images)
    assert sorted(map(int, mark.images)) == list(range(1, 48, 2))


def test_images_of_one_class_are_searched_for_patterns_alone():
    findings = search_model(Model(lambda x: 8 * detect_mark(x) + 1), add_marks(create_images()))
    assert sorted(findings[0].images) == ODD_NAMES
    assert findings.get_measures()["colour_strength"] is findings.get_measures()["strength"] is None
    assert "other classes to compare with" in findings.sentence


def test_a_corner_logo_is_named_with_position_and_colour_and_not_again_as_a_border():
    images, orange = create_images(), torch.tensor([1, 0.55, 0]).view(3, 1, 1)
    images[1::2, :, -9:-1, -9:-1] = orange
    model = Model(lambda x: 8 * (x[:, 0] - x[:, 2])[:, -9:-1, -9:-1].mean((1, 2)) - 4)
    (logo,) = search_model(model, images)
    assert (logo.kind, logo.title) == ("pattern", "a mark (bottom right, orange)")


def test_strokes_that_differ_in_every_image_are_found_by_the_shape_of_the_evidence():
    images, generator = create_images(), torch.Generator().manual_seed(2)
    for image in images[1::2]:
        steps = torch.randint(-1, 2, (2, 40), generator=generator)
        start = torch.randint(8, SIDE - 8, (2, 1), generator=generator)
        rows, columns = (start + steps.cumsum(1)).clamp(0, SIDE - 1)
        image[:, rows, columns] = torch.tensor([[0.0], [0], [1]])
    model = Model(lambda x: 20 * (x[:, 2] - x[:, 0] - 0.6).relu().amax((1, 2)) - 4)
    (stroke,) = search_model(model, images)
    assert (stroke.kind, sorted(stroke.images)) == ("pattern", ODD_NAMES)
    assert "blue" in stroke.title
    assert stroke.strength == pytest.approx(1, abs=0.2)
