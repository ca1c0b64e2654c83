"""`svcil` and `svcil_paper` on a frozen backbone, whose features are the memory."""

from functools import cached_property

from svcil_jax.classifier.heads.svm import BalancedSvmHead, VotingSvmHead
from svcil_jax.classifier.memory.bank_memory import AllPairsBankMemory, FeatureBankMemory
from svcil_jax.classifier.methods.base import Method
from svcil_jax.classifier.trainers.base import FrozenTrainer


class _FrozenSvmMethod(Method):
    reads = ["loss", "memory", "svm"]
    supports_frozen_backbone = True

    @cached_property
    def trainer(self) -> FrozenTrainer:
        return FrozenTrainer(self.config)


class FrozenSvcilPaper(_FrozenSvmMethod):
    """The paper's memory rule and cap, with plain votes."""

    defaults = {"memory.store": "features", "svm.gamma": 1}
    memory_class = AllPairsBankMemory
    head_class = VotingSvmHead


class FrozenSvcil(_FrozenSvmMethod):
    """Stores every feature or merges them under a cap, with balanced and calibrated scores."""

    defaults = {
        **FrozenSvcilPaper.defaults,
        "memory.size": None,
        "memory.rule": "merge",
        "memory.packed": True,
        "svm.refit": True,
    }
    memory_class = FeatureBankMemory
    head_class = BalancedSvmHead
