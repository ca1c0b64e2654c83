"""The `data` and `augment` config sections."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from svcil_jax.config.fields import NonNegativeInt, PositiveInt, UnitInterval, config_field

TFDS_PREFIX = "tfds:"
PUBLISHED_DATASETS = ["digits", "cifar10", "cifar100", "tiny_imagenet", "mnist", "fashion_mnist"]
PUBLISHED_DATASETS += ["imagenet100", "imagenet_r", "cub200"]


@dataclass(frozen=True)
class DataConfig:
    """The data set of an experiment, and the subset of it to use."""

    name: str = config_field(
        "digits", f"{', '.join(PUBLISHED_DATASETS)}, tfds:NAME, or a directory of images."
    )
    root: str | None = config_field(None, "The directory of data sets. null: the user's cache.")
    validation: UnitInterval = config_field(
        0.0, "The fraction of training images to evaluate on instead of the test split."
    )
    per_class: PositiveInt | None = config_field(None, "Maximum images per class in each split.")
    train_index: str | None = config_field(
        None, "A file, or a directory of session_N.txt, that lists the training images to use."
    )

    @property
    def is_published(self) -> bool:
        """Whether `name` is a built-in or TFDS data set, rather than a user's directory."""
        return self.name in PUBLISHED_DATASETS or self.name.startswith(TFDS_PREFIX)


@dataclass(frozen=True)
class AugmentConfig:
    """The random transformations of training images."""

    shift: NonNegativeInt = config_field(4, "Pad by this many pixels, then crop at random.")
    flip: bool = config_field(True, "Flip half of the images horizontally.")
    brightness: UnitInterval = config_field(63 / 255, "The maximum relative change in brightness.")
    trivial: UnitInterval = config_field(0.0, "The probability of a TrivialAugment operation.")
    cutout: NonNegativeInt = config_field(0, "The side in pixels of a random gray square.")
    cutmix: UnitInterval = config_field(0.0, "The probability of pasting in part of another image.")
    rotate: UnitInterval = config_field(
        0.0, "The probability of a rotation by quarter turns, which is labelled as another class."
    )
    permute: UnitInterval = config_field(
        0.0, "The probability of a shift of the color channels, which is labelled as another class."
    )
    min_crop_area: Annotated[UnitInterval, Field(gt=0)] = config_field(
        1.0, "The minimum area fraction of a random resized crop: 0.08 for ImageNet, 1 for no crop."
    )

    @property
    def has_variants(self) -> bool:
        """Whether some transformed images have labels of their own."""
        return bool(self.rotate or self.permute)
