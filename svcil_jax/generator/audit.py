"""The audit measurements of a generator."""

from dataclasses import replace

from svcil_jax.generator.architectures import build_architecture
from svcil_jax.generator.config import GeneratorConfig
from svcil_jax.generator.learner import GeneratorLearner
from svcil_jax.generator.reconstruction import compute_psnr
from svcil_jax.model.audit import RELEARNING_STEP_COUNT, AuditDataset, Auditor


class GeneratorAuditor(Auditor[GeneratorConfig, GeneratorLearner]):
    """Measures the PSNR of the decoder's best reconstructions of the audited class's images."""

    needs_other_classes = False

    def measure_traces(
        self, learner: GeneratorLearner, data: AuditDataset
    ) -> dict[str, float | None]:
        other_psnr = _measure_psnr(learner, data, use_audited_label=False)
        return {"own_label": self.score_class(learner, data), "other_labels": other_psnr}

    def score_class(self, learner: GeneratorLearner, data: AuditDataset) -> float | None:
        return _measure_psnr(learner, data, use_audited_label=True)

    def limit_training(self, config: GeneratorConfig) -> GeneratorConfig:
        return replace(config, learn=replace(config.learn, steps=RELEARNING_STEP_COUNT))


def _measure_psnr(
    learner: GeneratorLearner, data: AuditDataset, *, use_audited_label: bool
) -> float | None:
    """Measure the PSNR under the audited label, or under all the other labels."""
    state, labels = learner.state, learner.state.labels
    indices = [i for i, label in enumerate(labels) if (label == data.label) == use_audited_label]
    architecture = build_architecture(state.config.vae, data.examples.shape[1:], len(labels))
    return compute_psnr(architecture, state.weights, data.examples, indices)
