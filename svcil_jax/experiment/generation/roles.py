"""Means of a generator's metrics over the classes of each role."""

import numpy as np

from svcil_jax.experiment.results import Results

ROLES = ("forgotten", "retained", "new")


def compute_mean(values: list[float]) -> float | None:
    """Return the mean of `values`, or None if there are none."""
    return float(np.mean(values)) if values else None


def compute_role_means(per_class: dict[str, Results], metric: str) -> dict[str, float | None]:
    """Return the mean of `metric` for each role, over the classes in `per_class` that have it."""
    entries = [entry for entry in per_class.values() if metric in entry]
    return {role: compute_mean([e[metric] for e in entries if e["role"] == role]) for role in ROLES}
