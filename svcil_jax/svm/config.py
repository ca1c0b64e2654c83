"""Configuration of the SVM."""

from dataclasses import dataclass
from typing import Literal

from svcil_jax.config.fields import PositiveFloat, config_field

Backend = Literal["auto", "jax", "cuml", "sklearn"]


@dataclass(frozen=True, kw_only=True)
class SvmConfig:
    """The `svm.*` config keys."""

    C: PositiveFloat = config_field(10.0, "The cost of a margin violation.")
    gamma: PositiveFloat | Literal["scale"] = config_field(
        "scale", "The RBF kernel's gamma, or scale for 1 / (features x their variance). Frozen: 1."
    )
    tol: PositiveFloat = config_field(1e-3, "The solver's tolerance on the optimality conditions.")
    normalize: bool = config_field(True, "L2-normalize the SVM's input features.")
    refit: bool = config_field(False, "Refit the SVM on the selected exemplars only.")
    backend: Backend = config_field("auto", "jax, cuml, sklearn, or auto (cuML if available).")
