"""Configuration of the classifier's backbone, and the preprocessing types of both model kinds."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from svcil_jax.config.fields import FiniteFloat, PositiveFloat, PositiveInt, Settings, config_field

# The networks that train from scratch, with the block count of each stage.
_CIFAR_RESNETS = {"resnet20": (3, 3, 3), "resnet32": (5, 5, 5)}
TRAINABLE_RESNETS = {
    "resnet10": (1, 1, 1, 1),
    "resnet18": (2, 2, 2, 2),
    "resnet34": (3, 4, 6, 3),
    **_CIFAR_RESNETS,
}
_CIFAR_RESNET_WIDTH = 16
_MIN_LARGE_STEM_IMAGE_SIZE = 128
_ADAPTER_DEFAULTS: Settings = {
    "train.optimizer": "adamw",
    "train.learning_rate": 1e-3,
    "train.weight_decay": 0.05,
    "train.decay": "cosine",
    "train.epochs": 5,
    "train.batch_size": 16,
    "augment.flip": False,
}
BACKBONE_NAME_HELP = (
    "A frozen ViT, DINOv2, DINOv3, CLIP, SigLIP, ResNet or ConvNeXt, by its name on the Hugging "
    "Face hub or its directory; or one that trains from scratch: "
    f"{', '.join(TRAINABLE_RESNETS)}. none takes embeddings instead of images."
)

NonEmptyStr = Annotated[str, Field(min_length=1)]
ImageSize = Annotated[int, Field(gt=0, le=1024)]


def _check_ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("the first value must be below the second")
    return bounds


Bounds = Annotated[tuple[FiniteFloat, FiniteFloat], AfterValidator(_check_ascending)]
Resize = Literal["stretch", "center_crop"]
RESIZE_HELP = "How an image is resized to the input size: stretch (no cropping) or center_crop."
VALUE_RANGE_HELP = (
    "The values of black and white in images of more than 8 bits, such as [0, 4095]. "
    "null uses the file's tags or data type."
)


@dataclass(frozen=True)
class BackboneConfig:
    """The `backbone.*` config keys: a classifier's feature extractor and its preprocessing."""

    name: NonEmptyStr = config_field("facebook/dinov2-small", BACKBONE_NAME_HELP)
    image_size: ImageSize | None = config_field(
        None, "The input height and width. null: the pretrained size, or inferred from the images."
    )
    resize: Resize = config_field("stretch", RESIZE_HELP)
    value_range: Bounds | None = config_field(None, VALUE_RANGE_HELP)
    revision: NonEmptyStr | None = config_field(
        None, "Frozen: a commit or tag on the hub. null: cached or latest."
    )
    precision: Literal["auto", "float32", "bfloat16"] = config_field(
        "auto", "Frozen: float32, bfloat16, or auto (bfloat16 where the hardware supports it)."
    )
    adapter: Literal["none", "lora"] = config_field(
        "none", "none, or lora: adapts a pretrained ViT to the first task, by the keys train.*."
    )
    adapter_rank: Annotated[int, Field(gt=0, le=256)] = config_field(
        8, "The rank of the adapter's update of each linear layer."
    )
    adapter_scale: Annotated[PositiveFloat, Field(le=1)] = config_field(
        0.5, "The fraction of that update to merge. Less preserves more of the pretrained features."
    )
    width: PositiveInt = config_field(
        64, "Channels of stage 1, which each later stage doubles; 16 for resnet20 and resnet32."
    )
    stem: Literal["small", "large"] = config_field(
        "small",
        "small (3x3), or large (strided 7x7, max pooling; the default from image_size 128).",
    )
    channel_attention: bool = config_field(True, "Squeeze and excitation after each stage.")
    spatial_attention: bool = config_field(True, "Spatial attention after stages 3 and 4.")
    class_attention: bool = config_field(True, "Class-sensitive attention after the last stage.")
    mirror: bool = config_field(
        False, "Outside training, average the features of an image and its horizontal mirror."
    )
    mean: tuple[FiniteFloat, ...] = config_field(
        (0.5,), "Subtracted from pixels in 0..1: one value, or one per channel."
    )
    std: tuple[PositiveFloat, ...] = config_field(
        (0.25,), "Divides the centered pixels: one value, or one per channel."
    )

    @property
    def frozen(self) -> bool:
        """Whether the backbone is pretrained. Its weights are fixed, except through an adapter."""
        return self.name not in TRAINABLE_RESNETS

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter trains on the pretrained backbone."""
        return self.frozen and self.adapter != "none"

    @property
    def is_cifar_resnet(self) -> bool:
        """Whether the backbone is a three-stage ResNet, whose shortcuts have no weights."""
        return self.name in _CIFAR_RESNETS

    @property
    def stage_count(self) -> int:
        """The number of stages of a backbone that trains."""
        return len(TRAINABLE_RESNETS[self.name])

    @property
    def feature_size(self) -> int:
        """The channel count of the last stage of a backbone that trains."""
        return self.width * 2 ** (self.stage_count - 1)

    def get_defaults(self) -> Settings:
        """Return a new model's defaults that depend on `name`, `image_size` and `adapter`.

        A stored model without one of these keys has the field's own default.
        """
        defaults = dict(_ADAPTER_DEFAULTS) if self.has_adapter else {}
        if self.is_cifar_resnet:
            defaults["backbone.width"] = _CIFAR_RESNET_WIDTH
        if not self.frozen and (self.image_size or 0) >= _MIN_LARGE_STEM_IMAGE_SIZE:
            defaults["backbone.stem"] = "large"
        return defaults
