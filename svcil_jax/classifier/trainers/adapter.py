"""The trainer of an adapter on a pretrained backbone."""

from dataclasses import dataclass

from svcil_jax.classifier import network
from svcil_jax.classifier.adapter_network import AdapterNetwork
from svcil_jax.classifier.task import Task
from svcil_jax.classifier.trainers.base import FROM_SCRATCH_KEYS, get_ignored_schedule_keys
from svcil_jax.classifier.trainers.network import NetworkTrainer
from svcil_jax.config.resolution import IgnoredKeys
from svcil_jax.data.augmentation.batch import check_augmentable
from svcil_jax.errors import InputError
from svcil_jax.storage.store import ArrayTree


@dataclass(frozen=True)
class AdapterTrainer(NetworkTrainer):
    """A NetworkTrainer whose `module` is an AdapterNetwork."""

    def get_ignored_keys(self) -> IgnoredKeys:
        ignored = dict.fromkeys(FROM_SCRATCH_KEYS, "backbone.name")
        ignored["backbone.adapter_scale"] = "method"
        return ignored | get_ignored_schedule_keys(self.config.train)

    def check_example_shape(self, shape: tuple[int, ...]) -> None:
        check_augmentable(shape, self.config.augment)

    def build_network(self, example_shape: tuple[int, ...]) -> ArrayTree:
        if not isinstance(self.module, AdapterNetwork):
            raise InputError(
                f"The method {self.config.method} has its own network, which cannot have a "
                "backbone.adapter. Remove its `network`, and add parameters with `Phase.start`."
            )
        return self.module.initialize_weights(self.config.seed)

    def expand_network(self, task: Task) -> ArrayTree:
        """Return the weights before `task`, with zero rows for its new classes.

        The gradient through random rows would distort the pretrained features.
        """
        return network.resize_class_rows(task.old, task.classes)
