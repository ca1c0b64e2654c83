"""Image models that learn new classes, and forget old ones, without retraining from scratch."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from svcil_jax.classifier.estimator import IncrementalSVC
    from svcil_jax.classifier.model import Classifier
    from svcil_jax.generator.model import Generator
    from svcil_jax.svm.estimator import SVC

__all__ = ["SVC", "Classifier", "Generator", "IncrementalSVC"]

_MODULES = {
    "Classifier": "classifier.model",
    "Generator": "generator.model",
    "IncrementalSVC": "classifier.estimator",
    "SVC": "svm.estimator",
}


def __getattr__(name: str) -> type:
    # Lazy, so that `svcil --help` does not import JAX.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
