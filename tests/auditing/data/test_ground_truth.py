import pytest
import torch
from torchvision.datasets import ImageFolder

from deepshap.auditing.data.ground_truth import GroundTruthError
from deepshap.models.labels import get_imagenet_labels
from tests.auditing.data.helpers import TRANSFORM, create_files, resolve_classes, write_images

ANIMALS = ("cat", "dog", "fox")


def create_items(*targets):
    return [(torch.zeros(1, 2, 2), target) for target in targets]


def create_image_folder(*class_names):
    write_images(*(f"val/{name}/0.png" for name in class_names))
    return ImageFolder("val", TRANSFORM)


def resolve_directories(directories, output_count, labels=None):
    """Return the resolver and each directory's class index."""
    create_files(*(f"val/{directory}/0.jpg" for directory in directories))
    resolver, classes = resolve_classes("val", output_count, labels)
    ordered = sorted(directories, key=lambda directory: directory.split("/"))
    by_directory = dict(zip(ordered, classes, strict=True))
    return resolver, [by_directory[name] and by_directory[name][0] for name in directories]


@pytest.mark.parametrize("returns", [None, "logits", "probabilities"])
@pytest.mark.parametrize("convert", [int, bool, lambda target: torch.tensor([float(target)])])
def test_one_output_with_binary_targets_has_two_classes(returns, convert):
    resolver, classes = resolve_classes(create_items(convert(0), convert(1)), 1, returns=returns)
    assert (resolver.labels, classes) == (("class 0", "class 1"), [(0,), (1,)])


@pytest.mark.parametrize(
    ("labels", "expected_labels", "expected"),
    [
        (None, ("cat", "dog"), [(0,), (1,)]),
        (["dog"], ("cat", "dog"), [(0,), (1,)]),
        (["cat"], ("dog", "cat"), [(1,), (0,)]),
        (["dog", "cat"], ("dog", "cat"), [(1,), (0,)]),
    ],
)
def test_one_output_stands_for_the_last_label(labels, expected_labels, expected):
    for data in (create_image_folder("cat", "dog"), create_items("cat", "dog"))[: 1 + bool(labels)]:
        resolver, classes = resolve_classes(data, 1, labels)
        assert (resolver.labels, classes) == (expected_labels, expected)


@pytest.mark.parametrize("targets", [(23, 1, 45), (0.0, 0.3, 1.0), (-1, 1)])
def test_a_regression_has_no_true_classes(targets):
    resolver, classes = resolve_classes(create_items(*targets), 1)
    assert not any(classes) and resolver.labels is None and "value" in resolver.missing_reason


def test_a_dataset_that_lacks_a_class_is_matched_by_name_or_refused():
    dataset = create_image_folder("cat", "fox")
    assert resolve_classes(dataset, 3, ANIMALS)[1] == [(0,), (2,)]
    with pytest.raises(GroundTruthError, match=r"2 classes .* 3 outputs"):
        resolve_classes(dataset, 3)


def test_a_dataset_with_a_class_that_the_model_lacks_is_refused():
    with pytest.raises(GroundTruthError, match=r"3 classes .* 2 outputs and no label matches fox"):
        resolve_classes(create_image_folder(*ANIMALS), 2, ANIMALS[:2])


def test_indices_hold_where_no_name_contradicts_them():
    assert resolve_classes(create_image_folder("a", "b"), 2, ANIMALS[:2])[1] == [(0,), (1,)]


@pytest.mark.parametrize(
    ("targets", "output_count", "returns", "message"),
    [
        ((1, 2, 3), 3, None, "4 classes counted from 0, but the model has 3 outputs"),
        ((0, 1, 2, 3), 3, "multilabel", "4 classes counted from 0, but the model has 3 outputs"),
        ((0, 1, 2), 1, "logits", "1 output for 2 classes"),
        ((-1, 1), 1, "logits", "target -1"),
        (([1, 1, 0],), 3, None, "2 classes, but the model predicts 1 of 3"),
        (([0, 1, 0, 0],), 3, None, "4 entries, but the model has 3 outputs"),
        ((0, 7, *[0] * 100), 3, None, "000001 has the target 7"),
    ],
)
def test_targets_that_do_not_fit_the_outputs_are_refused(targets, output_count, returns, message):
    with pytest.raises(GroundTruthError, match=message):
        resolve_classes(create_items(*targets), output_count, returns=returns)


def test_only_targets_that_name_classes_count():
    items = create_items(2, "Dog", torch.tensor([1.0, 0, 0]), -1, torch.tensor([0.5, 0.5, 0]), [])
    assert resolve_classes(items, 3, ANIMALS)[1] == [(2,), (1,), (0,), None, None, None]


def test_a_directory_at_any_depth_names_the_class():
    _, classes = resolve_directories(["Dog/2024", "site/fox", "unsorted", "cat/cat"], 3, ANIMALS)
    assert classes == [1, 2, None, 0]


def test_the_split_named_train_is_not_the_class_named_train():
    assert resolve_directories(["train/bus", "train/train"], 2, ["bus", "train"])[1] == [0, 1]


def test_a_root_directory_named_like_a_class_does_not_hide_the_classes_below_it():
    create_files("pneumonia/NORMAL/0.jpg", "pneumonia/PNEUMONIA/0.jpg", "0/1/0.jpg")
    assert resolve_classes("pneumonia", 2, ["normal", "pneumonia"])[1] == [(0,), (1,)]
    with pytest.raises(GroundTruthError, match="0/1 names 2 classes"):
        resolve_classes("0", 2, "01")


@pytest.mark.parametrize(
    ("targets", "predictions"),
    [
        ((1, 2, 2), (1, 2, 1)),  # class 0 is absent
        ((1, 1, 1), (0, 0, 0)),  # one class, which the model misses
        ((0, 1, 2), (0, 0, 1)),
        (("dog", "fox", "fox"), (0, 1, 1)),
    ],
)
def test_mistakes_are_not_taken_for_targets_counted_from_one(targets, predictions):
    resolver, classes = resolve_classes(create_items(*targets), 3, ANIMALS)
    outcomes = zip(classes, ([index] for index in predictions), strict=True)
    assert resolver.check_target_offset(outcomes) is None


def test_shards_named_like_classes_are_refused():
    with pytest.raises(GroundTruthError, match="val/0/1 names 2 classes"):
        resolve_directories(["0/0", "0/1", "1/0", "1/1", "2/0"], 3, "012")


def test_siblings_of_a_single_label_are_the_other_class():
    resolver, classes = resolve_directories(["a/dog", "a/cat", "a/fox/1", "b/cat"], 1, ["dog"])
    assert (resolver.labels, classes) == (("not dog", "dog"), [1, 0, 0, None])


def test_directories_named_by_index_are_classes():
    names, labels = [str(index) for index in range(12)], "abcdefghijkl"
    assert resolve_directories(names, 12, labels)[1] == list(range(12))
    # A model that was trained on these directories has them in ImageFolder's order.
    assert resolve_directories(names, 12, sorted(names))[1][2] == 4
    assert not any(resolve_directories(names, 12)[1])


def test_an_image_folder_of_imagenet_indices_is_not_read_in_sorted_order():
    dataset = create_image_folder("207", "30")
    assert resolve_classes(dataset, 1000, get_imagenet_labels(1000))[1] == [(207,), (30,)]


@pytest.mark.parametrize("names", [["0", "1"], ["1", "2", "3"], ["2023", "2024"], ["0/0", "2/1"]])
def test_other_numbered_directories_are_no_classes(names):
    resolver, classes = resolve_directories(names, 3, ANIMALS)
    assert set(classes) == {None} and resolver.expects_classes
    assert "matches any label (cat, dog, fox)" in resolver.missing_reason


def test_labels_that_are_paths_match_their_directories():
    labels = ["/a/arena/hockey", "/f/field", "/f/field/wild", "/s/stage/indoor", "/g/gym/indoor"]
    directories = [
        "a/arena/hockey",
        "field",
        "f/field/wild",
        "stage-indoor",
        "gym/indoor",
        "indoor",
    ]
    assert resolve_directories(directories, 5, labels)[1] == [0, 1, 2, 3, 4, None]


def test_directories_without_labels_ask_for_them():
    resolver, _ = resolve_directories(ANIMALS, 3)
    assert resolver.expects_classes and "Give labels=" in resolver.missing_reason
    assert not resolve_classes("val/cat", 3)[0].expects_classes
