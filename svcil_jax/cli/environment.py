"""Process-wide settings. Only the command applies them, never the library."""

import os
import shutil
import warnings
from pathlib import Path

from platformdirs import user_cache_path

_MAX_CACHE_BYTES = 10**9


def configure_environment() -> None:
    """Set defaults for the environment variables that JAX reads when it is imported."""
    # JAX would preallocate most of the GPU's memory, and leave none for cuML.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    # Pillow warns of large images and malformed metadata, both of which the decoder handles.
    warnings.filterwarnings("ignore", module="PIL")

    cache_root = user_cache_path("svcil-jax")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache_root / "compilation")
        os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_MAX_CACHE_BYTES))
        os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

    # Up to release 0.5.0, an ONNX export cached a program that embeds the model's features.
    legacy_cache = cache_root / "xla"
    if Path(os.environ["JAX_COMPILATION_CACHE_DIR"]) != legacy_cache:
        shutil.rmtree(legacy_cache, ignore_errors=True)
