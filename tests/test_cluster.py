"""Equivalence, interruption and failure of runs on one device, four devices and two processes."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    build_classification_arguments,
    build_generation_arguments,
    make_images,
    read_results,
    write_class_images,
)
from tensorboardX.proto.event_pb2 import Event

from svcil_jax import Classifier, Generator
from svcil_jax.main import main

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="compares CPU runs")

LAUNCH_DIRECTORY = Path(__file__).parents[1] / "launch"
# Runs several commands in one process, which imports JAX and joins the cluster only once.
WORKER_SCRIPT = """
import json, sys
from svcil_jax.main import main
from svcil_jax.runtime import cluster
commands, cluster_arguments = json.loads(sys.argv[1]), sys.argv[2:]
if cluster_arguments:
    address, process_index = cluster_arguments
    cluster.join(address, 2, int(process_index))
sys.exit(max(map(main, commands)))
"""


def merge_options(*arguments):
    """Use the last value of each option, because the command rejects duplicates."""
    options = dict(zip(arguments[::2], arguments[1::2], strict=True))
    return [part for pair in options.items() for part in pair]


def build_classifier_command(output_directory):
    options = "--protocol.classes 4 --train.learning_rate 0.01 --memory.size null"
    return merge_options(
        *build_classification_arguments(output_directory),
        *options.split(),
        "--data.per_class",
        "60",
    )


def build_generator_command(output_directory, *overrides):
    options = "--method ewc --judge.steps 20 --train.learning_rate 0.002 --fisher.samples 1500"
    options += " --pretrain.steps 20 --forget.steps 20 --learn.steps 20"
    options += " --train.batch_size 30"  # not divisible by four devices
    return merge_options(
        *build_generation_arguments(output_directory), *options.split(), *overrides
    )


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def start_python(*arguments, cwd=None, **environment):
    command = [sys.executable, *map(str, arguments)]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=cwd, env=os.environ | environment, text=True, **pipes)


def wait_for_processes(*processes):
    """Return a `CompletedProcess` for each of `processes`, and kill them all after a timeout."""
    try:
        outputs = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [
        subprocess.CompletedProcess(process.args, process.returncode, *output)
        for process, output in zip(processes, outputs, strict=True)
    ]


def read_losses(run_directory):
    """Return each logged loss by tag and step. A record is: length, checksum, event, checksum."""
    losses = {}
    for content in (path.read_bytes() for path in (run_directory / "tensorboard").iterdir()):
        while content:
            size = int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
            for value in event.summary.value:
                if fnmatch(value.tag, "task_*/loss"):
                    losses[value.tag, event.step] = value.simple_value
    return losses


@pytest.fixture(scope="module")
def layout_root(tmp_path_factory, backbone_directory):
    """One directory per layout, with a classifier run, a generator run and a frozen model."""
    root = tmp_path_factory.mktemp("layouts")
    images = write_class_images(root / "photos", list("abcdef"), 25)

    def build_commands(directory):
        return [
            build_classifier_command(directory / "classifier"),
            build_generator_command(directory / "generator"),
            [
                "learn",
                str(directory / "frozen"),
                str(images),
                "--backbone.name",
                str(backbone_directory),
            ],
        ]

    assert not any(map(main, build_commands(root / "one_device")))
    commands = json.dumps(build_commands(root / "four_devices"))
    (process,) = wait_for_processes(
        start_python("-c", WORKER_SCRIPT, commands, JAX_NUM_CPU_DEVICES="4")
    )
    assert process.returncode == 0, process.stderr
    # Separate working directories simulate hosts without a shared file system.
    arguments = "-c", WORKER_SCRIPT, json.dumps(build_commands(Path())), find_free_address()
    for name in "two_processes", "secondary":
        (root / name).mkdir()
    primary, secondary = wait_for_processes(
        start_python(*arguments, 0, cwd=root / "two_processes"),
        start_python(*arguments, 1, cwd=root / "secondary"),
    )
    assert primary.returncode == 0, (primary.stderr, secondary.stderr)
    assert secondary.returncode == 0, secondary.stderr
    assert "AVG" in primary.stdout
    assert "AVG" not in secondary.stdout
    assert not list((root / "secondary").iterdir())
    return root


@pytest.mark.parametrize(
    ("layout", "device"), [("four_devices", "4 x cpu"), ("two_processes", "2 x cpu")]
)
@pytest.mark.parametrize("kind", ["classifier", "generator"])
def test_distributed_run_matches_single_device(layout_root, layout, device, kind):
    run, reference_run = layout_root / layout / kind, layout_root / "one_device" / kind
    assert len(read_losses(reference_run)) >= 3
    assert read_losses(run) == pytest.approx(read_losses(reference_run), rel=2e-3)
    actual, expected = read_results(run), read_results(reference_run)
    assert actual["tasks"][0]["device"] == device
    if kind == "classifier":
        for name in "average_accuracy", "last_accuracy":
            assert actual[name] == pytest.approx(expected[name], abs=1)
    else:
        for name in "forgotten", "retained", "new", "judge_accuracy":
            assert actual[name] == pytest.approx(expected[name], abs=0.01)
        samples = Generator.open(run / "model").sample().astype(int)
        assert abs(samples - Generator.open(reference_run / "model").sample()).max() <= 1


@pytest.mark.parametrize("layout", ["four_devices", "two_processes"])
def test_distributed_frozen_model_matches_single_device(layout_root, layout):
    images = np.concatenate([make_images(label, 2, start=50) for label in "abcdefg"])
    actual = Classifier.open(layout_root / layout / "frozen").predict_proba(images)
    expected = Classifier.open(layout_root / "one_device/frozen").predict_proba(images)
    np.testing.assert_allclose(actual, expected, atol=0.01)


def start_cluster_run(output_directory, *overrides):
    """Start a run on two processes, and return them once it has saved its first checkpoint."""
    command = ["-m", "svcil_jax.main", *build_generator_command(output_directory, *overrides)]
    command += ["--train.checkpoint_seconds", 0, "--cluster", find_free_address(), "--processes", 2]
    processes = [start_python(*command, "--process", index) for index in (0, 1)]
    while not list(output_directory.glob("model.svcil-checkpoints/*/arrays-*")):
        assert all(process.poll() is None for process in processes), wait_for_processes(*processes)
        with pytest.raises(subprocess.TimeoutExpired):
            processes[0].wait(0.02)
    return processes


def test_sigterm_checkpoints_cluster_run_for_single_process_resume(svcil, tmp_path):
    run, reference_run = tmp_path / "interrupted", tmp_path / "uninterrupted"
    overrides = "--pretrain.steps", "600", "--protocol.sequence", "[learn 0 1]"
    processes = start_cluster_run(run, *overrides)
    processes[1].send_signal(signal.SIGTERM)
    for process in wait_for_processes(*processes):
        assert process.returncode == 143
        assert "Stopped by SIGTERM" in process.stderr
    status, _, stderr = svcil(*build_generator_command(run, *overrides))
    assert status == 0
    assert "steps come from a checkpoint" in stderr
    assert svcil(*build_generator_command(reference_run, *overrides))[0] == 0
    assert read_results(run)["retained"] == pytest.approx(
        read_results(reference_run)["retained"], abs=0.01
    )
    assert read_losses(run) == pytest.approx(read_losses(reference_run), rel=0.02)


@pytest.mark.parametrize("killed_index", [0, 1])
def test_process_exits_with_message_when_peer_is_killed(tmp_path, killed_index):
    processes = start_cluster_run(tmp_path, "--pretrain.steps", 10**7)
    processes[killed_index].kill()
    process = wait_for_processes(*processes)[1 - killed_index]
    assert process.returncode != 0
    assert "Traceback" not in process.stderr
    # The second message is JAX's, which aborts the process if it detects the failure first.
    assert re.search("lost its connection to another|another task died", process.stderr)


def test_local_launcher_propagates_error(tmp_path):
    (tmp_path / "thesis.tex").touch()
    environment = os.environ | {
        "PORT": find_free_address().split(":")[1],
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
    }
    command = [LAUNCH_DIRECTORY / "local.sh", "2", *build_classification_arguments(tmp_path)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 2
    assert process.stderr.count("neither empty nor") == 2


def test_sweep_parts_cover_all_runs(svcil, layout_root, tmp_path):
    sweep = [*build_classifier_command(tmp_path), "--sweep.svm.C", "[1, 10, 100]"]
    assert svcil(*sweep, "--part", "1/2")[0] == 0
    assert [path.parent.name for path in tmp_path.rglob("results.json")] == ["svm.C=10.0"]
    assert read_results(tmp_path / "svm.C=10.0") == read_results(
        layout_root / "one_device/classifier"
    )
    assert svcil(*sweep, "--part", "0/2")[0] == 0
    assert (tmp_path / "results.json").read_text().count("last_accuracy") == 3
    assert "not with --fresh" in svcil(*sweep, "--part", "0/2", "--fresh")[2]


@pytest.mark.parametrize(
    "options",
    ["--process 0", "--cluster nowhere", "--cluster 127.0.0.1:1 --processes 2 --process 2"],
)
def test_command_rejects_invalid_cluster_options(svcil, options):
    status, _, stderr = svcil("--config", "digits", *options.split())
    assert status == 2
    assert "HOST:PORT" in stderr


def test_launch_scripts_pass_shellcheck():
    shellcheck = shutil.which("shellcheck", path=Path(sys.executable).parent)
    assert subprocess.run([shellcheck, *LAUNCH_DIRECTORY.glob("*.sh")]).returncode == 0
