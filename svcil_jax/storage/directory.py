"""Atomic file writes, and directories with a versioned JSON record and a write lock."""

import errno
import json
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from svcil_jax.errors import InputError
from svcil_jax.runtime.cluster import run_on_primary_process

type Record = dict[str, Any]  # a JSON object

FORMAT_VERSION = 7
_LOCK_NAME, _TEMPORARY_NAME, _ASSETS_NAME = ".svcil-lock", ".svcil-draft", "svcil-backbone"
# Left by a file manager, or by a writer that was killed before it wrote the first record.
_IGNORED_FILE_NAMES = {_LOCK_NAME, _TEMPORARY_NAME, _ASSETS_NAME, ".DS_Store"}
_LOCK_TIMEOUT_SECONDS = 600


def is_regular_file(path: Path) -> bool:
    """Return whether `path` is a file. Unlike `Path.is_file`, raise permission and I/O errors."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False


@run_on_primary_process
def write_bytes(path: Path, content: bytes) -> None:
    """Write an output file atomically. Of concurrent writers, the last to finish wins.

    Args:
        path: The destination. A symlink is followed, and a device or pipe is written in place.
        content: The complete contents of the file.

    Raises:
        OSError: If the file is read-only or the write fails. An existing file is unchanged.
    """
    if path.exists() and not path.is_file():
        path.write_bytes(content)
    elif path.exists() and not os.access(path, os.W_OK):  # A rename would ignore the file's mode.
        raise OSError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    else:
        _replace_file(path.resolve(), content, f".{secrets.token_hex(8)}{_TEMPORARY_NAME}")


@run_on_primary_process
def write_text(path: Path, text: str) -> None:
    """Atomically write `text` to `path`, in a managed directory whose lock the caller holds."""
    _replace_file(path, text.encode(), _TEMPORARY_NAME)


def write_json(path: Path, value: object) -> None:
    """Atomically write `value` to `path` as JSON. The caller holds the directory's lock."""
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False) + "\n")


def _replace_file(path: Path, content: bytes, temporary_name: str) -> None:
    temporary_path = path.with_name(temporary_name)
    try:
        with temporary_path.open("wb") as file:
            # This fails on file systems without permissions, or if the user is not in the group.
            with suppress(FileNotFoundError, PermissionError):
                previous = path.stat()
                temporary_path.chmod(stat.S_IMODE(previous.st_mode))
                if previous.st_gid != temporary_path.stat().st_gid:
                    shutil.chown(temporary_path, group=previous.st_gid)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        if error.errno:  # Name the destination, not the temporary file.
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _is_empty_directory(path: Path) -> bool:
    return path.is_dir() and {entry.name for entry in path.iterdir()} <= _IGNORED_FILE_NAMES


@dataclass(frozen=True)
class ManagedDirectory:
    """A directory that svcil owns, identified by a JSON record with a format version.

    In a cluster, only the primary process accesses it.

    Attributes:
        path: The directory, which need not exist yet.
        kind: "model", "run" or "checkpoint".
    """

    path: Path
    kind: str

    @property
    def record_path(self) -> Path:
        """The file of the JSON record."""
        return self.path / f"svcil-{self.kind}.json"

    @property
    def assets_directory(self) -> Path:
        """The subdirectory for immutable files, which are written before the first record."""
        return self.path / _ASSETS_NAME

    @run_on_primary_process
    def exists(self) -> bool:
        """Return whether the record exists."""
        return is_regular_file(self.record_path)

    def read(self) -> dict[str, Any]:
        """Return the record.

        Raises:
            InputError: If it is missing, corrupt, or in a format newer than `FORMAT_VERSION`.
        """
        return self.parse_record(self.read_content())

    @run_on_primary_process
    def read_content(self) -> bytes:
        """Return the bytes of the record's file, or raise InputError if it is missing."""
        if not self.exists():
            raise InputError(f"{self.path} holds no {self.kind}: it lacks {self.record_path.name}.")
        return self.record_path.read_bytes()

    def parse_record(self, content: bytes) -> Record:
        """Parse the result of `read_content`, or raise InputError if it is invalid or too new."""
        try:
            record = json.loads(content)
            if record["format"] <= FORMAT_VERSION:
                return record
        except ValueError, KeyError, TypeError:
            raise self.build_corruption_error(f"{self.record_path.name} is invalid") from None
        raise InputError(
            f"{self.path} has format {record['format']}, but this release supports formats up to "
            f"{FORMAT_VERSION}. Upgrade svcil-jax."
        )

    def write(self, record: Record) -> None:
        """Atomically replace the record, with the current format version as its first field."""
        write_json(self.record_path, {"format": None} | record | {"format": FORMAT_VERSION})

    @run_on_primary_process
    def remove(self) -> None:
        """Delete the record and the assets. The caller holds the write lock."""
        self.record_path.unlink(missing_ok=True)
        shutil.rmtree(self.assets_directory, ignore_errors=True)

    def build_corruption_error(self, cause: str) -> InputError:
        """Return the error for corrupt contents, with `cause` in its message."""
        return InputError(
            f"The {self.kind} in {self.path} is truncated or damaged: {cause}. "
            "Restore it from a backup, or delete it."
        )

    @contextmanager
    def acquire_write_lock(self, *, wait: bool = False) -> Iterator[None]:
        """Hold the exclusive write lock within a `with` block, creating the directory if needed.

        Args:
            wait: Whether to wait up to ten minutes for another writer, instead of failing at once.

        Raises:
            InputError: If another writer holds the lock, or `check_ownership` fails.
        """
        with ExitStack() as stack:
            self._enter_lock(stack, _LOCK_TIMEOUT_SECONDS if wait else 0)
            yield

    @run_on_primary_process
    def check_ownership(self) -> None:
        """Raise InputError unless the path is absent, an empty directory, or has a record."""
        if self.path.exists() and not _is_empty_directory(self.path) and not self.exists():
            raise InputError(
                f"{self.path} is neither empty nor a svcil {self.kind}. Choose another directory."
            )

    @run_on_primary_process
    def _enter_lock(self, stack: ExitStack, timeout_seconds: float) -> None:
        self.check_ownership()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(FileLock(self.path / _LOCK_NAME, timeout=timeout_seconds))
        except Timeout:
            raise InputError(f"Another process is writing to {self.path}. Retry later.") from None
