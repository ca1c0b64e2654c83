"""Heads on a backbone that trains."""

from dataclasses import dataclass, field

import flax.linen as nn
import numpy as np

from svcil_jax.classifier import inference
from svcil_jax.classifier.adapter_network import AdapterNetwork
from svcil_jax.classifier.features import compute_class_means
from svcil_jax.classifier.heads.base import Head, by_cosine
from svcil_jax.classifier.heads.svm import BalancedSvmHead
from svcil_jax.classifier.heads.svm_scoring import build_voting_scorer
from svcil_jax.classifier.memory.drift import DriftState
from svcil_jax.classifier.memory.whitening import WhiteningTransform
from svcil_jax.classifier.task import ExemplarSet, Task
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.svm.parameters import SvmParameters

_HEAD_NAMES = {"head", "head_bias"}


@dataclass(frozen=True)
class NetworkHead[MemoryState](Head[MemoryState]):
    """A head that works on any network. `network` is None for the default one."""

    network: nn.Module | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class LinearHead(NetworkHead[object]):
    """The network's own linear layer, with its logits divided by `temperature`."""

    temperature: float = 1

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        params = weights["params"]
        scaled = {name: params[name] / self.temperature for name in params.keys() & _HEAD_NAMES}
        weights = weights | {"params": params | scaled}
        return [inference.build_logit_function(self.config.backbone, weights, self.network)]


class NearestMeanHead(NetworkHead[ExemplarSet]):
    """The cosine to the mean feature of each class's exemplars."""

    def fit(self, memory: ExemplarSet, task: Task, weights: ArrayTree) -> ArrayTree:
        if (features := memory.features) is None:
            features = self._build_extractor(weights)(np.asarray(memory.images))
        return {"means": compute_class_means(features, memory.labels)}

    def count_bytes(self, class_count: int) -> int:
        if isinstance(self.network, AdapterNetwork):
            return 4 * class_count * self.network.loader.load().feature_size
        return 4 * class_count * inference.get_feature_size(self.config.backbone)

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        return [self._build_extractor(weights), by_cosine(kept["means"])]

    def _build_extractor(self, weights: ArrayTree) -> BatchedFunction:
        return inference.build_feature_extractor(self.config.backbone, weights, True, self.network)


class SupportVectorHead(Head[object]):
    """One-vs-one votes of the memory's SVM."""

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        svm, normalize = SvmParameters.from_arrays(kept["svm"]), self.config.svm.normalize
        extract = inference.build_feature_extractor(self.config.backbone, weights, normalize)
        vectors, counts = svm.vectors, svm.counts
        if len(counts) == 1:  # The SVM of a single class has no support vector.
            exemplars = ExemplarSet.from_arrays(kept)
            vectors = extract(np.asarray(exemplars.images)) if exemplars else kept["features"]
            counts = np.array([len(vectors)])
        return [extract, build_voting_scorer(svm, vectors, counts)]


class WhitenedSvmHead(Head[DriftState]):
    """A BalancedSvmHead on the whitened embeddings of all four stages."""

    def fit(self, memory: DriftState, task: Task, weights: ArrayTree) -> ArrayTree:
        return {"bank": BalancedSvmHead(self.config).fit(memory.bank, task, weights)}

    def build_predictor(self, kept: ArrayTree, weights: ArrayTree) -> list[BatchedFunction]:
        return [
            inference.build_embedding_extractor(self.config.backbone, weights),
            WhiteningTransform.from_arrays(kept["space"]).build_function(),
            *BalancedSvmHead(self.config).build_predictor(kept["bank"], weights),
        ]
