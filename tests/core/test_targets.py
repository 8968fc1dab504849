import numpy as np
import pytest
import torch

from deepshap import DeepShapError
from deepshap.core.outputs import OutputSpec
from deepshap.core.targets import resolve_targets

SCORES = torch.tensor([[1.0, 3.0, 2.0], [5.0, 0.0, 4.0]])


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (None, [[1], [0]]),
        (2, [[2], [2]]),
        ([2, 0], [[2, 0], [2, 0]]),
        (torch.tensor([2, 0]), [[2], [0]]),
        (np.array([2, 0]), [[2], [0]]),
        (torch.tensor([[2, 1], [0, 1]]), [[2, 1], [0, 1]]),
        ("all", [[0, 1, 2], [0, 1, 2]]),
    ],
)
def test_a_list_applies_to_every_input_and_a_tensor_has_each_inputs_own(targets, expected):
    assert (
        resolve_targets(SCORES, targets, 1, None, "logit", OutputSpec()).targets.tolist()
        == expected
    )


def test_labels_of_another_batch_are_an_error():
    with pytest.raises(DeepShapError, match="each input's own"):
        resolve_targets(SCORES, torch.tensor([0, 1, 2]), 1, None, "logit", OutputSpec())


def test_the_top_class_is_never_set_against_itself():
    spec = resolve_targets(SCORES, None, 1, 1, "logit", OutputSpec())
    assert spec.targets.tolist() == [[2], [0]]
    assert spec.compute_mean_scores(SCORES[:, None]).tolist() == [[-1], [5]]


@pytest.mark.parametrize("mask", [[[0, 0, 1], [1, 0, 1]], [0, 1, 1], torch.tensor([[0, 1, 0]] * 2)])
def test_a_multi_hot_mask_is_not_read_as_classes_zero_and_one(mask):
    with pytest.raises(DeepShapError, match=r"multi-hot.*indices of the classes, such as \["):
        resolve_targets(SCORES, mask, 1, None, "logit", OutputSpec("multilabel"))


def test_both_classes_of_two_are_no_mask():
    targets = torch.tensor([[1, 0], [0, 1]])
    assert resolve_targets(SCORES[:, :2], targets, 1, None, "logit", OutputSpec()).targets.equal(
        targets
    )
