import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from pycocotools import mask as coco_mask
from scipy.ndimage import binary_dilation, binary_erosion
from skimage.measure import points_in_poly

from deepshap import DeepShapError
from deepshap.auditing.data.annotation_matching import match_annotations
from deepshap.auditing.data.annotations import (
    decode_run_lengths,
    rasterise_polygon,
    render_masks,
    select_mask,
)
from deepshap.auditing.data.samples import Sample

SIZE = (40, 30)
LABELS = ("cat", "dog", "fox")


def create_box_mask(left, top, right, bottom):
    mask = np.zeros(SIZE[::-1], bool)
    mask[top:bottom, left:right] = True
    return mask


CAT, DOG = create_box_mask(4, 6, 14, 12), create_box_mask(20, 15, 40, 30)


def write_text(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8-sig")


def write_coco(*annotations):
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": SIZE[0], "height": SIZE[1]}],
        "categories": [
            {"id": 1, "name": "Cat"},
            {"id": 2, "name": "dog"},
            {"id": 3, "name": "car"},
        ],
        "annotations": [{"image_id": 1, "category_id": 1, **entry} for entry in annotations],
    }
    write_text("coco.json", json.dumps(content))
    return "coco.json"


def write_voc(*objects):
    elements = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox>{extra}</object>"
        for name, left, top, right, bottom, extra in objects
    )
    size = "<size><width>40</width><height>30</height></size>"
    write_text("voc/a.xml", f"<annotation>{size}{elements}</annotation>")
    return "voc"


def write_yolo(text, names_file="labels/val/classes.txt", names="cat\ndog\n"):
    write_text("labels/val/a.txt", text)
    write_text(names_file, names)
    return "labels/val"


def read_masks(source, size=SIZE, orientation=1):
    _, (annotation,) = match_annotations(Path(source), [Sample("a.jpg", Path("val/a.jpg"))])
    return render_masks(pickle.loads(pickle.dumps(annotation)), size, LABELS, orientation)


YOLO_BOXES = "0 0.225 0.3 0.25 0.2\n\n1 0.75 0.75 0.5 0.5 0.98\n"
FORMATS = {
    "COCO": lambda: write_coco(
        {"segmentation": [[4, 6, 14, 6, 14, 12, 4, 12]], "bbox": [0, 0, 40, 30]},
        {"image_id": "1", "category_id": "2", "segmentation": [], "bbox": [20, 15, "20.0", 15]},
    ),
    "VOC": lambda: write_voc(("cat", 5, 7, 14, 12, ""), ("dog", 21, 16, 40, 30, "")),
    "YOLO boxes": lambda: write_yolo(YOLO_BOXES),
    "YOLO polygons": lambda: write_yolo(
        "1 .1 .2 .35 .2 .35 .4 .1 .4\n0 .5 .5 1 .5 1 1 .5 1", "data.yaml", "names: [dog, cat]"
    ),
    "YOLO keypoints": lambda: write_yolo(
        "0 .225 .3 .25 .2 .1 .9 .9 .1\n1 .75 .75 .5 .5 0 0 0 0",
        "data.yaml",
        "kpt_shape: [2, 2]\nnames:\n  0: cat\n  1: dog",
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_objects_pixels(name):
    np.testing.assert_equal(read_masks(FORMATS[name]()), {None: CAT | DOG, 0: CAT, 1: DOG})


def test_a_wrong_prediction_gains_no_other_objects():
    masks = read_masks(FORMATS["COCO"]())
    np.testing.assert_equal(select_mask(masks, [1, 0]), DOG)
    np.testing.assert_equal(select_mask(masks, [2, 0]), CAT)
    assert select_mask(masks, [2]) is None


def test_objects_that_name_no_class_count_for_every_class():
    masks = read_masks(write_coco({"category_id": 3, "bbox": [4, 6, 10, 6]}))
    np.testing.assert_equal([select_mask(masks, [index]) for index in range(3)], [CAT] * 3)


@pytest.mark.parametrize("name", ["cta", "cats"])
def test_a_misspelt_label_is_refused_where_it_would_change_the_mask(name):
    cat, person = (name, 5, 7, 14, 12, ""), ("person", 21, 16, 40, 30, "")
    np.testing.assert_equal(select_mask(read_masks(write_voc(cat)), [0]), CAT)
    with pytest.raises(DeepShapError, match=f"named '{name}', .* resembles 'cat'"):
        read_masks(write_voc(cat, person))


def test_objects_of_other_classes_are_not_taken_for_misspellings():
    masks = read_masks(write_voc(("cat", 5, 7, 14, 12, ""), ("car", 21, 16, 40, 30, "")))
    np.testing.assert_equal(masks, {None: CAT | DOG, 0: CAT})


def test_cvats_rotation_turns_a_box_clockwise_about_its_centre():
    attribute = (
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    )
    for source in (
        write_coco({"bbox": [4, 6, 10, 6], "attributes": {"rotation": 90.0}}),
        write_voc(("cat", 5, 7, 14, 12, attribute)),
    ):
        np.testing.assert_equal(read_masks(source)[0], create_box_mask(6, 4, 12, 14))
    mask = read_masks(write_coco({"bbox": [10, 14, 20, 2], "attributes": {"rotation": 45}}))[0]
    assert mask[20, 25] and not mask[9, 25]  # its right end moves down


@pytest.mark.parametrize("seed", range(20))
def test_polygons_match_pycocotools_but_for_rounding_at_the_outline(seed):
    rng = np.random.default_rng(seed)
    angles = np.sort(rng.uniform(0, 2 * np.pi, 12))
    points = 100 + rng.uniform(40, 120, (12, 1)) * np.stack([np.cos(angles), np.sin(angles)], 1)
    encoded = coco_mask.frPyObjects([points.ravel().tolist()], 180, 200)
    expected = coco_mask.decode(encoded)[..., 0].astype(bool)
    actual = rasterise_polygon(points, (200, 180))
    assert (actual != expected).sum() < 0.01 * expected.sum()
    assert (
        actual[binary_erosion(expected)].all()
        and not actual[~binary_dilation(expected, iterations=4)].any()
    )
    centres = np.indices((180, 200))[::-1].reshape(2, -1).T + 0.5
    np.testing.assert_equal(actual.ravel(), points_in_poly(centres, points))


@given(st.integers(0, 30), st.integers(0, 20), st.integers(2, 20), st.integers(2, 20))
def test_whole_pixel_rectangles_equal_pycocotools(x, y, width, height):
    points = [x, y, x + width, y, x + width, y + height, x, y + height]
    expected = coco_mask.decode(coco_mask.frPyObjects([points], SIZE[1], SIZE[0]))[..., 0]
    np.testing.assert_equal(rasterise_polygon(np.reshape(points, (4, 2)), SIZE), expected)


@given(arrays(bool, st.tuples(st.integers(1, 60), st.integers(1, 60))))
def test_run_lengths_equal_pycocotools(mask):
    compressed = coco_mask.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    for counts in (compressed, np.diff([0, *edges, mask.size]).tolist()):
        np.testing.assert_equal(decode_run_lengths(counts, mask.shape[::-1]), mask)


def test_a_coco_object_may_be_run_lengths():
    encoded = coco_mask.encode(np.asfortranarray(DOG, np.uint8))
    segmentation = {"size": encoded["size"], "counts": encoded["counts"].decode()}
    np.testing.assert_equal(read_masks(write_coco({"segmentation": segmentation}))[0], DOG)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_mask_follows_an_image_that_was_decoded_without_its_exif_rotation(orientation):
    Image.fromarray(CAT).save("a.png")
    stored_size = SIZE[::-1] if orientation > 4 else SIZE
    stored = Image.fromarray(read_masks("a.png", stored_size, orientation)[None])
    stored.getexif()[0x0112] = orientation
    np.testing.assert_equal(np.array(ImageOps.exif_transpose(stored)), CAT)


def write_cvat(source):
    write_text("cvat/annotations.xml", '<?xml version="1.0"?>\n<annotations></annotations>')
    return source


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda: write_coco({"bbox": [0.1, 0.2, 0.25, 0.2]}), "between 0 and 1"),
        (lambda: write_coco({"bbox": [400, 600, 100, 60]}), "far outside"),
        (lambda: write_coco({"image_id": "a", "bbox": [4, 6, 10, 6]}), "image_id a is not"),
        (lambda: write_coco({"segments_info": []}), "COCO panoptic"),
        (lambda: write_cvat("cvat"), "CVAT XML"),
        (lambda: write_cvat("cvat/annotations.xml"), "CVAT XML"),
        (lambda: write_voc(("cat", 0.1, 0.2, 0.35, 0.4, "")), "between 0 and 1"),
        (lambda: write_yolo("0 9 9 10 6"), "line 1 of .* from 0 to 1"),
        (lambda: write_yolo("\n0 0,2 0,3 0,2 0,2"), "line 2 of"),
        (lambda: Image.new("L", (8, 8)).save("a.png") or "a.png", "8 × 8, but .* 40 × 30"),
        (lambda: write_text("a.png", "broken") or "a.png", "cannot read a.png"),
        (lambda: "missing", "does not exist"),
    ],
)
def test_an_unusable_annotation_is_refused(write, message):
    with pytest.raises(DeepShapError, match=message):
        read_masks(write())
