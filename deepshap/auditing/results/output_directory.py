"""The output directory: atomic writes that spare the user's files, and deletion of stale files."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from deepshap.auditing.results.ownership import (
    INTERNAL_DIRECTORY,
    create_overwrite_error,
    is_output,
)
from deepshap.auditing.results.records import ImageRecord
from deepshap.auditing.results.store import RecordStore
from deepshap.auditing.results.thumbnails import THUMBNAIL_DIRECTORY
from deepshap.auditing.results.value_files import ALL_SUFFIXES, FIGURE_SUFFIX
from deepshap.core.errors import DeepShapError, format_option

SUMMARY_FILE, CLASSES_FILE, GROUPS_FILE = "summary.csv", "classes.csv", "groups.csv"
FINDINGS_FILE, REPORT_FILE = "findings.json", "index.html"
# How each file starts if deepshap wrote it. The CSV files start with a byte order mark.
_FILE_PREFIXES = {
    SUMMARY_FILE: "\ufefffile,prediction",
    CLASSES_FILE: "\ufeffclass",
    GROUPS_FILE: "\ufeffcolumn,value",
    FINDINGS_FILE: '{\n "findings"',
    REPORT_FILE: "",
}
_FILE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".html", ".csv", ".npz")
_STAGING_DIRECTORY = f"{INTERNAL_DIRECTORY}/.staging"


class OutputDirectory:
    """One rank's access to an output directory that rank 0 has locked. It is thread-safe."""

    def __init__(self, path: Path, store: RecordStore, run_id: str) -> None:
        self.path, self.store, self.run_id = path, store, run_id
        self._staging_path = path / _STAGING_DIRECTORY / run_id

    def write_files(self, files: Mapping[str, bytes]) -> None:
        """Write `files` in order. A kill or a full disk leaves each file complete, old or new."""
        staged_paths = {name: self._staging_path / os.urandom(8).hex() for name in files}
        try:
            for name, staged_path in staged_paths.items():
                staged_path.write_bytes(files[name])
            for name, staged_path in staged_paths.items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                staged_path.replace(self.path / name)
        except BaseException:
            for staged_path in staged_paths.values():
                staged_path.unlink(missing_ok=True)
            raise

    def delete_value_files(self, record: ImageRecord, keep: Collection[str] = ()) -> None:
        """Delete the saved files of `record`, except those named in `keep`."""
        # The database may come from someone else, so its paths are not trusted.
        is_inside = not Path(record.name).anchor and ".." not in Path(record.name).parts
        if record.files and is_inside and is_output(self.path / (record.name + FIGURE_SUFFIX)):
            for name in (record.name + suffix for suffix in ALL_SUFFIXES):
                if name in record.files and name not in keep:
                    (self.path / name).unlink(missing_ok=True)

    def delete_thumbnails(self, keep: Collection[str]) -> None:
        """Delete every thumbnail whose relative path is not in `keep`."""
        for subdirectory in (self.path / THUMBNAIL_DIRECTORY).glob("*/"):
            for name in os.listdir(subdirectory):  # noqa: PTH208
                if f"{THUMBNAIL_DIRECTORY}/{subdirectory.name}/{name}" not in keep:
                    (subdirectory / name).unlink()

    def revoke_verdict(self) -> None:
        """Set "passed" to false in an earlier findings.json, whose findings remain usable."""
        with suppress(FileNotFoundError, ValueError):
            content = json.loads((self.path / FINDINGS_FILE).read_bytes())
            self.write_files({FINDINGS_FILE: encode_json(content | {"passed": False})})


def encode_json(content: object) -> bytes:
    """Encode the content of findings.json."""
    return json.dumps(content, indent=1).encode()


@contextmanager
def lock_output_directory(path: Path) -> Iterator[OutputDirectory]:
    """Create the directory if necessary, and reserve it for this run. Rank 0 calls this.

    Raises:
        DeepShapError: If `path` is a file, holds a user's file under the name of a summary, or
            is in use by another run.
    """
    is_file_name = path.suffix.lower() in _FILE_SUFFIXES and not path.exists()
    if is_file_name or (path.exists() and not path.is_dir()):
        raise DeepShapError(f"{path} names a file. Set {format_option('out')} to a directory.")
    for name in _FILE_PREFIXES:
        if os.path.lexists(path / name) and not _is_own_summary(path, name):
            raise create_overwrite_error(path / name)
    (path / INTERNAL_DIRECTORY).mkdir(parents=True, exist_ok=True)
    with closing(RecordStore(path / INTERNAL_DIRECTORY)) as store:
        staging_path = path / _STAGING_DIRECTORY
        shutil.rmtree(staging_path, ignore_errors=True)  # left by a killed run
        staging_path.mkdir(exist_ok=True)
        try:
            store.merge_rank_databases()
            _migrate_json_records(path, store)
            yield OutputDirectory(path, store, Path(tempfile.mkdtemp(dir=staging_path)).name)
        finally:
            shutil.rmtree(staging_path, ignore_errors=True)


@contextmanager
def join_output_directory(path: Path, run_id: str, rank: int) -> Iterator[OutputDirectory]:
    """Open the directory that rank 0 has locked under `run_id`, with a database for `rank`."""
    if not (path / _STAGING_DIRECTORY / run_id).is_dir():
        raise DeepShapError(
            f"{format_option('out', path)} is not the directory that rank 0 created. "
            "It must be on a filesystem that all ranks share."
        )
    with closing(RecordStore(path / INTERNAL_DIRECTORY, rank)) as store:
        yield OutputDirectory(path, store, run_id)


def _is_own_summary(path: Path, name: str) -> bool:
    if not (path / INTERNAL_DIRECTORY).is_dir() or not (path / name).is_file():
        return False
    prefix = _FILE_PREFIXES[name].encode()
    with (path / name).open("rb") as file:
        return file.read(len(prefix)) in (prefix, b"")


def _migrate_json_records(path: Path, store: RecordStore) -> None:
    """Import from the records of version 0.2.0 which image each saved file belongs to."""
    directory = path / INTERNAL_DIRECTORY / ".records"
    records = []
    for file in directory.glob("*.json"):
        with suppress(ValueError, TypeError, KeyError):
            _, fields = json.loads(file.read_bytes())
            files, file_digest = dict.fromkeys(fields["files"], 0), fields["stamp"]["content"]
            source = "unknown" if fields["source"] else ""
            records.append(
                ImageRecord(fields["name"], files=files, source=source, file_digest=file_digest)
            )
    store.save_records(records)
    shutil.rmtree(directory, ignore_errors=True)
