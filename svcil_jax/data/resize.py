"""Resizing and center-cropping of an image to a network's input size."""

from dataclasses import dataclass, replace

from PIL import Image

from svcil_jax.data.value_range import ValueRange

_MAX_ASPECT_RATIO = 16  # A more elongated image is cropped first, or it could scale to gigabytes.


@dataclass(frozen=True)
class ResizeSpec:
    """The input shape of a network, and the preprocessing that converts an image to it.

    Attributes:
        height: The output height.
        width: The output width.
        channels: The output channel count.
        cover_size: The minimum height and width to which an image is scaled, preserving its aspect
            ratio, before the center crop. With None, it is stretched to the output size.
        resample: Pillow's resampling filter.
        round_crop_offset: Round a fractional crop offset as torchvision does, not down as
            transformers does.
        value_range: The values of black and white in images of more than 8 bits.
        legacy: Decode as the releases that wrote storage formats 1 to 3 did.
    """

    height: int
    width: int
    channels: int = 3
    cover_size: tuple[int, int] | None = None
    resample: int = Image.Resampling.BICUBIC
    round_crop_offset: bool = False
    value_range: ValueRange | None = None
    legacy: bool = False

    @property
    def shape(self) -> tuple[int, int, int]:
        """The output height, width and channel count."""
        return self.height, self.width, self.channels

    @property
    def always_crops(self) -> bool:
        """Whether even an image of the output size is enlarged and cropped."""
        return self.cover_size not in (None, (self.height, self.width))

    @property
    def decode_size(self) -> int:
        """The minimum side length to which a decoder may reduce a large image."""
        return 2 * max(self.cover_size or self.shape)

    def configure(self, resize: str, value_range: ValueRange | None, *, legacy: bool) -> ResizeSpec:
        """Return this spec with a model's `resize`, `value_range` and `legacy` settings applied."""
        cover = self.cover_size
        if resize == "stretch":
            cover = None
        elif not legacy:  # Legacy models crop only if their backbone's publisher does.
            cover = cover or (self.height, self.width)
        return replace(self, cover_size=cover, value_range=value_range, legacy=legacy)

    def with_image_size(self, size: int) -> ResizeSpec:
        """Return a spec for square outputs of `size` pixels, with the same crop fraction."""
        cover = (self.cover_size[0] * size // self.height,) * 2 if self.cover_size else None
        return ResizeSpec(size, size, self.channels, cover, self.resample, self.round_crop_offset)

    def resize_image(self, image: Image.Image) -> Image.Image:
        """Return `image` resized and cropped to the output size."""
        if not self.cover_size:
            return image.resize((self.width, self.height), self.resample)
        if max(image.size) > (limit := _MAX_ASPECT_RATIO * min(image.size)):
            image = self._crop_center(image, min(image.width, limit), min(image.height, limit))
        (width, height), (min_height, min_width) = image.size, self.cover_size
        scaled_size = min_width, min_width * height // width
        if scaled_size[1] < min_height:
            scaled_size = min_height * width // height, min_height
        return self._crop_center(image.resize(scaled_size, self.resample), self.width, self.height)

    def _crop_center(self, image: Image.Image, width: int, height: int) -> Image.Image:
        margins = (image.width - width) / 2, (image.height - height) / 2
        left, top = (round(margin) if self.round_crop_offset else int(margin) for margin in margins)
        return image.crop((left, top, left + width, top + height))
