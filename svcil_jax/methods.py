"""The building blocks of a user's own method. See docs/own-method.md.

Whatever a built-in method imports is here, or in one of the modules that are exported here.
"""

from svcil_jax.classifier import expansion, inference, network
from svcil_jax.classifier.features import compute_class_means, normalize_rows
from svcil_jax.classifier.fisher import compute_fisher
from svcil_jax.classifier.heads.base import Head, ScorerHead, by_cosine, scorer
from svcil_jax.classifier.heads.network import (
    LinearHead,
    NearestMeanHead,
    NetworkHead,
    SupportVectorHead,
    WhitenedSvmHead,
)
from svcil_jax.classifier.heads.svm import BalancedSvmHead, VotingSvmHead
from svcil_jax.classifier.memory.bank_memory import AllPairsBankMemory, FeatureBankMemory
from svcil_jax.classifier.memory.base import FeatureExtractor, Memory
from svcil_jax.classifier.memory.drift import DriftCompensatedMemory, DriftState
from svcil_jax.classifier.memory.drift_regression import is_drift_predictable
from svcil_jax.classifier.memory.exemplars import HerdingMemory, SupportVectorMemory
from svcil_jax.classifier.memory.support_features import SupportFeatureMemory
from svcil_jax.classifier.methods.base import CODEC_KEYS, Method
from svcil_jax.classifier.methods.episodic import (
    MOMENTUM,
    EpisodeLayout,
    EpisodeSampler,
    Episodic,
    scale_to_unit_rms,
)
from svcil_jax.classifier.methods.icarl import Icarl
from svcil_jax.classifier.methods.prototype_replay import (
    OldClasses,
    PrototypeReplay,
    apply_head,
    update_class_rows,
)
from svcil_jax.classifier.methods.replay import Replay
from svcil_jax.classifier.methods.rotations import (
    add_rotations,
    check_square,
    compute_rotation_logits,
)
from svcil_jax.classifier.methods.settled import Settled
from svcil_jax.classifier.methods.trained import EXEMPLAR_KEYS, Trained
from svcil_jax.classifier.methods.wa import InterpolatedLoss, align_head_norms
from svcil_jax.classifier.network import Network, Outputs
from svcil_jax.classifier.objectives import (
    CrossEntropy,
    Distilled,
    EwcPenalty,
    Svdl,
    compute_cross_entropy,
    get_ignored_svdl_keys,
)
from svcil_jax.classifier.task import ExemplarSet, Task
from svcil_jax.classifier.trainers.base import FrozenTrainer
from svcil_jax.classifier.trainers.network import build_base_phases
from svcil_jax.classifier.training import (
    NO_AUGMENTATION,
    Phase,
    PhaseGenerator,
    Phases,
    Teacher,
    View,
)
from svcil_jax.config.fields import Settings, dump_config
from svcil_jax.config.resolution import IgnoredKeys, collect_ignored_keys
from svcil_jax.data.config import AugmentConfig
from svcil_jax.errors import InputError
from svcil_jax.losses import classification as losses
from svcil_jax.losses import pod
from svcil_jax.nets.config import BackboneConfig
from svcil_jax.nets.layers import BatchNorm, Conv
from svcil_jax.runtime import devices
from svcil_jax.runtime.batched_function import BatchedFunction
from svcil_jax.storage.store import ArrayTree
from svcil_jax.training.optimizers import (
    Adam,
    AdamW,
    CosineSchedule,
    PiecewiseSchedule,
    Sgd,
    build_optimizer,
)
from svcil_jax.training.samplers import Batch, EpochSampler, RandomSampler, RowSelection
from svcil_jax.training.stage_cache import StageCache
from svcil_jax.training.step import Metrics

__all__ = ["CODEC_KEYS", "EXEMPLAR_KEYS", "MOMENTUM", "NO_AUGMENTATION"]
__all__ += ["Adam", "AdamW", "AllPairsBankMemory", "ArrayTree", "AugmentConfig", "BackboneConfig"]
__all__ += ["BalancedSvmHead", "Batch", "BatchNorm", "BatchedFunction", "Conv", "CosineSchedule"]
__all__ += ["CrossEntropy", "Distilled", "DriftCompensatedMemory", "DriftState", "EpisodeLayout"]
__all__ += ["EpisodeSampler", "Episodic", "EpochSampler", "EwcPenalty", "ExemplarSet"]
__all__ += ["FeatureBankMemory", "FeatureExtractor", "FrozenTrainer", "Head", "HerdingMemory"]
__all__ += ["Icarl", "IgnoredKeys", "InputError", "InterpolatedLoss", "LinearHead", "Memory"]
__all__ += ["Method", "Metrics", "NearestMeanHead", "Network", "NetworkHead", "OldClasses"]
__all__ += ["Outputs", "Phase", "PhaseGenerator", "Phases", "PiecewiseSchedule", "PrototypeReplay"]
__all__ += ["RandomSampler", "Replay", "RowSelection", "ScorerHead", "Settings", "Settled", "Sgd"]
__all__ += ["StageCache", "SupportFeatureMemory", "SupportVectorHead", "SupportVectorMemory"]
__all__ += ["Svdl", "Task", "Teacher", "Trained", "View", "VotingSvmHead", "WhitenedSvmHead"]
__all__ += ["add_rotations", "align_head_norms", "apply_head", "build_base_phases"]
__all__ += ["build_optimizer", "by_cosine", "check_square", "collect_ignored_keys"]
__all__ += ["compute_class_means", "compute_cross_entropy", "compute_fisher"]
__all__ += ["compute_rotation_logits", "devices", "dump_config", "expansion"]
__all__ += ["get_ignored_svdl_keys", "inference", "is_drift_predictable", "losses", "network"]
__all__ += ["normalize_rows", "pod", "scale_to_unit_rms", "scorer", "update_class_rows"]
