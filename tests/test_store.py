"""Atomic commits, locking and error reporting of the array store."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import read_all_files

from svcil_jax.errors import InputError
from svcil_jax.storage import arrays
from svcil_jax.storage import store as store_module
from svcil_jax.storage.directory import FORMAT_VERSION
from svcil_jax.storage.store import Store

OLD_TREE = {
    "a": {"b": np.arange(6, dtype=np.float32).reshape(2, 3)},
    "empty": np.zeros((0, 4), np.uint8),
}
NEW_TREE = {"a": {"b": np.ones(2, np.int32)}, "scalar": np.asarray(np.float32(2))}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "model", "model")
    with store.acquire_write_lock():
        store.commit({"name": "old"}, OLD_TREE)
    return store


def count_generations(store):
    return len(list(store.path.glob("arrays-*")))


def test_commit_replaces_record_and_arrays(store):
    np.testing.assert_equal(store.load()[1], OLD_TREE)
    store.commit({"name": "new"}, NEW_TREE)
    record, tree = store.load()
    assert record["name"] == "new"
    assert record["format"] == FORMAT_VERSION
    np.testing.assert_equal(tree, NEW_TREE)
    assert count_generations(store) == 1


@pytest.mark.parametrize(
    ("owner", "name", "expected"),
    [
        pytest.param(store_module, "save_arrays", OLD_TREE, id="saving arrays"),
        pytest.param(Path, "replace", OLD_TREE, id="replacing the record"),
        pytest.param(shutil, "rmtree", NEW_TREE, id="removing the old generation"),
    ],
)
def test_failed_commit_leaves_complete_generation(store, monkeypatch, owner, name, expected):
    def raise_disk_full(path, *_):
        if name == "save_arrays":
            (path / "partial").mkdir(parents=True)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(owner, name, raise_disk_full)
        store.commit({}, NEW_TREE)
    np.testing.assert_equal(store.load()[1], expected)
    store.commit({}, NEW_TREE)
    assert count_generations(store) == 1


def test_load_retries_after_concurrent_commit(store, monkeypatch):
    def restore_after_commit(path):
        monkeypatch.undo()
        store.commit({}, NEW_TREE)
        return arrays.restore_arrays(path)

    monkeypatch.setattr(store_module, "restore_arrays", restore_after_commit)
    np.testing.assert_equal(store.load()[1], NEW_TREE)


def test_stored_files_omit_absolute_path(store):
    assert not any(bytes(store.path) in content for content in read_all_files(store.path).values())


def test_write_lock_rejects_second_writer(store):
    with (
        store.acquire_write_lock(),
        pytest.raises(InputError, match="Another process"),
        store.acquire_write_lock(),
    ):
        pass


def test_write_lock_rejects_unmanaged_path_without_modifying_it(tmp_path):
    (tmp_path / "thesis.tex").write_text("user content")
    expected = read_all_files(tmp_path)
    for path in tmp_path, tmp_path / "thesis.tex":
        with (
            pytest.raises(InputError, match="neither empty nor"),
            Store(path, "model").acquire_write_lock(),
        ):
            pass
    assert read_all_files(tmp_path) == expected


@pytest.mark.parametrize("pattern", ["svcil-model.json", "arrays-*/**/*"])
def test_load_rejects_truncated_files(store, pattern):
    for file in filter(Path.is_file, store.path.glob(pattern)):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="truncated or damaged"):
        store.load()


def test_load_rejects_checksum_mismatch(store):
    (arrays_path,) = store.path.glob("arrays-*")
    shutil.rmtree(arrays_path)
    arrays.save_arrays(arrays_path, {"a/b": OLD_TREE["a"]["b"] + 1})
    with pytest.raises(InputError, match="truncated or damaged"):
        store.load()


def test_load_rejects_newer_format(store):
    store.record_path.write_text(json.dumps(store.read() | {"format": FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade svcil-jax"):
        store.load()


def create_wrapped_error(cause):
    error = Exception("Encountered error while reading array index")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "expected_errno"),
    [
        (OSError(errno.EIO, "Input/output error"), errno.EIO),
        (ValueError("Failed to open file [os_error_code='24']"), errno.EMFILE),
        (create_wrapped_error(ValueError("Failed to read [os_error_code='5']")), errno.EIO),
        (create_wrapped_error(MemoryError()), errno.ENOMEM),
        (RuntimeError("can't start new thread"), errno.ENOMEM),
    ],
)
def test_load_reports_system_error(store, monkeypatch, error, expected_errno):
    monkeypatch.setattr(ocp.Checkpointer, "restore", Mock(side_effect=error))
    with pytest.raises(OSError, match=os.strerror(expected_errno)):
        store.load()


@pytest.mark.parametrize("error", [RuntimeError("Unable to initialize backend"), MemoryError()])
def test_load_does_not_report_startup_failure_as_corruption(store, monkeypatch, error):
    monkeypatch.setattr(arrays, "_create_checkpointer", Mock(side_effect=error))
    with pytest.raises(type(error)):
        store.load()


@pytest.mark.parametrize("method", [Store.load, Store.read_verified_record])
def test_store_reports_missing_arrays_as_corruption(store, method):
    shutil.rmtree(store.path / "arrays-1")
    with pytest.raises(InputError, match="truncated or damaged"):
        method(store)


# Prints the outcome of loading with each path unreadable, then under each file descriptor limit.
RESTRICTED_READER = """
import json, os, resource, shutil, sys, tempfile
from pathlib import Path
from svcil_jax.storage.store import Store

def get_outcome(read):
    try:
        read()
    except Exception as error:
        return str(error)
    return "loaded"

outcomes = {"permissions": [], "descriptors": []}
with tempfile.TemporaryDirectory() as directory:
    store = Store(Path(shutil.copytree(sys.argv[1], f"{directory}/model")), "model")
    store.load()
    paths, user_id = [store.path, *store.path.rglob("*")], os.geteuid()
    for path in Path(directory), *paths:
        path.chmod(0o755)
    for path in paths:
        path.chmod(0)
        os.seteuid(user_id or 65534)  # Permissions do not apply to root.
        outcomes["permissions"] += map(get_outcome, [store.load, store.read_verified_record])
        os.seteuid(user_id)
        path.chmod(0o755)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    for limit in range(3, 16):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limits[1]))
        outcomes["descriptors"] += map(get_outcome, [store.load, store.read_verified_record])
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(json.dumps(outcomes))
"""


def test_store_reports_denied_permission_and_descriptor_limit(store):
    output = subprocess.check_output([sys.executable, "-c", RESTRICTED_READER, store.path])
    causes = {
        name: {outcome.partition(":")[0] for outcome in outcomes} - {"loaded"}
        for name, outcomes in json.loads(output).items()
    }
    assert causes["permissions"] == {"[Errno 13] Permission denied"}
    assert causes["descriptors"] == {"[Errno 24] Too many open files"}
