import json
from pathlib import Path

import pytest

from deepshap import DeepShapError
from deepshap.auditing.data.annotation_matching import match_annotations
from deepshap.auditing.data.files import list_file_samples
from tests.auditing.data.helpers import create_files


def match_files(images, masks, mask_directory="masks"):
    """Return the mask file of each image that is not a mask itself."""
    create_files(*(f"val/{name}" for name in images), *(f"{mask_directory}/{n}" for n in masks))
    samples, annotations = match_annotations(Path(mask_directory), list_file_samples([Path("val")]))
    return {
        sample.name: annotation and annotation.path.relative_to(mask_directory).as_posix()
        for sample, annotation in zip(samples, annotations, strict=True)
    }


def match_coco(images, file_names):
    """Return the index of each image's entry in a COCO file."""
    create_files(*images)
    entries = [{"id": i, "file_name": name, "width": i} for i, name in enumerate(file_names)]
    Path("coco.json").write_text(json.dumps({"images": entries, "annotations": []}))
    _, annotations = match_annotations(
        Path("coco.json"), list_file_samples(list(map(Path, images)))
    )
    return [annotation and annotation.size[0] for annotation in annotations]


@pytest.mark.parametrize(
    ("expected", "other_files"),
    [
        ({"cat/1.jpg": "cat/1.png", "dog/1.jpg": None}, []),
        ({"cat/a.1.jpg": None, "cat/a.2.jpg": "a.2.jpg.png"}, []),
        ({"1.jpg": "1.jpg.png", "1.png": None}, []),
        ({"cat/1.JPG": "export/v2/1_mask.png"}, ["README.txt"]),
        ({"é.jpg": "e\u0301.png"}, []),
        ({"dog.png": "dog.png", "ski.png": None, "ski_mask.png": "ski_mask.png"}, []),
        ({"a.jpg": "a.png", "b.jpg": "b_mask.png"}, ["a.png.aux.xml", "b.jpg"]),
        ({"a.jpg": "a.xml", "b.jpg": "b.txt"}, ["a.jpg", "b.jpg"]),
        ({"1.jpg": "val/1.png"}, ["train/1.png"]),
    ],
)
def test_each_image_gets_the_mask_with_its_name(expected, other_files):
    assert match_files(expected, [*filter(None, expected.values()), *other_files]) == expected


def test_masks_among_the_images_are_not_explained():
    images = ["a.jpg", "b.jpg", "ski_mask.jpg"]
    expected = {"a.jpg": "a_mask.png", "b.jpg": "b.txt", "ski_mask.jpg": None}
    assert match_files(images, ["a_mask.png", "b.txt"], "val") == expected


def test_a_mask_directory_inside_the_data_holds_only_masks():
    assert match_files(["images/a.jpg"], ["a.png", "b.png"], "val/masks") == {
        "images/a.jpg": "a.png"
    }


def test_a_parent_of_images_and_masks_may_be_the_source():
    assert match_files(["a.jpg"], ["masks/a.png"], ".") == {"a.jpg": "masks/a.png"}


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        (["cat/1.jpg", "dog/1.jpg"], ["1.png"], "fits both cat/1.jpg and dog/1.jpg"),
        (["1.jpg"], ["1.png", "1.bmp"], "two annotations"),
        (["cat/1.jpg", "dog/2.jpg"], ["dog/1.png"], "has a mask in masks"),
        (["1.jpg"], ["train/1.png"], "has a mask in masks"),
    ],
)
def test_an_ambiguous_or_foreign_mask_is_refused(images, masks, message):
    with pytest.raises(DeepShapError, match=message):
        match_files(images, masks)


@pytest.mark.parametrize(
    ("images", "file_names", "expected"),
    [
        (["val/1.jpg"], ["train/1.jpg", "val/1.jpg"], [1]),
        (["val/1.jpg", "val/2.jpg"], ["1.png", "2.JPEG"], [None, 1]),
        (["val/cat/1.jpg"], ["C:\\export\\images\\1.jpg"], [0]),
        (["val/1.jpg"], ["./1"], [0]),
    ],
)
def test_coco_file_names_match_with_their_extension(images, file_names, expected):
    assert match_coco(images, file_names) == expected


@pytest.mark.parametrize("file_name", ["train/1.jpg", "coco/train2017/1.jpg", "holdout/1.jpg"])
def test_coco_entries_of_another_directory_are_not_applied(file_name):
    create_files("holdout/1.jpg")
    with pytest.raises(DeepShapError, match="has a mask in"):
        match_coco(["val/1.jpg"], [file_name])
