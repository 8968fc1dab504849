"""Which image file a stored record belongs to, in a directory that several runs have used."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from deepshap.auditing.data.samples import Sample
from deepshap.auditing.results.digests import compute_file_digest, compute_path_digest
from deepshap.auditing.results.output_directory import OutputDirectory
from deepshap.auditing.results.records import ImageRecord


def compute_source(sample: Sample) -> str:
    """Return the value of `ImageRecord.source`, which is empty if `sample` has no file."""
    return compute_path_digest(_get_root(sample)) if sample.path else ""


def resolve_name_collisions(
    samples: Sequence[Sample], records: Mapping[str, ImageRecord]
) -> list[Sample]:
    """Prefix a sample's name with its parent directories if it names another image's files."""
    used_names = {sample.name for sample in samples}

    def is_available(sample: Sample) -> bool:
        record = records.get(sample.name)
        if not (record and record.files and record.source and sample.path):
            return True
        with suppress(OSError):  # an unreadable image writes nothing
            is_same_path = record.source == compute_source(sample)
            return is_same_path or record.file_digest == compute_file_digest(sample.path)
        return True

    def rename_sample(sample: Sample) -> Sample:
        root = Path(_get_root(sample))
        parts = (compute_source(sample), *root.parts[1:])
        for depth in range(1, len(parts) + 1):
            renamed = replace(sample, name="/".join([*parts[-depth:], sample.name]))
            if renamed.name not in used_names and is_available(renamed):
                break
        used_names.add(renamed.name)
        return renamed

    return [sample if is_available(sample) else rename_sample(sample) for sample in samples]


def delete_absent_images(
    directory: OutputDirectory,
    samples: Sequence[Sample],
    stored: Mapping[str, ImageRecord],
    current: Mapping[str, ImageRecord],
) -> None:
    """Delete what earlier runs kept of the images that have no result in this audit.

    An audit's directory is passed on, and a record contains a small preview, so it is always
    emptied. The saved files are deleted only if the image's file is known to have been deleted.

    Args:
        directory: The output directory.
        samples: The images of this run.
        stored: The records of earlier runs, by name.
        current: The records of this run, by name.
    """
    absent = [r for name, r in stored.items() if name not in current or current[name].error]
    deleted_names = _find_deleted_images(samples, absent) if absent else set()
    for name in deleted_names:
        directory.delete_value_files(stored[name])
    directory.store.delete_records(
        r.name for r in absent if r.attributions or r.name in deleted_names
    )
    directory.store.save_records(
        ImageRecord(r.name, files=r.files, source=r.source, file_digest=r.file_digest)
        for r in absent
        if r.files and r.name not in deleted_names
    )


def _find_deleted_images(samples: Sequence[Sample], records: Sequence[ImageRecord]) -> set[str]:
    """Return the names of the `records` whose images have gone from the source of `samples`."""
    roots = {Path(root) for root in {_get_root(sample) for sample in samples if sample.path}}
    roots_by_source = {
        compute_path_digest(os.path.join(directory, "")): directory  # noqa: PTH118
        for root in roots
        for directory in (root, *root.parents)
    }
    return {
        record.name
        for record in records
        if (root := roots_by_source.get(record.source)) and not (root / record.name).exists()
    }


def _get_root(sample: Sample) -> str:
    """Return the sample's absolute path without its name, which leaves a trailing separator."""
    assert sample.path is not None
    return os.path.abspath(sample.path).removesuffix(os.path.normpath(sample.name))  # noqa: PTH100
