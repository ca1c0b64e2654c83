"""The familiarity threshold below which a classifier gives no label."""

from dataclasses import asdict, dataclass, replace
from typing import Literal, Self

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.heads.calibration import estimate_leave_one_out
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.memory.feature_bank import FeatureBank, get_unit_gamma
from svcil_jax.errors import InputError
from svcil_jax.model.state import ModelState

_MAX_PROBE_COUNT = 1024  # The recall at 95% then has a standard error of 0.7 points.


@dataclass(frozen=True)
class Calibration:
    """A threshold, and how it was chosen.

    Attributes:
        known_recall: The fraction of known images to accept.
        threshold: The lowest familiarity that is accepted.
        source: "samples" for the stored features, with which it is fitted again after every
            change, or "images" for held-out images.
        sample_count: The number of familiarity scores that it was fitted to.
    """

    known_recall: float
    threshold: float
    source: Literal["samples", "images"]
    sample_count: int

    @classmethod
    def fit(
        cls, familiarity: np.ndarray, known_recall: float, source: Literal["samples", "images"]
    ) -> Self:
        """Select the conformal quantile, since a new score is equally likely at every rank."""
        rank = max(_compute_rank(known_recall, len(familiarity)), 1)
        threshold = float(np.sort(familiarity)[rank - 1]) if len(familiarity) else 0.0
        return cls(known_recall, threshold, source, len(familiarity))

    @classmethod
    def from_state(cls, state: ModelState) -> Self | None:
        """Return the calibration of `state`, if it has one."""
        return cls(**fields) if (fields := state.record.get("calibration")) else None

    def check_sample_count(self) -> None:
        """Raise InputError if the scores were too few to resolve `known_recall`."""
        if not _compute_rank(self.known_recall, self.sample_count):
            required_count = int(np.ceil(round(1 / (1 - self.known_recall), 6))) - 1
            raise InputError(
                f"known_recall={self.known_recall} requires at least {required_count:,} "
                f"{self.source}, got {self.sample_count:,}. Lower it, or give more held-out "
                "images with --images. Nothing has changed."
            )


def get_threshold(state: ModelState) -> float:
    """Return the familiarity below which the model of `state` rejects an image, or 0."""
    calibration = Calibration.from_state(state)
    return calibration.threshold if calibration else 0.0


def set_calibration[C](state: ModelState[C], calibration: Calibration | None) -> ModelState[C]:
    """Return `state` with `calibration` in its record."""
    return replace(
        state, record=state.record | {"calibration": calibration and asdict(calibration)}
    )


def calibrate_on_samples(state: ModelState[ClassifierConfig], known_recall: float) -> Calibration:
    """Fit a threshold to the leave-one-out familiarity of the features that `state` stores."""
    familiarity = np.zeros(0)
    if state.classes:
        bank = FeatureBank.from_arrays(state.kept)
        # Hashes are uniformly distributed, and independent of the order of learning.
        rows = np.flatnonzero(bank.row_counts[bank.labels] > 1)
        rows = np.sort(rows[np.argsort(bank.hashes[rows], kind="stable")[:_MAX_PROBE_COUNT]])
        if len(rows):
            prototypes, gamma = WhitenedPrototypes.fit(bank), get_unit_gamma(state.config.svm)
            _, familiarity = estimate_leave_one_out(bank, prototypes, rows, gamma)
    return Calibration.fit(familiarity, known_recall, "samples")


def _compute_rank(known_recall: float, sample_count: int) -> int:
    # In floating point, (1 - 0.9) * 10 is below 1.
    return int(round((1 - known_recall) * (sample_count + 1), 6))
