"""Solver backends with scikit-learn's binary interface: cuML and scikit-learn.

Both fit one class pair at a time, because cuML's multiclass wrapper does not expose its
coefficients and recomputes gamma for each pair.
"""

from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from svcil_jax.errors import InputError
from svcil_jax.svm.problem import Problem, Solution
from svcil_jax.svm.solver import solve_with_jax


def solve_with_sklearn(problem: Problem, pairs: np.ndarray, solution: Solution) -> None:
    """Solve the class `pairs` of `problem` with libsvm, and record them in `solution`."""
    from sklearn.svm import SVC

    _fit_pairs(SVC, problem, pairs, solution)


def solve_with_cuml(problem: Problem, pairs: np.ndarray, solution: Solution) -> None:
    """Solve class pairs with cuML, and verify the first pair against the JAX solver.

    Args:
        problem: The training points and their costs.
        pairs: Class indices, of shape (pairs, 2).
        solution: Receives the coefficients and intercepts.

    Raises:
        InputError: If the two solvers disagree.
    """
    import cupy
    from cuml.svm import SVC

    # Each fit allocates its kernel cache, 1,024 MiB by default, on the GPU that JAX also uses.
    kernel_mib = 4 * float(problem.counts[pairs].sum(1).max()) ** 2 / 2**20
    factory = partial(SVC, output_type="numpy", cache_size=min(kernel_mib + 1, 1024.0))
    # cuML uses CuPy's current device, which defaults to the first GPU in every process of a host.
    with cupy.cuda.Device(jax.local_devices()[0].local_hardware_id):
        _fit_pairs(factory, problem, pairs[:1], solution)
        _verify_pair(problem, pairs[0], solution)  # CI cannot run cuML.
        _fit_pairs(factory, problem, pairs[1:], solution)


def _fit_pairs(factory: Callable, problem: Problem, pairs: np.ndarray, solution: Solution) -> None:
    for pair in pairs:
        rows, y = problem.select_pair(*pair)
        costs = problem.costs[rows]
        # Scaled points have gamma 1/2. The decision is positive for the larger label, y = 1.
        estimator = factory(C=float(costs.max()), kernel="rbf", gamma=0.5, tol=problem.tol)
        estimator.fit(problem.x[rows], y, sample_weight=costs / costs.max())
        beta, b = np.reshape(estimator.dual_coef_, (1, -1)), np.reshape(estimator.intercept_, 1)
        solution.record_pairs(pair[None], rows[None, estimator.support_], beta, b)


def _verify_pair(problem: Problem, pair: np.ndarray, solution: Solution) -> None:
    """Compare the decisions of `pair` with the JAX solver's, on up to 64 training points."""
    reference = Solution(problem, solution.table)
    solve_with_jax(problem, pair[None], reference)
    rows, y = problem.select_pair(*pair)
    columns = solution.table.find_columns(pair, pair[::-1])
    beta = (solution.coefficients - reference.coefficients)[rows, np.where(y > 0, *columns)]
    b = (solution.intercepts - reference.intercepts)[pair[0], columns[0]]
    x = problem.x[rows].astype(np.float64)
    probes = x[:: -(-len(x) // 64)]
    error = max(abs(np.exp(-np.square(x - probe).sum(1) / 2) @ beta + b) for probe in probes)
    if not error <= (tolerance := max(0.05, 20 * problem.tol)):
        raise InputError(
            f"cuML's decisions differ from the JAX solver's by {error:.3g} on the first class "
            f"pair, which exceeds the tolerance of {tolerance:.3g}. Set svm.backend to jax."
        )
