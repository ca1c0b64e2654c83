"""RanPAC (McDonnell et al., 2023): ridge regression on a wide random projection of the features.

With `backbone.adapter: lora`, the paper's first phase adapts the backbone to the base task.
"""

from dataclasses import dataclass
from functools import cached_property

import jax
import numpy as np
import scipy.linalg
from flax import struct
from jax import Array

from svcil_jax.classifier import network
from svcil_jax.classifier.heads.base import ScorerHead, scorer
from svcil_jax.classifier.memory.base import FeatureExtractor, Memory
from svcil_jax.classifier.methods.settled import Settled
from svcil_jax.classifier.objectives import CrossEntropy
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Phases, View
from svcil_jax.config.fields import Settings
from svcil_jax.errors import InputError
from svcil_jax.losses.classification import l2_normalize_smooth
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.runtime.devices import pad_rows
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.step import Metrics

_CHUNK_SIZE = 5000  # examples that are projected at once; the first chunk selects the ridge
_RIDGE_CANDIDATES = 10.0 ** np.arange(-8, 9)
_LOGIT_SCALE = 10  # It changes no label.
# The authors' settings for ViT-B/16.
_ADAPTER_DEFAULTS: Settings = {
    "backbone.adapter_scale": 1,
    "train.epochs": 20,
    "train.batch_size": 48,
    "augment.min_crop_area": 0.05,
    "augment.flip": True,
    "augment.shift": 0,
    "augment.brightness": 0,
}
_SGD_DEFAULTS = {"train.optimizer": "sgd", "train.learning_rate": 0.01, "train.weight_decay": 5e-4}
_REFUSAL = "ranpac sums all classes into one matrix, so it cannot {}. Learn into a new model."


@dataclass(frozen=True)
class GramState:
    """The projection, the Gram matrix, the class sums, and the current task's unstored ridge."""

    projection: np.ndarray
    gram: np.ndarray
    sums: np.ndarray
    ridge: float = 0


@dataclass(frozen=True)
class GramMemory(Memory[GramState]):
    """Accumulates the normal equations of the projected features."""

    extract_features: FeatureExtractor

    def from_arrays(self, arrays: ArrayTree) -> GramState | None:
        return GramState(arrays["projection"], arrays["gram"], arrays["sums"]) if arrays else None

    def to_arrays(self, state: GramState) -> ArrayTree:
        return {"projection": state.projection, "gram": state.gram, "sums": state.sums}

    def add_samples(self, task: Task, weights: ArrayTree) -> GramState:
        if task.removal.classes:
            raise InputError(_REFUSAL.format("replace a class's examples"))
        task, width = task.select_new_examples(), self.config.ranpac.width
        features = self.extract_features(weights, task.examples)
        state = task.memory or GramState(
            task.rng.standard_normal((features.shape[1], width), np.float32),
            np.zeros((width, width), np.float32),
            np.zeros((0, width), np.float32),
        )
        gram, sums = state.gram.copy(), pad_rows(state.sums, task.classes).copy()
        order = task.rng.permutation(len(features))
        for start in range(0, len(order), _CHUNK_SIZE):
            rows = order[start : start + _CHUNK_SIZE]
            hidden = np.maximum(features[rows] @ state.projection, 0)
            targets = np.eye(task.classes, dtype=np.float32)[task.labels[rows]]
            gram += hidden.T @ hidden
            sums += targets.T @ hidden
            if not start:
                ridge = _select_ridge(hidden, targets)
        return GramState(state.projection, gram, sums, ridge)

    def remove_classes(self, state: GramState, retained_class_mask: np.ndarray) -> GramState:
        raise InputError(_REFUSAL.format("forget one"))

    def can_remove_sample(self, state: GramState, sample_hash: int, class_index: int) -> bool:
        return False

    @property
    def uses_rng(self) -> bool:
        return True


class RidgeHead(ScorerHead[GramState]):
    """Solves the normal equations."""

    def fit(self, memory: GramState, task: Task, weights: ArrayTree) -> ArrayTree:
        # A smaller ridge would be lost in the Gram matrix's rounding.
        ridge = max(memory.ridge, 1e-7 * float(np.trace(memory.gram)), 1e-8)
        task.measure(ridge=ridge)
        system = memory.gram.astype(np.float64)
        system[np.diag_indices_from(system)] += ridge
        factor = scipy.linalg.cho_factor(system.T, overwrite_a=True)
        return {"head": scipy.linalg.cho_solve(factor, memory.sums.T).T.astype("f4", order="C")}


@struct.dataclass
class CosineCrossEntropy:
    """Cross-entropy of the cosines between features and head rows, times the parameter "scale"."""

    cross_entropy: CrossEntropy

    def __call__(self, view: View) -> Metrics:
        features, rows = map(l2_normalize_smooth, (view.outputs.features, view.params["head"]))
        outputs = view.outputs._replace(logits=view.params["scale"] * features @ rows.T)
        return self.cross_entropy(view._replace(outputs=outputs))


class Ranpac(Settled):
    """Composes a GramMemory with a RidgeHead."""

    reads = ["ranpac"]

    def get_defaults(self) -> Settings:
        if not self.config.backbone.has_adapter:
            return super().get_defaults()
        is_sgd = self.config.train.optimizer == "sgd"
        return {**super().get_defaults(), **_ADAPTER_DEFAULTS, **(_SGD_DEFAULTS if is_sgd else {})}

    def first_phases(self, task: Task) -> Phases:
        if not self.config.backbone.has_adapter:
            return super().first_phases(task)
        loss = CosineCrossEntropy(CrossEntropy.over(task.labels, task.classes))
        head = network.add_class_rows(task.old, task.classes, task.rng)["params"]["head"]
        return [Phase(task.examples, task.labels, loss, start={"head": head, "scale": 1.0})]

    @cached_property
    def memory(self) -> GramMemory:
        return GramMemory(self.config, self.trainer.extract_features)

    @cached_property
    def head(self) -> RidgeHead:
        return RidgeHead(self.config, self.trainer.build_feature_chain, self.scorer)

    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        return scorer(_compute_logits, kept["head"], shared=(kept["projection"],))


def _select_ridge(hidden: np.ndarray, targets: np.ndarray) -> float:
    """Return the ridge whose fit to four fifths of the examples errs least on the others."""
    split = max(4 * len(hidden) // 5, 1)
    kernel = hidden @ hidden[:split].T  # In the dual, one decomposition serves every ridge.
    values, vectors = np.linalg.eigh(kernel[:split].astype(np.float64))
    left, right = kernel[split:] @ vectors, vectors.T @ targets[:split]
    predictions = (left @ (right / (abs(values) + ridge)[:, None]) for ridge in _RIDGE_CANDIDATES)
    errors = [np.square(prediction - targets[split:]).sum() for prediction in predictions]
    return float(_RIDGE_CANDIDATES[np.argmin(errors)])


def _compute_logits(features: Array, head: Array, projection: Array) -> Array:
    return _LOGIT_SCALE * jax.nn.relu(features @ projection) @ head.T
