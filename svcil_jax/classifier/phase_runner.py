"""The conversion of a Phase to a training step, and its run."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from svcil_jax.classifier import network, variant_head
from svcil_jax.classifier.adapter_network import AdapterNetwork
from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.initialization import add_missing_variables
from svcil_jax.classifier.network import Network, Outputs
from svcil_jax.classifier.training import Phase, Teacher, View
from svcil_jax.data.augmentation.batch import augment_batch
from svcil_jax.data.config import AugmentConfig
from svcil_jax.runtime import devices
from svcil_jax.runtime.digest import compute_source_digest
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training import optimizers
from svcil_jax.training.config import TrainConfig
from svcil_jax.training.optimizers import Schedule
from svcil_jax.training.samplers import Batch
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import Metrics, TrainStep

_WARMUP_FRACTION = 0.1


@struct.dataclass
class _PhaseObjective:
    network: nn.Module = struct.field(pytree_node=False)
    augment: AugmentConfig = struct.field(pytree_node=False)
    transform: Callable[[Batch], Batch] | None = struct.field(pytree_node=False)
    use_running_statistics: bool = struct.field(pytree_node=False)
    loss: Callable[[View], Metrics]
    class_mask: np.ndarray
    constants: ArrayTree  # frozen variables, which have no gradient and are in no checkpoint

    def __call__(self, weights: ArrayTree, batch: Batch, key: Array) -> tuple[Metrics, ArrayTree]:
        batch = augment_batch(batch, key, self.augment)
        if self.transform:
            batch = self.transform(batch)
        images, class_mask = batch["image"], jnp.asarray(self.class_mask)

        def select_logits(weights: ArrayTree, outputs: Outputs) -> Outputs:
            if not self.augment.has_variants:
                return outputs
            return variant_head.select_variant_logits(weights["params"], outputs, batch["variant"])

        def run_teacher(teacher: Teacher, module: nn.Module = self.network) -> Outputs:
            variables = teacher.weights | self.constants
            outputs = module.apply(variables, images, jnp.asarray(teacher.class_mask))
            return select_logits(teacher.weights, cast(Outputs, outputs))

        params, loss_key = weights["params"], jax.random.fold_in(key, 1)
        sample_mask = None if self.use_running_statistics else batch["sample_mask"]
        outputs, statistics = self.network.apply(
            weights | self.constants, images, class_mask, sample_mask, mutable="batch_stats"
        )
        view = View(
            select_logits(weights, outputs), batch, class_mask, params, loss_key, run_teacher
        )
        metrics = self.loss(view)
        if self.augment.has_variants:
            logits = variant_head.compute_joint_logits(params, outputs)
            arguments = logits, batch["variant"], class_mask, self.augment
            variant_loss = view.mean(variant_head.compute_variant_losses(*arguments))
            metrics = metrics | {"loss": metrics["loss"] + variant_loss, "variant": variant_loss}
        return metrics, dict(statistics)


def train_phase(
    phase: Phase,
    weights: ArrayTree,
    old_class_count: int,
    config: ClassifierConfig,
    seed: int,
    cache: StageCache,
) -> ArrayTree:
    """Train a network for one phase.

    Args:
        phase: What to train on, and how.
        weights: The unpadded initial weights.
        old_class_count: The number of leading classes that earlier tasks learned.
        config: Supplies the defaults of the network, augmentation and optimizer.
        seed: Seeds the batches and the augmentation.
        cache: Holds the checkpoints.

    Returns:
        The unpadded trained weights.

    Raises:
        DivergedError: If the loss or a weight is not finite.
    """
    train, augment = config.train, phase.augment or config.augment
    columns = {"image": phase.images, "label": phase.labels, **phase.columns}
    sampler = phase.sampler(columns, train.batch_size, seed)
    epoch_count = train.effective_later_epochs if old_class_count else train.epochs
    step_count = phase.step_count or round((phase.epochs or epoch_count) * sampler.steps_per_epoch)
    step_count = max(min(step_count, train.max_steps or step_count), 1)
    learning_rate = train.effective_later_learning_rate if old_class_count else train.learning_rate
    build_schedule = phase.schedule or partial(_build_schedule, train)
    schedule = build_schedule(phase.learning_rate or learning_rate, step_count)
    source = phase.optimizer or partial(optimizers.build_optimizer, train)
    optimizer = optimizers.resolve_optimizer(source, schedule)

    module, constants = _configure_for_training(phase.network or Network(config.backbone), train)
    initial = network.set_parameters(phase.weights or weights, phase.start, phase.class_indexed)
    initial = network.set_statistics(initial, phase.statistics)
    if isinstance(module, Network) and type(module) is not Network:
        initial = add_missing_variables(initial, module, phase.images.shape[1:], seed)
    if augment.has_variants:
        initial = variant_head.add_variant_head(initial)
    initial, class_mask = network.pad_class_rows(initial)
    new_class_mask = class_mask & (np.arange(len(class_mask)) >= old_class_count)
    fixed_names = initial["params"].keys() & {"class_attention", *phase.fixed}
    masks = {name: _build_update_mask(initial, name, new_class_mask) for name in fixed_names}

    static_fields = module, augment, phase.transform, phase.use_running_statistics
    objective = _PhaseObjective(*static_fields, phase.loss, class_mask, constants)
    clipped = optimizers.ClippedOptimizer(optimizer, train.clip_norm) if train.clip_norm else None
    step = TrainStep(objective, clipped or optimizer, masks, phase.is_trainable)
    parts = phase.loss, module, optimizer, sampler, schedule
    definitions = [*map(type, parts), *filter(None, (phase.transform, phase.is_trainable))]
    digests = tuple(map(compute_source_digest, definitions))
    # A user's closure or bound method may read any setting, unseen by the step's pytree.
    is_builtin = all(part.__module__.startswith("svcil_jax.") for part in definitions)
    if not is_builtin or isinstance(optimizer, optimizers.OptaxOptimizer):
        digests += (repr(config),)
        if ":" in config.method:
            digests += (compute_source_digest(resolve_name(config.method)),)
    trained = cache.train(
        step, initial, sampler, step_count=step_count, seed=seed, code_digests=digests
    )
    trained = network.resize_class_rows(trained, network.get_class_count(weights))
    trained = phase.finalize(trained) if phase.finalize else trained
    return network.remove_variables(trained, phase.temporary)


def _configure_for_training(module: nn.Module, config: TrainConfig) -> tuple[nn.Module, ArrayTree]:
    """Return the module to train, and the frozen variables that it needs beside its weights."""
    dtype: str = config.precision
    if dtype == "auto":
        dtype = "float32" if devices.is_cpu_backend() else "bfloat16"
    if isinstance(module, AdapterNetwork):
        return module.prepare_training(dtype)
    if not isinstance(module, Network):
        return module, {}
    # Mirroring only affects inference, so runs that differ in it share their training.
    return module.clone(config=replace(module.config, mirror=False), dtype=dtype), {}


def _build_schedule(config: TrainConfig, learning_rate: float, step_count: int) -> Schedule:
    if config.decay == "cosine":
        return optimizers.CosineSchedule(learning_rate, step_count, _WARMUP_FRACTION)
    milestones = np.round(np.array(config.milestones) * step_count).astype(np.int32)
    return optimizers.PiecewiseSchedule(learning_rate, milestones)


def _build_update_mask(weights: ArrayTree, name: str, new_class_mask: np.ndarray) -> ArrayTree:
    row_mask = new_class_mask if network.is_class_indexed(weights, name) else np.array(False)
    return jax.tree.map(
        lambda leaf: np.expand_dims(row_mask, tuple(range(row_mask.ndim, leaf.ndim))),
        weights["params"][name],
    )
