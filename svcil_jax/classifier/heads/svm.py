"""Heads on the SVMs of a feature bank."""

import numpy as np

from svcil_jax.classifier.heads.base import Head
from svcil_jax.classifier.heads.calibration import fit_logit_scale
from svcil_jax.classifier.heads.prototypes import WhitenedPrototypes
from svcil_jax.classifier.heads.svm_scoring import build_balanced_scorer, build_voting_scorer
from svcil_jax.classifier.memory.feature_bank import FeatureBank, get_unit_gamma
from svcil_jax.classifier.task import Task
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree


class VotingSvmHead(Head[FeatureBank]):
    """One-vs-one votes, as in libsvm."""

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        bank, gamma = FeatureBank.from_arrays(kept), get_unit_gamma(self.config.svm)
        return [build_voting_scorer(bank.to_svm(gamma), bank.features, bank.row_counts)]


class BalancedSvmHead(Head[FeatureBank]):
    """Calibrated probabilities that are corrected for class imbalance."""

    def fit(self, memory: FeatureBank, task: Task, weights: ArrayTree) -> ArrayTree:
        return fit_balanced_head(memory, get_unit_gamma(self.config.svm))

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        bank, gamma = FeatureBank.from_arrays(kept), get_unit_gamma(self.config.svm)
        return build_balanced_predictor(bank, gamma, kept)


def fit_balanced_head(bank: FeatureBank, gamma: float) -> ArrayTree:
    """Return the prototypes and the calibration factor of `bank`, whose kernel has `gamma`."""
    prototypes = WhitenedPrototypes.fit(bank)
    logit_scale = fit_logit_scale(bank, prototypes, gamma)
    return {"prototypes": prototypes.directions, "sharpness": np.asarray(logit_scale, "f4")}


def build_balanced_predictor(
    bank: FeatureBank, gamma: float, head: ArrayTree
) -> list[BatchedFunction]:
    """Return the chain from quantized features to logits and familiarity, for a fitted `head`."""
    return [build_balanced_scorer(bank, gamma, head["prototypes"], head["sharpness"])]
