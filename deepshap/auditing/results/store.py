"""The SQLite database that caches records and search results between runs.

Network filesystems cannot share a SQLite file between machines, so every file has one process:
rank 0 owns the main database, and each other rank appends to a file that rank 0 merges later.
"""

import io
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from deepshap.auditing.results.records import ImageRecord
from deepshap.core.errors import DeepShapError, format_option

_DATABASE_NAME = "records.sqlite"
_RANK_DATABASE_NAME = "records-rank{}.sqlite"
# The exclusive lock also reserves the output directory. Unlike flock, it is not inherited by
# forked DataLoader workers, which outlive a killed process by some seconds.
_SETUP_SCRIPT = """
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS records (name BLOB PRIMARY KEY, fields TEXT, payload BLOB);
CREATE TABLE IF NOT EXISTS searches (key TEXT, findings TEXT);
COMMIT;
"""
_INSERT_RECORD = "INSERT OR REPLACE INTO records VALUES (?, ?, ?)"
_DAMAGE_ERRORS = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_BYTE_COUNT_KEY = "$bytes"


class RecordStore:
    """One process's database. Its methods are thread-safe, and each is one transaction.

    Args:
        directory: The directory of the database files. It must exist.
        rank: The rank of this process.

    Raises:
        DeepShapError: If another run holds the database, or if it cannot be written.
    """

    def __init__(self, directory: Path, rank: int = 0) -> None:
        self._path = directory / (_RANK_DATABASE_NAME.format(rank) if rank else _DATABASE_NAME)
        self._lock = threading.Lock()
        with _translate_errors(self._path):
            self._connection = _open_connection(self._path)

    def close(self) -> None:
        """Release the database and its lock."""
        self._connection.close()

    def load_records(self) -> dict[str, ImageRecord]:
        """Return the stored records by name, without any that this version cannot decode."""
        records = {}
        with self._open_transaction() as connection:
            for fields, payload in connection.execute("SELECT fields, payload FROM records"):
                with suppress(ValueError, TypeError, KeyError):
                    record = _decode_record(fields, payload)
                    records[record.name] = record
        return records

    def save_records(self, records: Iterable[ImageRecord]) -> None:
        """Insert `records`, replacing those with the same names."""
        rows = [(_encode_name(record.name), *_encode_record(record)) for record in records]
        with self._open_transaction() as connection:
            connection.executemany(_INSERT_RECORD, rows)

    def delete_records(self, names: Iterable[str]) -> None:
        """Delete the named records, and the cached search if it may show one of their images."""
        with self._open_transaction() as connection:
            rows = [(_encode_name(name),) for name in names]
            connection.executemany("DELETE FROM records WHERE name = ?", rows)
            if rows:
                connection.execute("DELETE FROM searches")

    def merge_rank_databases(self) -> None:
        """Move the records that other ranks have written into this database."""
        for path in sorted(self._path.parent.glob(_RANK_DATABASE_NAME.format("*"))):
            with _translate_errors(path):
                rank_connection = _open_connection(path)
            with closing(rank_connection), self._open_transaction() as connection:
                rows = rank_connection.execute("SELECT name, fields, payload FROM records")
                connection.executemany(_INSERT_RECORD, rows)
            path.unlink()

    def load_search(self, key: str) -> dict[str, Any] | None:
        """Return the JSON of the findings that were saved under `key`, or None."""
        with self._open_transaction() as connection:
            query = connection.execute("SELECT findings FROM searches WHERE key = ?", (key,))
            row = query.fetchone()
        return json.loads(row[0]) if row else None

    def save_search(self, key: str, findings: dict[str, Any]) -> None:
        """Replace the cached search."""
        with self._open_transaction() as connection:
            connection.execute("DELETE FROM searches")
            connection.execute("INSERT INTO searches VALUES (?, ?)", (key, json.dumps(findings)))

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _translate_errors(self._path), self._connection:
            yield self._connection


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise DeepShapError(
                f"another run is writing to {path.parent.parent}. "
                f"Wait for it, or set {format_option('out')} to another directory."
            ) from None
        remedy = (
            "Delete that file, which is only a cache"
            if error.sqlite_errorcode in _DAMAGE_ERRORS
            else "Check the free disk space and the permissions"
        )
        raise DeepShapError(
            f"cannot use {path}: {error}. {remedy}, then run the same command again."
        ) from None


def _open_connection(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=0, check_same_thread=False)
    try:
        connection.executescript(_SETUP_SCRIPT)
    except sqlite3.DatabaseError:
        connection.close()
        raise
    return connection


def _encode_name(name: str) -> bytes:
    """Encode a file name that may hold undecodable bytes, which SQLite rejects as text."""
    return name.encode(errors="surrogatepass")


def _encode_record(record: ImageRecord) -> tuple[str, bytes]:
    """Return the fields as JSON, and all `bytes` fields concatenated in the same order."""
    chunks = []

    def encode_value(value: Any) -> Any:
        if not isinstance(value, bytes):
            return vars(value)
        chunks.append(value)
        return {_BYTE_COUNT_KEY: len(value)}

    return json.dumps(record, default=encode_value, separators=(",", ":")), b"".join(chunks)


def _decode_record(fields: str, payload: bytes) -> ImageRecord:
    stream = io.BytesIO(payload)

    def decode_value(value: dict[str, Any]) -> Any:
        return stream.read(value[_BYTE_COUNT_KEY]) if _BYTE_COUNT_KEY in value else value

    return ImageRecord.from_dict(json.loads(fields, object_hook=decode_value))
