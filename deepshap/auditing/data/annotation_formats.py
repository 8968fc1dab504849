"""Readers for COCO JSON, Pascal VOC XML and YOLO text annotations."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import yaml

from deepshap.auditing.data.annotations import (
    AnnotatedObject,
    Size,
    compute_box_corners,
    decode_run_lengths,
    rasterise_polygon,
    validate_size,
)
from deepshap.auditing.data.samples import make_absolute
from deepshap.core.errors import DeepShapError
from deepshap.io.text_files import read_text_file, report_parse_errors

_MAX_COCO_BYTES = 1_000_000_000  # COCO's own training set has 470 MB
_MAX_FILE_BYTES = 10_000_000  # of one image's annotation, or of a list of class names
_MAX_RELATIVE_COORDINATE = 1.5  # YOLO's rotated boxes may reach beyond the image
_YOLO_NAME_FILES = ("classes.txt", "obj.names", "data.yaml", "data.yml", "dataset.yaml")


@dataclass(frozen=True)
class CocoObjects:
    """One image's entries of a COCO file."""

    path: Path
    size: Size  # zeros if the file does not state it
    objects: Sequence[tuple[str, Mapping[str, Any]]]  # class name and COCO annotation

    def render_objects(self, size: Size) -> Iterable[AnnotatedObject]:
        """Yield each object's segmentation, or its box if it has none."""
        if all(self.size):
            validate_size(self.path, self.size, size)
        for class_name, entry in self.objects:
            segmentation = entry.get("segmentation") or ()
            if isinstance(segmentation, dict):
                validate_size(self.path, segmentation["size"][::-1], size)
                yield class_name, decode_run_lengths(segmentation["counts"], size)
                continue
            polygons = [np.array(p, float).reshape(-1, 2) for p in segmentation if len(p) >= 6]
            rotation = (entry.get("attributes") or {}).get("rotation") or 0  # CVAT's extension
            for points in polygons or [compute_box_corners(entry["bbox"], float(rotation))]:
                yield class_name, _rasterise_pixel_polygon(points, size)


def read_coco(path: Path) -> dict[str, CocoObjects]:
    """Read a COCO detection or instance segmentation file.

    Returns:
        Each image's objects, by its `file_name`.

    Raises:
        DeepShapError: If the file is malformed or is a panoptic file.
    """
    with report_parse_errors(path, "a COCO JSON file"):
        content = json.loads(read_text_file(path, _MAX_COCO_BYTES))
        # Some tools write an id as a number in one list and as a string in another.
        names = {str(entry["id"]): str(entry["name"]) for entry in content.get("categories", ())}
        objects = defaultdict(list)
        for entry in content["annotations"]:
            if "segments_info" in entry:
                raise DeepShapError(
                    f"{path} is in the COCO panoptic format, which is not supported. "
                    "Use the COCO instances file of the same images."
                )
            class_name = names.get(str(entry.get("category_id")), "")
            objects[str(entry["image_id"])].append((class_name, entry))
        if unknown_ids := objects.keys() - {str(image["id"]) for image in content["images"]}:
            raise ValueError(f"image_id {min(unknown_ids)} is not the id of any image")
        return {
            str(image["file_name"]): CocoObjects(
                path,
                (int(image.get("width") or 0), int(image.get("height") or 0)),
                objects[str(image["id"])],
            )
            for image in content["images"]
        }


@dataclass(frozen=True)
class VocFile:
    """A Pascal VOC XML file with one image's boxes."""

    path: Path

    def render_objects(self, size: Size) -> Iterable[AnnotatedObject]:
        """Yield each object's box."""
        root = ElementTree.fromstring(read_xml_file(self.path))
        if root.tag != "annotation":
            raise ValueError(f"it starts with <{root.tag}>, not Pascal VOC's <annotation>")
        stated_size = [float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
        if all(stated_size):
            validate_size(self.path, list(map(round, stated_size)), size)
        for element in root.findall("object"):
            tags = ("xmin", "ymin", "xmax", "ymax")
            left, top, right, bottom = (float(element.findtext(f"bndbox/{t}", "")) for t in tags)
            rotation = element.findtext("attributes/attribute[name='rotation']/value") or 0
            # VOC counts pixels from 1, and includes both ends.
            box = (left - 1, top - 1, right - left + 1, bottom - top + 1)
            class_name = element.findtext("name", "").strip()
            points = compute_box_corners(box, float(rotation))
            yield class_name, _rasterise_pixel_polygon(points, size)


def read_xml_file(path: Path) -> bytes:
    """Return the content of an XML file, or raise a `DeepShapError` if it is in CVAT's format."""
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1).lstrip()
    if b"<annotations>" in content[:1000]:
        raise DeepShapError(
            f"{path} is in the CVAT XML format, which is not supported. "
            "Export the task from CVAT as COCO, Pascal VOC or YOLO."
        )
    if len(content) > _MAX_FILE_BYTES:
        raise DeepShapError(f"{path} is larger than 10 MB. Keep one image's objects per file.")
    return content


def _rasterise_pixel_polygon(points: np.ndarray, size: Size) -> np.ndarray:
    if points.max() <= 1 and (points % 1).any():
        raise ValueError("an object has coordinates between 0 and 1, but this format needs pixels")
    return rasterise_polygon(points, size)


@dataclass(frozen=True)
class YoloFile:
    """A YOLO label file: per line, a class index and a box or polygon in fractions of the image."""

    path: Path
    class_names: Mapping[int, str]
    has_keypoints: bool = False  # they follow a box, and would look like a polygon

    def render_objects(self, size: Size) -> Iterable[AnnotatedObject]:
        """Yield each line's box or polygon."""
        lines = read_text_file(self.path, _MAX_FILE_BYTES).splitlines()
        for line_number, line in enumerate(lines, 1):
            if not (fields := line.partition("#")[0].split()):
                continue
            try:
                class_index, points = int(float(fields[0])), self._parse_shape(fields[1:])
            except ValueError:
                raise DeepShapError(
                    f"line {line_number} of {self.path} is {line.strip()!r:.60}. Write YOLO's "
                    "`class x y width height` or `class x1 y1 x2 y2 x3 y3 ...`, from 0 to 1."
                ) from None
            yield self.class_names.get(class_index, ""), rasterise_polygon(points * size, size)

    def _parse_shape(self, fields: Sequence[str]) -> np.ndarray:
        """Return the (N, 2) corners. A trailing confidence is ignored."""
        values = np.array(fields, float)
        if len(values) < 6 or self.has_keypoints:
            centre_x, centre_y, width, height = values[:4]
            box = (centre_x - width / 2, centre_y - height / 2, width, height)
            points = compute_box_corners(box)
        else:
            points = values[: len(values) // 2 * 2].reshape(-1, 2)
        if not np.abs(points).max() <= _MAX_RELATIVE_COORDINATE:
            raise ValueError("the coordinates are not fractions")
        return points


def read_yolo_metadata(directory: Path) -> tuple[dict[int, str], bool]:
    """Return the class names of the YOLO labels in `directory`, and whether they have keypoints.

    The names are looked up there and in the two directories above, as in `data/labels/val`.
    """
    directory = make_absolute(directory)
    parents = (directory, directory.parent, directory.parent.parent)
    paths = [path for parent in parents for path in sorted(parent.glob("*.*"))]
    path = next((path for path in paths if path.name.lower() in _YOLO_NAME_FILES), None)
    if path is None:
        return {}, False
    with report_parse_errors(path, "a list of YOLO class names"):
        text = read_text_file(path, _MAX_FILE_BYTES)
        if path.suffix.lower() in (".txt", ".names"):
            return dict(enumerate(map(str.strip, text.strip().splitlines()))), False
        content = yaml.load(text, yaml.BaseLoader) or {}  # every scalar stays text, such as "no"
        names = content.get("names", {})
        entries = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(index): name for index, name in entries}, "kpt_shape" in content
