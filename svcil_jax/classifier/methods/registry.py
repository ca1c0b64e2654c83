"""Lookup of a method by name, and resolution of a classifier's config under it."""

import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from svcil_jax.classifier.config import ClassifierConfig
from svcil_jax.classifier.method_config import METHOD_NAMES
from svcil_jax.config.fields import Settings
from svcil_jax.config.resolution import ConfigResolver
from svcil_jax.errors import InputError, find_closest_match
from svcil_jax.nets.config import TRAINABLE_RESNETS
from svcil_jax.pretrained.files import check_backbone_name
from svcil_jax.training.config import OPTIMIZER_DEFAULTS

if TYPE_CHECKING:
    from svcil_jax.classifier.methods.base import Method
    from svcil_jax.pretrained.loader import BackboneLoader

# Every other method is the class `Name` in the module `name`.
_PATHS = {"svcil_paper": "svcil_paper.SvcilPaper", "pass": "protoaug.Pass"}
_FROZEN_PATHS = {"svcil": "frozen.FrozenSvcil", "svcil_paper": "frozen.FrozenSvcilPaper"}


def build_method(config: ClassifierConfig, loader: "BackboneLoader | None" = None) -> "Method":
    """Instantiate the method that `config` names, with a stored model's backbone `loader`.

    Raises:
        InputError: If it is unknown, not imported, or does not support the backbone.
    """
    name, is_frozen = config.method, config.backbone.frozen
    if ":" in name:
        method_class = get_user_method_class(name)
    elif name in METHOD_NAMES:
        paths = _PATHS | _FROZEN_PATHS if is_frozen else _PATHS
        module_name, class_name = paths.get(name, f"{name}.{name.capitalize()}").split(".")
        method_class = getattr(import_module(f"{__package__}.{module_name}"), class_name)
    else:
        raise InputError(
            f"There is no method {name!r}. Did you mean {find_closest_match(name, METHOD_NAMES)}? "
            f"The methods are {', '.join(METHOD_NAMES)}, and module:Name for your own."
        )
    trains_adapter = method_class.trains_adapter and config.backbone.has_adapter
    if is_frozen and not (method_class.supports_frozen_backbone or trains_adapter):
        remedy = "Set backbone.name to resnet10, resnet18 or resnet34"
        if method_class.trains_adapter:
            remedy += ", or backbone.adapter to lora"
        elif config.backbone.has_adapter:
            remedy += ", or choose a method that supports backbone.adapter, such as svcil"
        raise InputError(
            f"The method {name} trains its backbone, but {config.backbone.name} is frozen. "
            f"{remedy}."
        )
    method = method_class(config)
    if loader:
        method.backbone_loader = loader
    return method


def import_user_method(name: str) -> None:
    """Import the module of a method `module:Name`. Never pass the name in a stored model.

    Raises:
        InputError: If the name is malformed or the module is missing.
    """
    module_name, separator, _ = name.partition(":")
    if not separator:
        return
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise InputError(f"The method {name} must be like mine:Name, for a class in mine.py.")
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.append(directory)  # last, so that it shadows no installed package
    try:
        import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(
            f"The method {name} cannot be imported: {error}. Its module must be in the current "
            "directory or on PYTHONPATH."
        ) from None


def get_user_method_class(name: str) -> type["Method"]:
    """Return the class of a method `module:Name` whose module is already imported.

    Raises:
        InputError: If the module is not imported, or has no such concrete method.
    """
    from svcil_jax.classifier.methods.base import Method  # It imports JAX, which --help avoids.

    module_name, _, class_name = name.partition(":")
    if module_name not in sys.modules:
        raise InputError(
            f"This model needs the method {name!r}, and opening a model runs no code. If you trust "
            "it, name it with --method, or in Python import its module first."
        )
    method_class = vars(sys.modules[module_name]).get(class_name)
    if not isinstance(method_class, type) or not issubclass(method_class, Method):
        raise InputError(
            f"{module_name} has no subclass of Trained or Settled called {class_name!r}."
        )
    if missing := method_class.__abstractmethods__:
        raise InputError(f"{name} must define {', '.join(sorted(missing))}.")
    return method_class


def _prepare_user_config(config: ClassifierConfig) -> None:
    import_user_method(config.method)
    # A mistyped name would otherwise be reported as a conflict with the training keys. A stored
    # model's precision is never auto, and it no longer needs its backbone's directory.
    if config.backbone.precision == "auto" and config.backbone.name not in TRAINABLE_RESNETS:
        check_backbone_name(config.backbone.name)


def _get_defaults(config: ClassifierConfig) -> Settings:
    method = build_method(config)
    defaults = {**config.backbone.get_defaults(), **method.get_defaults()}
    if "train.optimizer" in method.get_ignored_keys():
        return defaults
    return {**OPTIMIZER_DEFAULTS[config.train.optimizer], **defaults}


CLASSIFIER_RESOLVER = ConfigResolver(
    config_class=ClassifierConfig,
    prepare=_prepare_user_config,
    get_defaults=_get_defaults,
    get_ignored_keys=lambda config: build_method(config).get_ignored_keys(),
)
