import pytest
import torch
from torchvision.models import ResNet18_Weights

from deepshap import DeepShapError
from deepshap.models.labels import (
    find_class,
    get_imagenet_labels,
    resolve_class_index,
    translate_class_indices,
)


@pytest.mark.parametrize("name", ["tabby, tabby cat", "Tabby", "tabby_cat", "n02123045", "281"])
def test_a_class_is_found_by_any_of_its_names(name):
    assert resolve_class_index(name, get_imagenet_labels(1000)) == 281


def test_a_name_takes_precedence_over_an_index():
    assert resolve_class_index("2", ("1", "2", "3")) == 1


def test_an_ambiguous_name_is_refused():
    with pytest.raises(DeepShapError, match=r"134 .* and 517"):
        resolve_class_index("crane", get_imagenet_labels(1000))
    assert find_class("crane", get_imagenet_labels(1000)) is None


def test_imagenet_classes_match_across_libraries_and_sets():
    torchvision = tuple(ResNet18_Weights.DEFAULT.meta["categories"])
    classes = torch.tensor([[134, 517, 639]])
    assert translate_class_indices(classes, torchvision, get_imagenet_labels(1000)).equal(classes)
    imagenet_21k = get_imagenet_labels(21843)
    assert (
        imagenet_21k[translate_class_indices(torch.tensor([253]), torchvision, imagenet_21k)]
        == "basenji"
    )


def test_a_wordnet_id_finds_its_class_in_a_subset_of_imagenet():
    assert find_class("n02099601", ("tench", "golden retriever")) == 1
    assert find_class("n02123045", ("tench", "golden retriever")) is None
