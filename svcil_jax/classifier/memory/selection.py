"""Rules that select the examples of a class that stay in memory."""

from functools import partial
from typing import NamedTuple

import numpy as np

from svcil_jax.classifier.config import MemoryConfig
from svcil_jax.classifier.features import normalize_rows
from svcil_jax.classifier.memory.exemplar_storage import Selector
from svcil_jax.config.resolution import IgnoredKeys, collect_ignored_keys
from svcil_jax.svm.margins import compute_boundary_distances
from svcil_jax.svm.parameters import SvmParameters


class Ranking(NamedTuple):
    """Each example's distance to the nearest boundary, and its coefficient's magnitude there.

    They are infinity and 0 for an example that is not a support vector.
    """

    distance: np.ndarray
    coefficient: np.ndarray


def needs_svm(config: MemoryConfig) -> bool:
    """Return whether `memory.rule` depends on the support vectors."""
    return config.rule in ("boundary", "support_herding")


def rank_by_boundary(
    config: MemoryConfig,
    svm: SvmParameters | None,
    support: np.ndarray,
    example_count: int,
    tol: float,
) -> Ranking | None:
    """Rank the examples for `select_exemplars`.

    Args:
        config: The memory's settings.
        svm: An SVM fitted on the examples. Only the boundary rule needs it.
        support: The indices of its support vectors.
        example_count: The number of examples.
        tol: The solver's tolerance.

    Returns:
        None if the rule needs no SVM. Under `support_herding` all support vectors tie.
    """
    if not needs_svm(config):
        return None
    distance, coefficient = np.full(example_count, np.inf), np.zeros(example_count)
    if config.rule == "boundary" and svm is not None:
        distance[support], coefficient[support] = compute_boundary_distances(svm, tol)
    else:
        distance[support] = 0
    return Ranking(distance, coefficient)


def get_ignored_selection_keys(config: MemoryConfig) -> IgnoredKeys:
    """Return the keys that the cap and the rule of `config` disable."""
    steps = [f"memory.{step}" for step in ("nearest", "cosine", "similarity", "farthest", "pool")]
    rules = [
        (config.bytes, "memory.bytes", ["memory.size"]),
        (not config.bytes, "memory.size", ["memory.packed"]),
        (not config.cosine, "memory.cosine", ["memory.similarity"]),
        (not config.farthest, "memory.farthest", ["memory.pool"]),
        (config.rule != "boundary", "memory.rule", steps),
        (not config.is_capped, "memory.size", ["memory.rule", "svm.refit", *steps]),
    ]
    return collect_ignored_keys(rules)


def select_exemplars(
    config: MemoryConfig,
    features: np.ndarray,
    labels: np.ndarray,
    ranking: Ranking | None,
    quota: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Select examples of each class by `memory.rule`.

    Args:
        config: The memory's settings.
        features: One row for each example.
        labels: Their class indices.
        ranking: The result of `rank_by_boundary`.
        quota: The maximum number of examples of a class.
        rng: Draws the random choices.

    Returns:
        The selected indices, grouped by class.
    """
    order = np.argsort(labels, kind="stable")
    class_rows = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
    select = partial(_select_from_class, config, features, ranking, rng, False)
    return np.concatenate([select(rows, quota) for rows in class_rows])


def build_selector(
    config: MemoryConfig, features: np.ndarray, ranking: Ranking | None, rng: np.random.Generator
) -> Selector:
    """Return `memory.rule` for `store_exemplars`. See `select_exemplars` for the arguments."""
    # Tiles keep their order, so a class within its quota needs a ranking too.
    return partial(_select_from_class, config, features, ranking, rng, config.codec != "raw")


def _select_from_class(
    config: MemoryConfig,
    features: np.ndarray,
    ranking: Ranking | None,
    rng: np.random.Generator,
    always_rank: bool,
    rows: np.ndarray,
    quota: int,
) -> np.ndarray:
    if len(rows) <= quota and not (always_rank and config.is_capped):
        return rows
    points, quota = features[rows].astype(np.float64), min(quota, len(rows))
    if config.rule == "random":
        return rows[rng.permutation(len(rows))[:quota]]
    if ranking is None:
        return rows[select_by_herding(points, quota)]
    if config.rule == "support_herding":
        return rows[select_by_herding(points, quota, np.isfinite(ranking.distance[rows]))]
    class_ranking = Ranking(ranking.distance[rows], ranking.coefficient[rows])
    return rows[select_near_boundary(config, points, class_ranking, quota, rng)]


def select_near_boundary(
    config: MemoryConfig, points: np.ndarray, ranking: Ranking, quota: int, rng: np.random.Generator
) -> np.ndarray:
    """Apply the rule of Zhang et al. to one class. See `select_exemplars` for the arguments."""
    shuffled = rng.permutation(len(points))
    support_mask = np.isfinite(ranking.distance)
    order = np.lexsort((-ranking.coefficient, ranking.distance)) if config.nearest else shuffled
    support = order[support_mask[order]]
    pool = _drop_similar(points, support, config.similarity) if config.cosine else support
    if config.farthest:
        pool = _sample_farthest_points(points, pool[: config.pool * quota], quota)
    # If too few remain, the dropped support vectors follow, and then the other examples.
    dropped = support[~np.isin(support, pool)]
    return np.concatenate([pool, dropped, shuffled[~support_mask[shuffled]]])[:quota]


def select_by_herding(
    points: np.ndarray, quota: int, preferred_mask: np.ndarray | bool = True
) -> np.ndarray:
    """Select the points whose running mean stays nearest to the mean of all (Welling, 2009).

    Args:
        points: The features of one class.
        quota: The number of points to select.
        preferred_mask: The others are selected only when none of these is left.

    Returns:
        The indices, in the order of selection.
    """
    centered = points - points.mean(0)
    squared_norms = np.square(centered).sum(1)
    total, available_mask = np.zeros(points.shape[1]), np.ones(len(points), bool)
    indices = []
    for _ in range(quota):
        candidate_mask = available_mask & preferred_mask
        candidate_mask = candidate_mask if candidate_mask.any() else available_mask
        index = np.where(candidate_mask, squared_norms + 2 * (centered @ total), np.inf).argmin()
        total += centered[index]
        available_mask[index] = False
        indices.append(index)
    return np.array(indices)


def _drop_similar(points: np.ndarray, order: np.ndarray, max_similarity: float) -> np.ndarray:
    directions, retained_mask = normalize_rows(points[order]), np.ones(len(order), bool)
    for i in range(len(order)):
        if retained_mask[i]:
            retained_mask[i + 1 :] &= directions[i + 1 :] @ directions[i] <= max_similarity
    return order[retained_mask]


def _sample_farthest_points(points: np.ndarray, pool: np.ndarray, quota: int) -> np.ndarray:
    points, distances, indices = points[pool], np.full(len(pool), np.inf), []
    for _ in range(min(quota, len(pool))):
        index = distances.argmax()
        distances = np.minimum(distances, np.square(points - points[index]).sum(1))
        distances[index] = -1
        indices.append(index)
    return pool[np.array(indices, int)]
