"""Tables of the results of generator runs, and the matrices of the heat maps."""

from collections import defaultdict

import numpy as np

from svcil_jax.experiment.generation.roles import ROLES, compute_mean
from svcil_jax.experiment.results import Results
from svcil_jax.reporting.generation.published import get_published_scores
from svcil_jax.reporting.markup import Table

_CLASS_METRIC_TITLES = {
    "score": "score",
    "real_score": "real images",
    "surrogate_score": "the surrogate",
    "noise_score": "noise",
    "recall": "recall",
    "joint_recall": "joint recall",
    "frechet": "Fréchet distance",
    "neighbor_distance": "distance to training images",
    "real_neighbor_distance": "that of real images",
    "copy_fraction": "copies",
}


def build_paper_table(runs: dict[str, Results]) -> Table:
    """Build a table of measured and published scores. It is empty if `runs` has no paper's pair."""
    runs_by_pair = defaultdict(list)
    for results in runs.values():
        if get_published_scores(results["data"], results["pair"]):
            runs_by_pair[results["data"], *results["pair"]].append(results)
    rows = []
    for (dataset, *pair), pair_runs in runs_by_pair.items():
        published = get_published_scores(dataset, pair)
        variants: dict[tuple, list[Results]] = {variant: [] for variant in published}
        for results in pair_runs:
            surrogate = "none, equal compute" if results["equal_compute"] else results["surrogate"]
            variants.setdefault((results["method"], surrogate), []).append(results)
        title = " → ".join(pair_runs[0]["class_names"][index] for index in pair)
        for variant, repetitions in variants.items():
            scores = [compute_mean([results[role] for results in repetitions]) for role in ROLES]
            scores += published.get(variant, [None] * len(ROLES))
            rows.append([title, *variant, *(_format_cell(score, 2) for score in scores)])
    header = ["forget → learn", "method", "surrogate", *ROLES, *(f"paper: {r}" for r in ROLES)]
    return [header, *rows] if rows else []


def build_run_table(runs: dict[str, Results]) -> Table:
    """Build a table with a row for each of `runs`, which holds results by name."""
    table = [["run", *ROLES, "recall, retained", "recall, new", "seconds"]]
    for name, results in runs.items():
        scores = [results[role] for role in ROLES] + [results["recall"][role] for role in ROLES[1:]]
        seconds = _format_cell(results["seconds"], 1)
        table.append([name or results["method"], *map(_format_cell, scores), seconds])
    return table


def build_task_table(results: Results) -> Table:
    """Build a table with a row for each task in a run's `results`."""
    table = [["task", *ROLES, "seconds"]]
    for task in results["tasks"]:
        scores = [_format_cell(task[role]) for role in ROLES]
        table.append([task["move"], *scores, _format_cell(task["seconds"], 1)])
    return table


def build_class_table(results: Results) -> Table:
    """Build a table with a row for each class, after the last task in a run's `results`."""
    per_class = results["tasks"][-1]["per_class"]
    metrics = [m for m in _CLASS_METRIC_TITLES if any(m in entry for entry in per_class.values())]
    table = [["class", "role", *(_CLASS_METRIC_TITLES[metric] for metric in metrics)]]
    for label, entry in per_class.items():
        cells = [_format_cell(entry.get(m), 1 if m == "frechet" else 3) for m in metrics]
        table.append([label, entry["role"], *cells])
    return table


def compute_gains(runs: dict[str, Results]) -> dict[tuple[str, str], tuple[list[str], np.ndarray]]:
    """Compute the gain in the new class's score from forgetting with noise, over no forgetting.

    Args:
        runs: Results by name.

    Returns:
        By data set and method, the class labels and a matrix indexed [forgotten, new]. It is NaN
        for a pair that was not run both ways. Matrices with fewer than two gains are omitted.
    """
    all_scores: dict[tuple, dict[tuple, list[float]]] = defaultdict(lambda: defaultdict(list))
    labels, gains = {}, {}
    for results in runs.values():
        if results["pair"] and not results["equal_compute"]:
            labels[results["data"]] = results["class_names"]
            scores = all_scores[results["data"], results["method"]]
            scores[*results["pair"], results["surrogate"]].append(results["new"])
    for (dataset, method), scores in all_scores.items():
        matrix = np.full((len(labels[dataset]),) * 2, np.nan)
        for *pair, surrogate in scores:
            if surrogate == "noise" and (*pair, "none") in scores:
                matrix[*pair] = np.mean(scores[*pair, "noise"]) - np.mean(scores[*pair, "none"])
        if np.isfinite(matrix).sum() > 1:
            gains[dataset, method] = labels[dataset], matrix
    return gains


def _format_cell(value: float | None, digit_count: int = 3) -> str:
    return "" if value is None else f"{value:.{digit_count}f}"
