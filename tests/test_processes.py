"""Resumption of runs after SIGKILL."""

import signal
import subprocess
import sys

import jax
import pytest
from helpers import build_classification_arguments, read_checksum, read_results

from svcil_jax.main import main

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares CPU runs")

# Sends itself SIGKILL just before the nth rename or deletion of a path that contains a substring.
KILL_SCRIPT = """
import os, signal, sys
substring, remaining = sys.argv[1], int(sys.argv[2])
def audit_hook(event, args):
    global remaining
    if event in ("os.rename", "shutil.rmtree") and any(substring in str(arg) for arg in args):
        remaining -= 1
        if not remaining:
            os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(audit_hook)
from svcil_jax.main import main
main(sys.argv[3:])
"""
KILL_POINTS = [
    ("svcil-run.json", 1),  # before the run's first record
    ("svcil-checkpoint.json", 2),  # after a checkpoint's arrays, before its record
    ("model/arrays-", 1),  # while the model's arrays are partially written
    ("model.svcil-checkpoints", 1),  # after the task is learned, before its evaluation
    ("svcil-model.json", 1),  # before the second task's commit
    ("model/arrays-1", 1),  # after that commit, before the old generation is deleted
    ("results.json", 1),
]


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    uninterrupted, resumed = tmp_path / "uninterrupted", tmp_path / "resumed"
    assert main(build_classification_arguments(uninterrupted)) == 0
    arguments = [*build_classification_arguments(resumed), "--train.checkpoint_seconds", "0"]
    stderr = ""
    for substring, occurrence in KILL_POINTS:
        command = [sys.executable, "-c", KILL_SCRIPT, substring, str(occurrence), *arguments]
        process = subprocess.run(command, capture_output=True, text=True)
        assert process.returncode == -signal.SIGKILL, (substring, process.stderr)
        stderr += process.stderr
    assert "task 2: 20 of 28" in stderr
    assert main(arguments) == 0
    assert read_results(resumed) == read_results(uninterrupted)
    assert read_checksum(resumed / "model") == read_checksum(uninterrupted / "model")
