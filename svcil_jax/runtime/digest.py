"""Content hashes of arrays, settings and source code."""

import ast
import hashlib
import json
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

# Prefixes of the source paths that cannot change a result. All other modules are hashed.
_EXCLUDED_PATHS = "main.py", "cli/", "reporting/", "serving/", "experiment/"
_INCLUDED_PATHS = ("experiment/evaluation/",)  # These override the exclusions.


def compute_digest(*values: object) -> str:
    """Return the hex SHA-256 of `values`: arrays, JSON values, and containers of them."""
    hasher = hashlib.sha256()

    def encode_value(value: object) -> object:
        if isinstance(value, Mapping):
            return dict(value)
        # `LazyImages` supplies the hashes of its pixels, so that it need not be decoded.
        array = np.ascontiguousarray(getattr(value, "hashes", value))
        hasher.update(array.data)
        return [array.dtype.str, array.shape]

    hasher.update(json.dumps(values, sort_keys=True, default=encode_value).encode())
    return hasher.hexdigest()


@cache
def compute_code_digests() -> dict[str, str]:
    """Hash the modules of this package that can change a result, ignoring comments and layout.

    Returns:
        The digests by path relative to the package, such as "nets/vae.py".
    """
    root = Path(__file__).parents[1]
    names = [path.relative_to(root).as_posix() for path in sorted(root.rglob("[!.]*.py"))]
    return {
        name: _compute_file_digest(root / name)
        for name in names
        if name.startswith(_INCLUDED_PATHS) or not name.startswith(_EXCLUDED_PATHS)
    }


def compute_source_digest(definition: object) -> str:
    """Hash the source file of `definition`, a class or function. Return "" if it has none."""
    file = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    return _compute_file_digest(Path(file)) if file.endswith(".py") else ""


@cache
def _compute_file_digest(path: Path) -> str:
    return compute_digest(ast.unparse(ast.parse(path.read_bytes())))[:16]
