"""Only the command sets process-wide state, and no model data reaches the compilation cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from svcil_jax.classifier import export
from svcil_jax.cli.environment import configure_environment
from svcil_jax.data.resize import ResizeSpec
from svcil_jax.runtime.batched_function import BatchedFunction

STORED_MODEL = Path(__file__).parent / "stored/format-2/frozen"

# The dependencies are imported first, because they set variables of their own.
LIBRARY_SCRIPT = """
import json, os, sys
import flax.linen, jax, numpy, orbax.checkpoint, sklearn.svm

def get_state():
    return {(name, repr(value)) for name, value in (os.environ | jax.config.values).items()}

initial_state = get_state()
from svcil_jax import SVC, Classifier, Generator
model = Classifier.open(sys.argv[1])
model.predict(numpy.zeros((1, 16, 16, 3), "uint8"))
model.export(sys.argv[2])
print(json.dumps(sorted(get_state() ^ initial_state)))
"""
COMMAND_SCRIPT = """
import json, sys
from svcil_jax.main import main

main(["info", sys.argv[1]])
imported_jax = "jax" in sys.modules
import jax
print(json.dumps({"imported_jax": imported_jax} | jax.config.values, default=repr))
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    """A copy of the environment without JAX's cache settings, and with an empty user cache."""
    prefixes = "JAX_COMPILATION_CACHE", "JAX_PERSISTENT_CACHE", "XLA_PYTHON_CLIENT"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    variables["XDG_CACHE_HOME"] = str(tmp_path)
    monkeypatch.setattr(os, "environ", variables)
    return variables


def run_script(script, environment, *arguments):
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], env=environment)
    return json.loads(output.splitlines()[-1])


def test_library_changes_neither_environment_nor_jax_config(environment, tmp_path):
    assert run_script(LIBRARY_SCRIPT, environment, STORED_MODEL, tmp_path / "model.jax") == []


def test_command_enables_bounded_cache_without_importing_jax(environment, tmp_path):
    state = run_script(COMMAND_SCRIPT, environment, STORED_MODEL)
    assert not state["imported_jax"]
    assert state["jax_compilation_cache_dir"] == str(tmp_path / "svcil-jax/compilation")
    assert state["jax_compilation_cache_max_size"] == 10**9


def test_configure_environment_disables_preallocation(environment):
    configure_environment()
    assert environment["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_configure_environment_preserves_user_settings(environment):
    environment |= {"JAX_COMPILATION_CACHE_DIR": "cache", "XLA_PYTHON_CLIENT_PREALLOCATE": "true"}
    expected = dict(environment)
    configure_environment()
    assert environment == expected


def test_configure_environment_deletes_legacy_cache(environment, tmp_path):
    (legacy_cache := tmp_path / "svcil-jax/xla").mkdir(parents=True)
    (legacy_cache / "jit_classify-0-cache").touch()
    (dataset := tmp_path / "svcil-jax/data").mkdir()
    configure_environment()
    assert not legacy_cache.exists()
    assert dataset.exists()


def test_onnx_reference_compiles_no_model_arrays(tmp_path):
    def compute_scores(weights, images):
        logits = images.reshape(len(images), -1) @ weights
        return logits, logits[:, 0]

    chain = [BatchedFunction(compute_scores, (), (np.full((12, 2), 1234.5, np.float32),), 4)]
    jax.config.update("jax_dump_ir_to", str(tmp_path))
    try:
        export._compute_reference(ResizeSpec(2, 2), chain, 2, np.ones((1, 3, 3, 3), np.uint8))
    finally:
        jax.config.update("jax_dump_ir_to", "")
    programs = "".join(path.read_text() for path in tmp_path.iterdir())
    assert "dot_general" in programs
    assert "1.234500e+03" not in programs
