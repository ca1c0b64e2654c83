"""Weighted agglomerative clustering (Ward, 1963), so that merged vectors can merge again."""

import numpy as np

_MAX_COST_ELEMENTS = 2**22  # that are held in memory at once


def assign_clusters(points: np.ndarray, weights: np.ndarray, cluster_count: int) -> np.ndarray:
    """Merge the cheapest pairs of points until `cluster_count` clusters remain.

    Args:
        points: One row for each point.
        weights: The number of samples that each point stands for.
        cluster_count: The maximum number of clusters.

    Returns:
        For each point, the lowest index in its cluster.
    """
    means, weights = points.astype(np.float32), weights.astype(np.float32)
    roots, active = np.arange(len(points)), np.arange(len(points))
    while len(active) > cluster_count:
        pairs = _find_merge_pairs(means[active], weights[active], len(active) - cluster_count)
        target, source = active[pairs]
        fraction = weights[source] / (weights[target] + weights[source])
        means[target] += fraction[:, None] * (means[source] - means[target])
        weights[target] += weights[source]
        roots[source] = target
        roots, active = roots[roots], np.setdiff1d(active, source)
    return roots


def _find_merge_pairs(points: np.ndarray, weights: np.ndarray, max_count: int) -> np.ndarray:
    """Return, as (2, pairs), pairs that `max_count` greedy merges are certain to join.

    They are mutual nearest neighbors, and no merge makes a neighbor nearer.
    """
    indices, squared_norms = np.arange(len(points)), np.square(points).sum(1)
    neighbors, min_costs = np.zeros(len(points), int), np.zeros(len(points))
    for rows in np.array_split(indices, len(points) ** 2 // _MAX_COST_ELEMENTS + 1):
        costs = squared_norms[rows, None] + squared_norms - 2 * (points[rows] @ points.T)
        costs /= 1 / weights[rows, None] + 1 / weights
        costs[np.arange(len(rows)), rows] = np.inf
        neighbors[rows], min_costs[rows] = costs.argmin(1), costs.min(1)
    cheapest = np.argsort(min_costs, kind="stable")[: max_count + 1]
    mutual_mask = (neighbors[neighbors[cheapest]] == cheapest) & (cheapest < neighbors[cheapest])
    # Rounding can leave no mutual pair.
    selected = cheapest[mutual_mask][:max_count] if mutual_mask.any() else cheapest[:1]
    return np.sort([selected, neighbors[selected]], axis=0)
