"""Lookup of a model class by kind."""

from typing import Any

import svcil_jax


def get_model_class(kind: str) -> Any:
    """Return `Classifier` or `Generator`, as `kind` names, without importing the other."""
    return getattr(svcil_jax, kind.capitalize())
