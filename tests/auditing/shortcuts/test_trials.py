import numpy as np
import pytest
import torch

from deepshap.auditing.shortcuts.statistics import estimate_strength
from deepshap.auditing.shortcuts.trials import CONFIRMATION_SIZE, SCREENING_SIZE, passes_screening
from tests.auditing.shortcuts.synthetic import (
    Model,
    add_marks,
    create_images,
    detect_mark,
    search_model,
)


@pytest.mark.parametrize("action_count", [1, 2])
@pytest.mark.parametrize("active_fraction", [0.0, 0.1, 0.3, 0.6, 1.0])
def test_screening_keeps_a_partial_effect_and_the_reported_interval_covers_it(
    active_fraction, action_count
):
    """The effect is the whole gap on `active_fraction` of the images, and 0 on the others."""
    rng, is_kept, is_covered = np.random.default_rng(0), [], []

    def simulate_stage(count):
        shape = (action_count, count)
        return estimate_strength((rng.random(shape) < active_fraction) + rng.normal(0, 0.1, shape))

    for _ in range(1000):
        strength = simulate_stage(SCREENING_SIZE // action_count)
        is_kept.append(passes_screening(strength))
        if is_kept[-1]:
            strength = simulate_stage(CONFIRMATION_SIZE // action_count)
        is_covered.append(strength.low <= active_fraction <= strength.high)
    assert np.mean(is_covered) >= 0.93
    assert np.mean(is_kept) >= 0.98 or active_fraction < 0.3


def test_a_mark_that_acts_on_part_of_the_images_is_confirmed_with_its_true_strength():
    images = add_marks(create_images(96))
    is_active = torch.arange(96) % 6 < 2
    # The corner pixel carries half of the gap, and switches the mark's half on.
    images[:, 0, 0, 0] = is_active.float()
    images[:, 1, 0, 0] = (torch.arange(96) % 2).float()
    model = Model(lambda x: 8 * detect_mark(x) * x[:, 0, 0, 0] + 2 * x[:, 1, 0, 0] - 1)
    mark = next(f for f in search_model(model, images) if f.title.startswith("a mark"))
    (reliance,) = mark.models
    assert reliance.effects["add"][0].image_count == CONFIRMATION_SIZE // 2
    assert reliance.strength.low < (8 / 3) / (8 / 3 + 2) < reliance.strength.high


def test_counterfactual_accuracy_of_many_images_is_estimated_from_a_sample():
    images = add_marks(create_images(200), range(1, 200, 4))
    findings = search_model(Model(lambda x: 8 * detect_mark(x) - 3), images)
    # Swapped, every even image is wrong, and no odd image has the mark.
    (accuracy,) = findings.counterfactual_accuracy
    assert accuracy.low <= 0 <= accuracy.high < 0.15
