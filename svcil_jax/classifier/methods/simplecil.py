"""SimpleCIL (Zhou et al., 2024): the cosine to each class's mean feature."""

from svcil_jax.classifier.heads.base import by_cosine
from svcil_jax.classifier.methods.settled import Settled
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree


class Simplecil(Settled):
    """Scores by the cosine to each class's feature sum."""

    def scorer(self, kept: ArrayTree) -> BatchedFunction:
        return by_cosine(kept["sums"])
