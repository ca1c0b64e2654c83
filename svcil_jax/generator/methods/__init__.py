"""The generator's methods, by config name."""

from svcil_jax.generator.methods.aligned import AlignedMethod
from svcil_jax.generator.methods.base import Method
from svcil_jax.generator.methods.paper import PaperMethod

METHODS: dict[str, type[Method]] = {
    "aligned": AlignedMethod,
    "finetune": PaperMethod,
    "ewc": PaperMethod,
}
