"""A stored model remains consistent when writers are killed, fail or run concurrently."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import orbax.checkpoint as ocp
import pytest
from helpers import make_images, read_all_files, write_class_images

from svcil_jax import Classifier
from svcil_jax.errors import InputError
from svcil_jax.runtime.monitor import Monitor

# Runs a command on successive copies of a model. Each child process sends itself SIGKILL at a later
# file system mutation than the last, until one exits normally. Forking avoids repeated imports.
KILL_SCRIPT = """
import itertools, os, shutil, signal, sys
import orbax.checkpoint, svcil_jax.classifier.methods.frozen, svcil_jax.cli.learn
from svcil_jax import Classifier
from svcil_jax.main import main

model_path, command, *arguments = sys.argv[1:]
for kill_index in itertools.count(0, int(os.environ["STRIDE"])):
    copy_path, countdown = f"{model_path}-{kill_index:03}", itertools.count(kill_index, -1)
    if os.path.exists(model_path):
        shutil.copytree(model_path, copy_path)
    def audit_hook(event, args):
        mutates = event in ("os.rename", "os.mkdir", "shutil.rmtree", "shutil.copyfile")
        mutates |= event == "os.rmdir" or (event == "open" and "w" in str(args[1]))
        if mutates and (copy_path in str(args) or event == "os.rmdir") and not next(countdown):
            os.kill(os.getpid(), signal.SIGKILL)
    if not (child_pid := os.fork()):
        sys.addaudithook(audit_hook)
        os._exit(main([command, copy_path, *arguments]))
    if (status := os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.fixture
def model_path(backbone_directory, tmp_path):
    path = tmp_path / "model"
    classifier = Classifier.create(path, {"backbone.name": backbone_directory})
    classifier.learn(write_class_images(tmp_path / "old", ["cat", "dog", "hamster"]))
    return path


def run_with_kills(model_path, *arguments, stride):
    """Return the copies that `KILL_SCRIPT` leaves. The command completed only on the last one."""
    command = [sys.executable, "-c", KILL_SCRIPT, model_path, *arguments]
    subprocess.run(command, check=True, env=os.environ | {"STRIDE": str(stride)})
    return sorted(model_path.parent.glob("model-*"))


@pytest.mark.parametrize("command", ["learn", "forget"])
def test_killed_writer_leaves_old_or_new_model(svcil, model_path, tmp_path, command):
    argument = write_class_images(tmp_path / "new", ["parrot"]) if command == "learn" else "dog"
    copies = run_with_kills(model_path, command, argument, stride=2)
    old_state, *killed_states, new_state = (
        (tuple(model.classes), model.checksum)
        for model in map(Classifier.open, [model_path, *copies])
    )
    assert len(killed_states) >= 6
    assert set(killed_states) == {old_state, new_state}
    for copy in copies[:-1]:
        svcil(command, copy, argument)
        assert Classifier.open(copy).checksum == new_state[1]
        assert len(list(copy.glob("arrays-*"))) == 1


def test_killed_first_learn_can_be_repeated(svcil, backbone_directory, tmp_path):
    arguments = write_class_images(tmp_path / "new", ["cat"]), "--backbone.name", backbone_directory
    *killed_copies, completed = run_with_kills(tmp_path / "model", "learn", *arguments, stride=6)
    assert len(killed_copies) >= 3
    for copy in killed_copies:
        assert svcil("learn", copy, *arguments)[0] == 0
        assert Classifier.open(copy).checksum == Classifier.open(completed).checksum


def test_concurrent_writers_either_commit_or_are_rejected(model_path, tmp_path):
    directories = {
        name: write_class_images(tmp_path / name, [name], 40) for name in ("parrot", "snake")
    }
    command = [sys.executable, "-m", "svcil_jax.main", "learn", model_path]
    with ThreadPoolExecutor() as pool:
        writers = {
            name: pool.submit(subprocess.run, [*command, directory], capture_output=True)
            for name, directory in directories.items()
        }
        while not all(writer.done() for writer in writers.values()):
            assert Classifier.open(model_path).predict(make_images("dog", 1, 50)) == ["dog"]
    processes = {name: writer.result() for name, writer in writers.items()}
    committed = [name for name, process in processes.items() if process.returncode == 0]
    rejected = [name for name, process in processes.items() if b"Another process" in process.stderr]
    assert committed
    assert sorted(Classifier.open(model_path).classes[3:]) == committed
    assert sorted(committed + rejected) == list(directories)


def test_learn_holds_write_lock_while_reading_images(svcil, model_path):
    class ConcurrentCommandMonitor(Monitor):
        def progress(self, label, done, total):
            if label != "images":
                return
            for command in ["forget", model_path, "cat"], ["rename", model_path, "cat", "lion"]:
                assert "Another process" in svcil(*command)[2]
            assert len(json.loads(svcil("info", model_path, "--json")[1])["classes"]) == 3

    monitor = ConcurrentCommandMonitor()
    Classifier.open(model_path).learn(make_images("parrot", 2), ["parrot"] * 2, monitor=monitor)
    assert Classifier.open(model_path).classes == ["cat", "dog", "hamster", "parrot"]


def test_full_disk_leaves_model_directory_unchanged(svcil, model_path, monkeypatch):
    def save_partially(_checkpointer, path, _arrays):
        (path / "partial").mkdir(parents=True)
        (path / "partial/chunk").touch()
        raise ValueError("RESOURCE_EXHAUSTED: No space left on device")  # as TensorStore does

    expected = read_all_files(model_path)
    monkeypatch.setattr(ocp.Checkpointer, "save", save_partially)
    status, _, stderr = svcil("forget", model_path, "cat")
    assert status == 2
    assert "No space left" in stderr
    assert read_all_files(model_path) == expected


def test_forget_does_not_recreate_deleted_model(model_path):
    classifier = Classifier.open(model_path)
    shutil.rmtree(model_path)
    with pytest.raises(InputError, match="holds no model"):
        classifier.forget("cat")
    assert not model_path.exists()
