"""Which annotation belongs to which image."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from deepshap.auditing.data.annotation_formats import (
    VocFile,
    YoloFile,
    read_coco,
    read_xml_file,
    read_yolo_metadata,
)
from deepshap.auditing.data.annotations import Annotation, MaskImage
from deepshap.auditing.data.samples import Sample, make_absolute
from deepshap.core.errors import DeepShapError, format_option

PathParts = tuple[str, ...]

_MASK_ENDING = re.compile(r"[_.-](mask|seg|segmentation|gt)$", re.IGNORECASE)
_SPLIT_NAME = re.compile(r"(train|val|test)(ing|id|idation)?[_-]?\d*", re.IGNORECASE)


class _Precedence(IntEnum):
    """Decides between several files for one image, such as a.xml beside a copy of a.jpg."""

    PLAIN_IMAGE = 0
    YOLO = 1
    IMAGE_WITH_ENDING = 2
    STRUCTURED = 3


class _Candidate(NamedTuple):
    directories: PathParts
    image_name: str  # the image's file name, with or without its extension
    precedence: _Precedence
    annotation: Annotation


def match_annotations(
    source: Path, samples: Sequence[Sample]
) -> tuple[list[Sample], list[Annotation | None]]:
    """Find each sample's annotation by its file name and its directories.

    Args:
        source: A COCO JSON file, or a directory of mask images, Pascal VOC files or YOLO labels.
        samples: The images. They may include the mask files, if those lie among them.

    Returns:
        The samples that are not masks themselves, and the annotation of each or None.

    Raises:
        DeepShapError: If `source` is unreadable or matches no image, or if a match is ambiguous.
    """
    paths = [make_absolute(sample.path or sample.name) for sample in samples]
    root = make_absolute(source)
    inner_paths = {path for path in paths if path.parts[: len(root.parts)] == root.parts}
    # A directory of masks among the data holds only masks. One that holds all images is shared.
    is_shared = len(inner_paths) == len(set(paths))
    mask_paths = set() if is_shared else inner_paths
    images = [(s, path) for s, path in zip(samples, paths, strict=True) if path not in mask_paths]
    image_names = {name for _, path in images for name in _list_names(path)}
    candidates = [
        candidate
        for candidate in _list_candidates(source, image_names, inner_paths - mask_paths)
        if candidate.image_name in image_names
    ]
    mask_paths = {make_absolute(candidate.annotation.path) for candidate in candidates}
    images = [(sample, path) for sample, path in images if path not in mask_paths]

    # An annotation's directories must end its image's, without those that all annotations share.
    shared_depth = len(os.path.commonprefix([c.directories for c in candidates]))  # noqa: RUF071
    for depth in range(shared_depth + 1):
        matches = _match_candidates(candidates, depth, [path for _, path in images], root)
        if any(matches):
            matched_samples = [sample for sample, _ in images]
            _refuse_shared_annotations(matched_samples, matches)
            return matched_samples, matches
    for path in source.glob("*.xml"):
        read_xml_file(path)  # refuses CVAT's format by name
    raise DeepShapError(
        f"no image, such as {samples[0].name}, has a mask in {source}. Keep masks apart from the "
        "images, and give each the name and the directories of its image."
    )


def _list_candidates(
    source: Path, image_names: set[str], image_paths: set[Path]
) -> Iterator[_Candidate]:
    if source.is_file() and source.suffix.lower() == ".json":
        for file_name, objects in read_coco(source).items():
            parts = re.split(r"[\\/]+", file_name.strip())
            *parents, name = (_normalise_unicode(part) for part in parts if part != ".")
            name = _normalise_file_name(name)
            yield _Candidate(tuple(parents), name, _Precedence.STRUCTURED, objects)
        return
    if not source.exists():
        raise DeepShapError(
            f"{source} does not exist. Give {format_option('masks')} a COCO JSON file, or a "
            "directory of mask images, Pascal VOC files or YOLO labels."
        )
    if source.is_file() and source.suffix.lower() == ".xml":
        read_xml_file(source)
    read_metadata = cache(read_yolo_metadata)
    root = source if source.is_dir() else source.parent
    for path in _list_files(source):
        directories = tuple(map(_normalise_unicode, path.parts[len(root.parts) : -1]))
        stem, suffix = _normalise_file_name(path.stem), path.suffix.lower()
        if suffix == ".xml":
            yield _Candidate(directories, stem, _Precedence.STRUCTURED, VocFile(path))
        elif suffix == ".txt" and stem in image_names:
            annotation = YoloFile(path, *read_metadata(root))
            yield _Candidate(directories, stem, _Precedence.YOLO, annotation)
        elif suffix in Image.registered_extensions():
            # The mask of an image named ski_mask.jpg is ski_mask.png.
            if stem in image_names and make_absolute(path) not in image_paths:
                yield _Candidate(directories, stem, _Precedence.PLAIN_IMAGE, MaskImage(path))
            elif _MASK_ENDING.search(stem):
                name = _normalise_file_name(_MASK_ENDING.sub("", stem))
                yield _Candidate(directories, name, _Precedence.IMAGE_WITH_ENDING, MaskImage(path))


def _list_files(source: Path) -> list[Path]:
    """Return `source` or the files below it, except hidden ones."""
    if source.is_file():
        return [source]
    files, visited = [], set()
    for directory, subdirectories, names in os.walk(source, followlinks=True):
        is_cycle = (real_path := Path(directory).resolve()) in visited
        visited.add(real_path)
        subdirectories[:] = [] if is_cycle else sorted(n for n in subdirectories if n[0] != ".")
        files += [Path(directory, name) for name in sorted(names) if name[0] != "."]
    return files


def _normalise_unicode(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _normalise_file_name(name: str) -> str:
    """Return `name` with composed accents and one spelling of its extension: .JPEG becomes .jpg."""
    stem, dot, extension = _normalise_unicode(name).rpartition(".")
    return f"{stem}.{extension.lower().replace('jpeg', 'jpg')}" if dot else extension


def _list_names(path: Path) -> tuple[str, str]:
    """Return the names by which an annotation may refer to an image."""
    return _normalise_file_name(path.name), _normalise_file_name(path.stem)


def _match_candidates(
    candidates: Sequence[_Candidate], ignored_depth: int, paths: Sequence[Path], source: Path
) -> list[Annotation | None]:
    """Match `candidates`, without their first `ignored_depth` directories, to each path."""
    index = defaultdict(list)
    for candidate in candidates:
        index[candidate.directories[ignored_depth:], candidate.image_name].append(candidate)
    ignored = candidates[0].directories[:ignored_depth] if candidates else ()
    is_contradicted = cache(lambda directories: _is_other_directory(ignored, directories, source))

    def match_image(path: Path) -> Annotation | None:
        directories = tuple(map(_normalise_unicode, path.parts[:-1]))
        for start in range(1, len(directories) + 1):  # the longest match first
            for name in _list_names(path):
                if (matches := index.get((directories[start:], name))) is not None:
                    is_foreign = is_contradicted(directories[:start])
                    return None if is_foreign else _select_annotation(matches, path)
        return None

    return list(map(match_image, paths))


def _is_other_directory(ignored: PathParts, image_directories: PathParts, source: Path) -> bool:
    """Whether the `ignored` directories of an annotation are another split or class."""
    splits = [_find_split(directories) for directories in (ignored, image_directories)]
    if all(splits) and splits[0] != splits[1]:
        return True
    if not ignored or ignored[-1] in image_directories:
        return False
    sibling = Path(*image_directories).parent / ignored[-1]
    return sibling.is_dir() and not source.joinpath(*ignored).is_relative_to(sibling)


def _find_split(directories: PathParts) -> str | None:
    matches = filter(None, map(_SPLIT_NAME.fullmatch, reversed(directories)))
    return next((match[1].lower() for match in matches), None)


def _select_annotation(matches: Sequence[_Candidate], path: Path) -> Annotation:
    first, *others = sorted(matches, key=lambda match: match.precedence, reverse=True)
    if others and others[0].precedence == first.precedence:
        raise DeepShapError(
            f"{path.name} has two annotations, in {first.annotation.path} and in "
            f"{others[0].annotation.path}. Keep one of them."
        )
    return first.annotation


def _refuse_shared_annotations(
    samples: Sequence[Sample], annotations: Sequence[Annotation | None]
) -> None:
    owners: dict[int, Sample] = {}
    for sample, annotation in zip(samples, annotations, strict=True):
        if annotation and (owner := owners.setdefault(id(annotation), sample)) is not sample:
            raise DeepShapError(
                f"a mask in {annotation.path} fits both {owner.name} and {sample.name}. "
                "Give each mask the directories and the extension of its image."
            )
