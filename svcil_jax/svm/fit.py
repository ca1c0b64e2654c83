"""Fitting of the one-vs-one SVM with a configurable backend, across all processes."""

from importlib.util import find_spec
from threading import Lock

import jax
import numpy as np

from svcil_jax.errors import InputError
from svcil_jax.runtime import cluster
from svcil_jax.runtime.monitor import Monitor
from svcil_jax.svm.adapter import solve_with_cuml, solve_with_sklearn
from svcil_jax.svm.config import Backend, SvmConfig
from svcil_jax.svm.kernel import compute_scale_gamma, scale_directions, scale_points
from svcil_jax.svm.pair_table import PairTable
from svcil_jax.svm.parameters import SvmParameters, get_other_classes
from svcil_jax.svm.problem import Problem, Solution
from svcil_jax.svm.solver import solve_with_jax

_SOLVERS = {"jax": solve_with_jax, "cuml": solve_with_cuml, "sklearn": solve_with_sklearn}


def resolve_backend(backend: Backend) -> str:
    """Determine which solver runs.

    Args:
        backend: The value of `svm.backend`.

    Returns:
        "jax", "cuml" or "sklearn".

    Raises:
        InputError: If `backend` is "cuml" and cuML is not installed.
    """
    if backend == "auto":
        return "cuml" if jax.default_backend() == "gpu" and find_spec("cuml") else "jax"
    if backend == "cuml" and not find_spec("cuml"):
        raise InputError("svm.backend=cuml is not installed. Install the cuml extra, or use jax.")
    return backend


def fit_svm(
    x: np.ndarray, labels: np.ndarray, config: SvmConfig, weights: np.ndarray | None = None
) -> tuple[SvmParameters, np.ndarray]:
    """Fit one binary SVM for each pair of classes.

    Args:
        x: Training rows, of shape (rows, features).
        labels: The class index of each row, with no index skipped.
        config: `C`, `gamma`, `tol` and `backend`.
        weights: A factor on `C` for each row. Each class needs a row of positive weight.

    Returns:
        The fitted parameters, and the row indices of their support vectors.
    """
    gamma = np.float32(compute_scale_gamma(x) if config.gamma == "scale" else config.gamma)
    costs = config.C * (np.ones(len(x)) if weights is None else weights)
    order = np.argsort(labels, kind="stable")
    order = order[costs[order] > 0]
    counts, costs = np.bincount(labels[order]), costs[order].astype(np.float32)
    points = scale_points(x[order], x.mean(0, dtype=np.float64), float(gamma))
    problem = Problem(x=points, counts=counts, costs=costs, tol=config.tol)

    classes = np.arange(len(counts))
    table = PairTable(get_other_classes(classes, len(counts)))
    solution = Solution(problem, table)
    if len(counts) > 1:
        _run_solver(problem, table.list_pairs(), config.backend, solution)
    support_mask = solution.coefficients.any(1)
    support = order[support_mask]
    counts = np.bincount(labels[support], minlength=len(counts)).astype(np.int32)
    intercepts = solution.intercepts[table.rivals > classes[:, None]]
    dual_terms = solution.coefficients[support_mask], intercepts
    return SvmParameters(x[support], counts, *dual_terms, np.asarray(gamma)), support


def solve_pairs(
    features: np.ndarray,
    counts: np.ndarray,
    pairs: np.ndarray,
    table: PairTable,
    config: SvmConfig,
    monitor: Monitor,
) -> Solution:
    """Fit the binary SVMs of selected class pairs.

    Args:
        features: int8 rows grouped by class. Only their directions count.
        counts: The number of rows of each class.
        pairs: Class indices, of shape (pairs, 2).
        table: The layout of the result, which must include `pairs`.
        config: `C`, `tol`, `backend` and a numeric `gamma`.
        monitor: Receives the progress.

    Returns:
        The coefficients and intercepts, which are 0 for all other pairs.
    """
    quantized = scale_directions(features, float(config.gamma))  # Unit vectors need no centering.
    points, costs = features * quantized.scales[:, None], np.full(len(features), config.C, "f4")
    problem = Problem(x=points, counts=counts, costs=costs, tol=config.tol, quantized=quantized)
    solved_count, total, lock = 0, -(-len(pairs) // cluster.get_process_count()), Lock()

    def report_progress(pair_count: int) -> None:
        nonlocal solved_count
        with lock:
            solved_count += pair_count
            monitor.progress("binary SVMs", solved_count, total)

    solution = Solution(problem, table, report_progress)
    _run_solver(problem, pairs, config.backend, solution)
    return solution


def _run_solver(problem: Problem, pairs: np.ndarray, backend: Backend, solution: Solution) -> None:
    """Solve this process's shard of `pairs`, and gather the results of all processes."""
    if len(local_pairs := pairs[cluster.get_process_index() :: cluster.get_process_count()]):
        _SOLVERS[resolve_backend(backend)](problem, local_pairs, solution)
    if cluster.get_process_count() > 1:
        for array in solution.coefficients, solution.intercepts:
            local_indices = np.flatnonzero(array)
            for indices, values in cluster.all_gather((local_indices, array.flat[local_indices])):
                array.flat[indices] = values
