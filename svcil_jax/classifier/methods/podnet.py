"""PODNet (Douillard et al., 2020), in its variant that predicts by the nearest mean of exemplars.

It distills the pooled outputs of every stage, and trains several proxies for each class.
"""

import jax.numpy as jnp
import numpy as np
from flax import struct

from svcil_jax.classifier import inference
from svcil_jax.classifier.features import normalize_rows
from svcil_jax.classifier.heads.network import NearestMeanHead
from svcil_jax.classifier.memory.exemplars import HerdingMemory
from svcil_jax.classifier.methods.trained import EXEMPLAR_KEYS, Trained
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.training import Phase, Teacher, View
from svcil_jax.losses import classification as losses
from svcil_jax.losses import pod
from svcil_jax.training.step import Metrics


@struct.dataclass
class PodLoss:
    """NCA on the proxies and, with a teacher, spatial and flat distillation."""

    margin: float
    teacher: Teacher | None = None
    spatial_weight: float = 0
    flat_weight: float = 0

    def __call__(self, view: View) -> Metrics:
        new = view.outputs
        similarities = pod.local_similarity(new.features, view.params["proxies"])
        nca = view.mean(view.mix(lambda y: pod.nca_loss(similarities, y, view.live, self.margin)))
        if self.teacher is None:
            return {"loss": nca}
        old = view.run(self.teacher)
        stage_losses = jnp.stack([*map(pod.spatial_loss, new.maps, old.maps, strict=True)])
        spatial = view.mean(stage_losses.mean(0))
        # Half the squared distance of unit vectors is 1 − cosine.
        flat = view.mean(losses.boundary_alignment_loss(new.features, old.features)) / 2
        loss = nca + self.spatial_weight * spatial + self.flat_weight * flat
        return {"loss": loss, "nca": nca, "spatial": spatial, "flat": flat}


class Podnet(Trained):
    """Initializes a new class's proxies by k-means, and freezes those of old classes."""

    reads = [*EXEMPLAR_KEYS, "podnet"]
    memory_class = HerdingMemory
    head_class = NearestMeanHead

    def first_phases(self, task: Task) -> list[Phase]:
        config = self.config.podnet
        shape = task.classes, config.proxies, inference.get_feature_size(self.config.backbone)
        start = {"proxies": task.rng.normal(0, shape[-1] ** -0.5, shape)}
        loss = PodLoss(config.margin)
        return [Phase(task.examples, task.labels, loss, start=start, class_indexed=("proxies",))]

    def phases(self, task: Task) -> list[Phase]:
        config, old_proxies = self.config.podnet, task.old["params"]["proxies"]
        factor = (task.classes / len(np.unique(task.labels))) ** 0.5
        weights = factor * config.spatial, factor * config.flat
        loss = PodLoss(config.margin, self.teacher(task), *weights)
        norm = np.linalg.norm(old_proxies, axis=-1).mean()
        new_labels = range(len(old_proxies), task.classes)
        new_proxies = [norm * self._imprint_proxies(task, label) for label in new_labels]
        start, names = {"proxies": np.array([*old_proxies, *new_proxies])}, ("proxies",)
        return [Phase(*self.with_memory(task), loss, start=start, fixed=names, class_indexed=names)]

    def _imprint_proxies(self, task: Task, label: int) -> np.ndarray:
        """Return the k-means centers of a new class's features."""
        from sklearn.cluster import KMeans  # Its import is slow, and prediction does not need it.

        count = self.config.podnet.proxies
        points = np.unique(self.to_features(task.old)(task.examples[task.labels == label]), axis=0)
        if len(points) > count:
            points = KMeans(count, random_state=self.config.seed).fit(points).cluster_centers_
        return normalize_rows(np.resize(points, (count, points.shape[1])))
