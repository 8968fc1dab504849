import pytest
import torch

from deepshap import DeepShapError, FeatureMasker
from deepshap.maskers import Masking


def test_groups_come_first_and_other_features_stand_alone():
    masker = FeatureMasker(0, groups={"late": ["d", 1]}, names="abcd")
    assert masker.regions(torch.ones(4)).tolist() == [1, 0, 2, 0]


def test_absent_features_come_from_the_chosen_background_row():
    masking = Masking(FeatureMasker([[1, 2], [3, 4]]), torch.tensor([8.0, 9.0]))
    masked = masking.build_inputs(
        torch.tensor([[True, False], [False, True]]), torch.tensor([0, 1])
    )
    assert masked.tolist() == [[8, 2], [3, 9]]


def test_integers_keep_their_dtype_unless_the_background_would_be_truncated():
    counts = torch.tensor([3, 1])
    assert FeatureMasker(0).fills(counts).dtype == torch.int64
    assert FeatureMasker([0.5, 2]).fills(counts).tolist() == [[0.5, 2]]


def test_later_changes_to_the_background_do_not_reach_the_masker():
    background = torch.zeros(1, 2)
    masker = FeatureMasker(background)
    background += 1
    assert not masker.fills(torch.ones(2)).any()


@pytest.mark.parametrize(
    ("background", "options", "message"),
    [
        (torch.zeros(0, 3), {}, "empty"),
        (torch.zeros(5, 4), {}, "background has shape"),
        ("zeros", {}, "must be numbers"),
        (0, {"names": "ab"}, "2 feature names"),
        (0, {"groups": [[0, 1], [1, 2]]}, "listed twice"),
        (0, {"groups": [[3]]}, "out of range"),
        (0, {"groups": [0, 1]}, "list of features"),
        (0, {"groups": [["age"]]}, "no feature 'age'"),
    ],
)
def test_bad_input_is_named(background, options, message):
    with pytest.raises(DeepShapError, match=message):
        Masking(FeatureMasker(background, **options), torch.ones(3))
