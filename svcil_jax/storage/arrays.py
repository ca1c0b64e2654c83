"""Named arrays on disk. This is the only module that imports Orbax."""

import errno
import os
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

_MISSING_FILE_ERRNOS = errno.ENOENT, errno.ENOTDIR, errno.EISDIR
# TensorStore raises ValueError, with the errno only in its message.
_TENSORSTORE_ERRNO = re.compile(r"os_error_code='(\d+)'")
_ALLOCATION_FAILURE = re.compile(r"^RESOURCE_EXHAUSTED|std::bad_alloc|can't start new thread")


def save_arrays(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Write arrays as an Orbax checkpoint.

    Args:
        path: The directory to create.
        arrays: Non-empty arrays by name.

    Raises:
        OSError: If the write fails. The partial checkpoint is deleted.
    """
    try:
        with _create_checkpointer() as checkpointer:
            checkpointer.save(path.resolve(), arrays)
        # Orbax writes the absolute path into this marker, which a shared model must not disclose.
        (path / "commit_success.txt").write_text("")
    except (OSError, ValueError) as error:  # TensorStore raises ValueError for a full disk.
        for partial_path in path.parent.glob(f"{path.name}*"):
            shutil.rmtree(partial_path)
        cause = str(error).split(" [")[0]
        raise OSError(f"Could not write to {path.parent}, which is unchanged: {cause}") from error


def restore_arrays(path: Path) -> dict[str, np.ndarray]:
    """Read the arrays that `save_arrays` wrote.

    Args:
        path: The checkpoint's directory.

    Returns:
        Host arrays by name, so that a checkpoint is independent of the devices that wrote it.

    Raises:
        OSError: If the system denied access, ran out of a resource or had an I/O error.
        ValueError: If the files are missing or corrupt.
    """
    with _create_checkpointer() as checkpointer:
        try:
            return checkpointer.restore(path.resolve())
        except ImportError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many types for either cause.
            if code := _find_system_errno(error):
                raise OSError(code, os.strerror(code), str(path)) from error
            # Orbax reports an inaccessible file as missing.
            for file in list_files(path):
                file.open("rb").close()
            raise ValueError(f"The arrays in {path} are missing or corrupt.") from error


def list_files(directory: Path) -> list[Path]:
    """List the files under `directory`. Unlike `Path.rglob`, raise OSError if it is unreadable."""

    def raise_unless_missing(error: OSError) -> None:
        if error.errno not in _MISSING_FILE_ERRNOS:
            raise error

    entries = directory.walk(on_error=raise_unless_missing, follow_symlinks=True)
    return [parent / name for parent, _, names in entries for name in names]


def _find_system_errno(error: BaseException) -> int | None:
    """Return the errno of a system failure in an exception chain, ignoring missing files."""
    code = getattr(error, "errno", None)
    if match := _TENSORSTORE_ERRNO.search(str(error)):
        code = int(match[1])
    elif isinstance(error, MemoryError) or _ALLOCATION_FAILURE.search(str(error)):
        code = errno.ENOMEM
    if code and code not in _MISSING_FILE_ERRNOS:
        return code
    return _find_system_errno(cause) if (cause := error.__cause__ or error.__context__) else None


def _create_checkpointer() -> Any:
    import jax  # Lazy, so that reading a record does not import JAX.
    import orbax.checkpoint as ocp

    # By default, Orbax waits for every process of a cluster.
    index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(primary_host=index, active_processes={index})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)
