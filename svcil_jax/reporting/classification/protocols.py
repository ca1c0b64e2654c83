"""The data and tasks of a run. Only runs with equal ones share a table or a figure."""

from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Self

from svcil_jax.experiment.results import FinishedRun


@dataclass(frozen=True, kw_only=True)
class RunProtocol:
    """What a run learned and was evaluated on, apart from the class order.

    Attributes:
        data_name: data.name. The same images may have several names.
        data_digest: A hash of the images and labels of both splits.
        task_sizes: The number of new classes in each task.
        shots: protocol.shots.
        validation: data.validation.
        per_class: data.per_class.
    """

    data_name: str = field(compare=False)
    data_digest: str
    task_sizes: tuple[int, ...]
    shots: int | None
    validation: float
    per_class: int | None

    @classmethod
    def from_run(cls, run: FinishedRun) -> Self:
        """Return the protocol of `run`."""
        class_counts = [0, *(task["classes"] for task in run.results["tasks"])]
        return cls(
            data_name=run.settings["data.name"],
            data_digest=run.data_digest,
            task_sizes=tuple(after - before for before, after in pairwise(class_counts)),
            shots=run.settings.get("protocol.shots"),
            validation=run.settings.get("data.validation", 0.0),
            per_class=run.settings.get("data.per_class"),
        )

    @property
    def title(self) -> str:
        """A description such as "cifar100, 60 + 8×5 classes, 5 shots"."""
        base, *increments = self.task_sizes
        terms = [f"{len([*repeats])}×{size}" for size, repeats in groupby(increments)]
        parts = [self.data_name, f"{' + '.join([str(base), *terms])} classes"]
        if self.shots:
            parts.append(f"{self.shots} shots")
        if self.validation:
            parts.append(f"validation {self.validation}")
        if self.per_class:
            parts.append(f"{self.per_class} images per class")
        return ", ".join(parts)


def format_protocol_titles(protocols: list[RunProtocol]) -> list[str]:
    """Return a distinct title for each of `protocols`."""
    titles = [protocol.title for protocol in protocols]
    return [
        title if titles.count(title) == 1 else f"{title}, images {protocol.data_digest[:8]}"
        for title, protocol in zip(titles, protocols, strict=True)
    ]
