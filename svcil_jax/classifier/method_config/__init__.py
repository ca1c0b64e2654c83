"""The names of the built-in methods, and their own settings, whose defaults are published."""

from svcil_jax.classifier.method_config import classic, exemplar_free, few_shot, rehearsal

METHOD_NAMES = [
    name for family in (classic, rehearsal, exemplar_free, few_shot) for name in family.METHOD_NAMES
]
