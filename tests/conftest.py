"""The environment, run-time type checks and fixtures of the whole suite."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hub import Hub
from hypothesis import settings

# The suite and its subprocesses use one compilation cache, separate from the user's.
os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache/xla")
)
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
# The command deletes an obsolete cache in the user's cache directory.
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / ".pytest_cache/user")
# The test programs are tiny, so optimizing their machine code would dominate the run time.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_opt_preset=FAST_COMPILE "
    "--xla_cpu_parallel_codegen_split_count=1",
)
# The pytest workers already saturate the cores, so more threads would only add contention.
os.environ.setdefault("PJRT_NPROC", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from jaxtyping import install_import_hook  # It imports NumPy, which reads the thread count.

HUB = Hub()  # It must set the endpoint before huggingface_hub reads it.

_TYPE_CHECKED_MODULES = [
    f"svcil_jax.{name}" for name in ("losses", "nets", "data.augmentation", "svm.kernel")
]
install_import_hook(_TYPE_CHECKED_MODULES, "beartype.beartype")
# The hook ignores an unknown name. A moved package's leftover directory has no `origin`.
for name in _TYPE_CHECKED_MODULES:
    if not getattr(find_spec(name), "origin", None):
        raise ModuleNotFoundError(f"{name} does not exist. Update _TYPE_CHECKED_MODULES.")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def digits():
    """The 8×8 digits data set."""
    from svcil_jax.data.formats import read_digits

    return read_digits()


@pytest.fixture
def hub():
    """The mock Hugging Face hub, which is reset after each test."""
    yield HUB
    HUB.reset()
    HUB.clear_cache()


@pytest.fixture(scope="session")
def backbone_directory(tmp_path_factory):
    """The directory of a tiny DINOv2 with random weights."""
    from backbones import write_vit

    return write_vit(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def svcil(capsys):
    """A function that runs the command in this process and returns (status, stdout, stderr)."""
    from svcil_jax.main import main

    def run_command(*args):
        status = main([str(arg) for arg in args])
        return status, *capsys.readouterr()

    return run_command
