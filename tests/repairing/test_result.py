from types import SimpleNamespace

import numpy as np
import pytest

from deepshap.repairing.result import Outcomes, judge_repair

IMAGE_COUNT = 80


@pytest.mark.parametrize(
    ("gained_count", "lost_count", "error_decrease", "expected"),
    [
        (30, 0, 0.0, True),
        (2, 0, 0.0, False),  # two images can be chance
        (2, 0, 0.1, True),
        (0, 0, 0.1, False),  # only the confidence changed
        (30, 15, 0.1, False),
    ],
)
def test_a_repair_passes_if_its_gain_exceeds_chance_and_twice_its_loss(
    gained_count, lost_count, error_decrease, expected
):
    is_correct = np.tile([True, False], (2, IMAGE_COUNT, 1))
    is_correct[1, :gained_count, 1], is_correct[1, :lost_count, 0] = True, False
    errors = np.ones((2, IMAGE_COUNT))
    errors[1] -= error_decrease + np.resize([-0.2, 0.2], IMAGE_COUNT)
    audit = SimpleNamespace(findings=None, records=[])
    assert judge_repair(Outcomes(is_correct, errors, True), [None], audit)[0] is expected
