"""The launch scripts, against mock `gcloud` and SLURM executables."""

import os
import re
import shutil
import signal
import subprocess
import time
import tomllib
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[1]
PYTHON_VERSION = (REPOSITORY / ".python-version").read_text().strip()
TIMEOUT_SECONDS = 60

pytestmark = pytest.mark.skipif(not shutil.which("setsid"), reason="requires Linux utilities")

SLURM_MOCKS = {
    "srun": """
        while [[ $1 == --* ]]; do echo "$1"; shift; done >srun-options
        if grep -q gpu-bind=none srun-options; then unset CUDA_VISIBLE_DEVICES; fi
        SLURM_NTASKS=${MOCK_TASK_COUNT:-1} exec "$@"
    """,
    "python": """
        printf "%s\\n" "${@:3}"
        echo -n "$CUDA_VISIBLE_DEVICES" >visible-devices
        exit "${MOCK_STATUS:-0}"
    """,
    "squeue": 'echo "${MOCK_JOB_STATE:-RUNNING}"',
    "scontrol": 'echo "$@" >scontrol-arguments',
}
TPU_MOCKS = {
    # The worker's home directory is ../worker.
    "gcloud": """
        [[ " $* " == *" --zone=test-zone --worker=all "* ]]
        if [[ $4 == scp ]]; then exec cp -r "$6" ../worker; fi
        cd ../worker
        exec bash -c "${8#--command=}"
    """,
    "python": 'touch "$7/svcil_jax-0-py3-none-any.whl"',
    "python3": 'mkdir -p "$6/bin"; cp ../bin/mock-uv "$6/bin/uv"',
    "mock-uv": """
        echo "$@" >>uv-calls
        mkdir -p svcil-env/bin
        cp ../bin/mock-svcil svcil-env/bin/svcil
        exit "${MOCK_INSTALL_STATUS:-0}"
    """,
    "mock-svcil": """
        printf "%s\\n" "$@"
        echo "$PYTHONPATH" >pythonpath
        while [[ -e keep-running ]]; do sleep 0.02; done
        exit "${MOCK_STATUS:-0}"
    """,
}


def create_launcher(root, script_name, mocks):
    """Return a function that starts the script in root/client, with `mocks` first on PATH."""
    for name in "bin", "client", "worker":
        (root / name).mkdir()
    search_path = f"{root / 'bin'}:{os.defpath}"
    for name, body in mocks.items():
        (root / "bin" / name).write_text(f"#!/usr/bin/env bash\nset -e\n{body}\n")
        (root / "bin" / name).chmod(0o755)
        # On a noexec mount, the real executable would run.
        assert shutil.which(name, path=search_path) == str(root / "bin" / name)

    def start_script(*arguments, **variables):
        environment = {"PATH": search_path, "HOME": str(root / "client"), "TMPDIR": str(root)}
        return subprocess.Popen(
            [REPOSITORY / "launch" / script_name, *arguments],
            cwd=root / "client",
            env=environment | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    return start_script


def wait_for_exit(process):
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def run_slurm(tmp_path):
    start_script = create_launcher(tmp_path, "slurm.sh", SLURM_MOCKS)
    return lambda *arguments, **variables: wait_for_exit(
        start_script(*arguments, SLURM_JOB_ID=70, **variables)
    )


def get_array_variables(task_id, task_ids):
    values = {"JOB_ID": 70, "TASK_ID": task_id, "TASK_COUNT": len(task_ids)}
    values |= {"TASK_MIN": min(task_ids), "TASK_MAX": max(task_ids)}
    values["TASK_STEP"] = task_ids.step if isinstance(task_ids, range) else 1
    return {f"SLURM_ARRAY_{name}": value for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, []),
        ({"SLURM_CPUS_PER_TASK": 8}, ["--cpus-per-task=8"]),
        ({"SLURM_GPUS_PER_NODE": 4}, []),
        ({"SLURM_GPUS_PER_TASK": 1}, ["--gpu-bind=none"]),
        ({"SLURM_NTASKS_PER_GPU": 1}, ["--gpu-bind=none"]),
    ],
)
def test_slurm_srun_options_match_allocation(run_slurm, tmp_path, variables, expected):
    run_slurm(SLURM_JOB_NUM_NODES=1, **variables)
    assert (tmp_path / "client/srun-options").read_text().split() == expected


@pytest.mark.parametrize(("node_count", "expected"), [(1, "2,3"), (2, "")])
def test_slurm_restores_visible_devices_on_single_node(run_slurm, tmp_path, node_count, expected):
    run_slurm(SLURM_GPUS_PER_TASK=1, SLURM_JOB_NUM_NODES=node_count, CUDA_VISIBLE_DEVICES="2,3")
    assert (tmp_path / "client/visible-devices").read_text() == expected


@pytest.mark.parametrize(("task_count", "expected"), [(1, []), (4, ["--cluster", "slurm"])])
def test_slurm_joins_cluster_only_with_several_tasks(run_slurm, task_count, expected):
    result = run_slurm("--sweep.seed", "[0, 1]", MOCK_TASK_COUNT=task_count)
    assert result.stdout.splitlines() == ["--sweep.seed", "[0, 1]", *expected]


@pytest.mark.parametrize(
    "task_ids", [range(3), range(1, 4), range(1, 8, 2), range(10, 31, 10), [4, 5], [7]], ids=str
)
def test_slurm_array_runs_each_part_once(run_slurm, task_ids):
    outputs = [run_slurm(**get_array_variables(task_id, task_ids)).stdout for task_id in task_ids]
    part_count = len(task_ids)
    assert sorted(outputs) == [f"--part\n{index}/{part_count}\n" for index in range(part_count)]


@pytest.mark.parametrize("task_id", [1, 4])
def test_slurm_array_subset_repeats_original_part(run_slurm, task_id):
    expected = run_slurm(**get_array_variables(task_id, range(1, 5))).stdout
    assert run_slurm(PARTS=4, **get_array_variables(task_id, [1, 4])).stdout == expected


@pytest.mark.parametrize("variables", [{}, {"PARTS": 4}, {"PARTS": "all"}])
@pytest.mark.parametrize("task_id", [0, 1, 4])
def test_slurm_array_list_without_valid_part_count_is_rejected(run_slurm, task_id, variables):
    result = run_slurm(**variables, **get_array_variables(task_id, [0, 1, 4]))
    assert result.returncode == 2
    assert "PARTS" in result.stderr
    assert not result.stdout


@pytest.mark.parametrize(
    ("variables", "expected"), [({}, "70"), (get_array_variables(2, range(3)), "70_2")]
)
def test_slurm_sigterm_requeues_only_current_job(run_slurm, tmp_path, variables, expected):
    assert run_slurm(MOCK_STATUS=143, **variables).returncode == 143
    assert (tmp_path / "client/scontrol-arguments").read_text() == f"requeue {expected}\n"


@pytest.mark.parametrize(("status", "state"), [(143, "COMPLETING"), (1, "RUNNING")])
def test_slurm_cancelled_or_failed_job_is_not_requeued(run_slurm, tmp_path, status, state):
    assert run_slurm(MOCK_STATUS=status, MOCK_JOB_STATE=state).returncode == status
    assert not (tmp_path / "client/scontrol-arguments").exists()


@pytest.fixture
def start_tpu(tmp_path):
    start_script = create_launcher(tmp_path, "tpu.sh", TPU_MOCKS)
    return lambda *arguments, **variables: start_script(
        "test-tpu", "test-zone", *arguments, **variables
    )


@pytest.fixture
def running_tpu_client(start_tpu, tmp_path):
    """A client whose run continues until worker/keep-running is deleted."""
    (tmp_path / "worker/keep-running").touch()
    client = start_tpu("--config", "digits", MOCK_STATUS=7)
    try:
        wait_until((tmp_path / "worker/pythonpath").exists)
        yield client
    finally:
        (tmp_path / "worker/keep-running").unlink(missing_ok=True)
        wait_for_exit(client)


def test_tpu_passes_arguments_and_returns_status(start_tpu):
    arguments = ["--config", "cifar100/t10", "--sweep.seed", "[0, 1]", "--output", "it's $HOME"]
    result = wait_for_exit(start_tpu(*arguments, MOCK_STATUS=3))
    assert result.stdout.splitlines() == [*arguments, "--cluster", "auto"]
    assert result.returncode == 3


def test_tpu_installs_project_python_version_and_tpu_extra(start_tpu, tmp_path):
    wait_for_exit(start_tpu("--config", "digits"))
    venv_call, install_call = (tmp_path / "worker/uv-calls").read_text().splitlines()
    assert f"--python {PYTHON_VERSION} " in venv_call
    assert install_call.endswith("svcil_jax-0-py3-none-any.whl[tpu]")


def test_tpu_failed_install_starts_no_run(start_tpu):
    result = wait_for_exit(start_tpu("--config", "digits", MOCK_INSTALL_STATUS=1))
    assert result.returncode == 1
    assert not result.stdout


def test_tpu_uploads_configs_with_equal_base_names(start_tpu, tmp_path):
    (tmp_path / "my run.yaml").write_text("seed: 1")
    (tmp_path / "client/my run.yaml").write_text("seed: 2")
    result = wait_for_exit(start_tpu("--config", "../my run.yaml", "--config=~/my run.yaml"))
    paths = [tmp_path / "worker" / path for path in result.stdout.splitlines()[1:4:2]]
    assert [path.read_text() for path in paths] == ["seed: 1", "seed: 2"]
    assert {path.name for path in paths} == {"my run.yaml"}


@pytest.mark.parametrize("arguments", [("--method", "mine:Name"), ("--config", "run.yaml")])
def test_tpu_uploads_only_named_method_module(start_tpu, tmp_path, arguments):
    (tmp_path / "client/run.yaml").write_text("method: mine:Name")
    for name in "mine.py", "unrelated.py":
        (tmp_path / "client" / name).touch()
    wait_for_exit(start_tpu(*arguments))
    module_directory = Path((tmp_path / "worker/pythonpath").read_text().strip())
    assert [path.name for path in module_directory.iterdir()] == ["mine.py"]


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_tpu_run_survives_disconnect(start_tpu, running_tpu_client, tmp_path, signal_number):
    os.killpg(running_tpu_client.pid, signal_number)
    running_tpu_client.wait(TIMEOUT_SECONDS)
    (tmp_path / "worker/keep-running").unlink()
    result = wait_for_exit(start_tpu())
    assert result.returncode == 7
    assert "digits" in result.stdout


def test_tpu_second_concurrent_run_is_rejected(start_tpu, running_tpu_client, tmp_path):
    result = wait_for_exit(start_tpu("--config", "mnist"))
    assert result.returncode == 2
    assert "already running" in result.stderr
    assert "digits" in (tmp_path / "worker/svcil-launch/log").read_text()


def test_dockerfile_uses_project_python_version():
    assert f"FROM python:{PYTHON_VERSION}-" in (REPOSITORY / "launch/Dockerfile").read_text()


def read_declared_extras():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    return set(project["optional-dependencies"])


def test_dockerfile_installs_declared_extras():
    (extras,) = re.findall(r"/src\[(.+)\]", (REPOSITORY / "launch/Dockerfile").read_text())
    assert set(extras.split(",")) <= read_declared_extras()


def test_resolve_target_covers_every_extra():
    (extras,) = re.findall(r"COMPATIBLE_EXTRAS := (.+)", (REPOSITORY / "Makefile").read_text())
    assert {*extras.split(","), "bench", "cuml"} == read_declared_extras()
