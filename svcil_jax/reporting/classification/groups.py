"""Grouping of runs that differ only in seed or class order, and comparison of the groups."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from svcil_jax.config.fields import Settings, format_config_value
from svcil_jax.experiment.results import FinishedRun

# By aspect, such as "backbone": the `repr` of each value that must match in a fair comparison.
type _Conditions = dict[str, dict[str, str]]


@dataclass(frozen=True, kw_only=True)
class RunGroup:
    """Repetitions of one run.

    Attributes:
        label: The method, and the settings that distinguish it from that method's other groups.
        runs: The repetitions.
        settings: Their settings, except the seed and the class order.
        differences: The aspects in which the group differs from most other groups.
    """

    label: str
    runs: list[FinishedRun]
    settings: Settings
    differences: list[str]

    def get_values(self, metric: str) -> np.ndarray:
        """Return `metric` for each run, with NaN where it is missing."""
        return np.array([run.results.get(metric) for run in self.runs], float)

    def get_task_values(self, metric: str) -> np.ndarray:
        """Return `metric` as an array of shape (runs, tasks), with NaN where it is missing."""
        return np.array([[t.get(metric) for t in run.results["tasks"]] for run in self.runs], float)


def compute_std(values: np.ndarray) -> np.ndarray:
    """Return the sample standard deviation of `values` over axis 0, or 0 for a single row."""
    return values.std(0, ddof=int(len(values) > 1))


def group_runs(runs: Sequence[FinishedRun]) -> list[RunGroup]:
    """Group the repetitions among `runs`, and return the groups in descending order of AVG."""
    members = defaultdict(list)
    for run in runs:
        identity = sorted(_get_group_settings(run).items()), run.data_digest, _get_class_counts(run)
        members[repr(identity)].append(run)
    all_settings = [_get_group_settings(repetitions[0]) for repetitions in members.values()]
    labels = [_format_label(settings, all_settings) for settings in all_settings]
    conditions = [*map(_collect_conditions, members.values())]
    groups = [
        RunGroup(
            label=label if labels.count(label) == 1 else f"{label} ({repetitions[0].name})",
            runs=repetitions,
            settings=all_settings[index],
            differences=_find_differences(conditions[index], conditions),
        )
        for index, (label, repetitions) in enumerate(zip(labels, members.values(), strict=True))
    ]
    return sorted(groups, key=lambda group: -group.get_values("average_accuracy").mean())


def find_varying_keys(all_settings: Sequence[Settings]) -> list[str]:
    """List the keys that have several values, among those of `all_settings` that contain them."""
    keys = dict.fromkeys(key for settings in all_settings for key in settings)
    return [key for key in keys if len({repr(s[key]) for s in all_settings if key in s}) > 1]


def _get_group_settings(run: FinishedRun) -> Settings:
    return {k: v for k, v in run.settings.items() if k not in ("seed", "protocol.order")}


def _get_class_counts(run: FinishedRun) -> list[int]:
    return [task["classes"] for task in run.results["tasks"]]


def _format_label(settings: Settings, all_settings: list[Settings]) -> str:
    parts = [settings["method"]]
    leaf_counts = Counter(key.split(".")[-1] for key in settings)
    for key in find_varying_keys([s for s in all_settings if s["method"] == settings["method"]]):
        if key in settings:
            name = key if leaf_counts[leaf := key.split(".")[-1]] > 1 else leaf
            parts.append(f"{name}={format_config_value(settings[key])}")
    return ", ".join(parts)


def _collect_conditions(runs: list[FinishedRun]) -> _Conditions:
    settings = runs[0].settings

    def select_keys(*prefixes: str) -> dict[str, str]:
        return {key: repr(value) for key, value in settings.items() if key.startswith(prefixes)}

    # memory.quality stands for the codec: raw images lack it, in every format.
    memory_keys = "memory.bytes", "memory.size", "memory.store", "memory.quality"
    memory = [(key, settings.get(key)) for key in memory_keys]
    return {
        "backbone": select_keys("backbone."),
        "class order": {"orders": repr(sorted({(*run.results["class_order"],) for run in runs}))},
        "memory": {"memory": repr({key: value for key, value in memory if value})},
        "schedule": select_keys("train.", "augment."),
    }


def _find_differences(conditions: _Conditions, all_conditions: list[_Conditions]) -> list[str]:
    def find_mode(aspect: str, key: str) -> str:
        counts = Counter(other[aspect][key] for other in all_conditions if key in other[aspect])
        # Methods without a memory are the flagged ones, even if they are the majority.
        return max(counts, key=lambda value: (value != repr({}), counts[value]))

    return [
        aspect
        for aspect, values in conditions.items()
        if any(value != find_mode(aspect, key) for key, value in values.items())
    ]
