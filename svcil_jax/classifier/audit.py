"""The audit measurements of a classifier."""

from dataclasses import replace

import numpy as np

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.learner import ClassifierLearner
from svcil_jax.model.audit import RELEARNING_STEP_COUNT, AuditDataset, Auditor

_FOLD_COUNT, _REPEAT_COUNT = 5, 4
_PROBE_PENALTY = 100  # for features of unit variance; with few images a weaker one overfits


class ClassifierAuditor(Auditor[ClassifierConfig, ClassifierLearner]):
    """A linear probe on the backbone's features, and the balanced accuracy after relearning."""

    needs_other_classes = True

    def measure_traces(
        self, learner: ClassifierLearner, data: AuditDataset
    ) -> dict[str, float | None]:
        features = learner.method.trainer.extract_features(learner.state.weights, data.examples)
        return {"probe": compute_probe_accuracy(features, data.target_mask)}

    def score_class(self, learner: ClassifierLearner, data: AuditDataset) -> float:
        logits, _ = learner.predictor(data.examples)
        predicted_mask = logits.argmax(1) == learner.state.classes.index(data.label)
        return balanced_accuracy(data.target_mask, predicted_mask)

    def limit_training(self, config: ClassifierConfig) -> ClassifierConfig:
        return replace(config, train=replace(config.train, max_steps=RELEARNING_STEP_COUNT))


def balanced_accuracy(target_mask: np.ndarray, predicted_mask: np.ndarray) -> float:
    """Return the mean recall of a binary prediction, in percent. Chance is 50."""
    true_positive_rate = predicted_mask[target_mask].mean()
    return float(50 * (true_positive_rate + 1 - predicted_mask[~target_mask].mean()))


def compute_probe_accuracy(features: np.ndarray, target_mask: np.ndarray) -> float:
    """Return the cross-validated balanced accuracy of logistic regression on `features`."""
    # Its import is slow, and no other command needs it.
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import RepeatedStratifiedKFold

    inputs = (features - features.mean(0)) / np.maximum(features.std(0), 1e-6)
    folds = RepeatedStratifiedKFold(n_splits=_FOLD_COUNT, n_repeats=_REPEAT_COUNT, random_state=0)
    probe = LogisticRegression(alpha=_PROBE_PENALTY, class_weight="balanced", max_iter=1000)
    scores = []
    for train, test in folds.split(inputs, target_mask):
        probe.fit(inputs[train], target_mask[train])
        scores.append(balanced_accuracy(target_mask[test], probe.predict(inputs[test])))
    return float(np.mean(scores))
