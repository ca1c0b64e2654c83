"""Conversion of pixel values with more than 8 bits to 8-bit levels."""

import numpy as np

from svcil_jax.data.limits import UnreadableError

type ValueRange = tuple[float, float]

_OVERSHOOT_TOLERANCE = 0.05  # as a fraction of the range
_MAX_OUTLIER_FRACTION = 0.01
# Data of 12 bits or fewer stays below this fraction of a 16-bit container.
_MIN_PEAK_FRACTION = 1 / 16


def infer_value_range(values: np.ndarray, *, legacy: bool) -> ValueRange:
    """Return the conventional range of a data type, for an image that declares none.

    Args:
        values: The color bands of one image.
        legacy: Use the ranges of storage format 3 and earlier, and never refuse an image.

    Returns:
        The values of black and white.

    Raises:
        UnreadableError: If the values contradict the conventional range.
    """
    is_float = values.dtype.kind == "f"
    if is_float:
        white = 1
    elif legacy or values.dtype == np.int32:  # Pillow holds 16-bit files as int32.
        white = 65535
    else:
        white = np.iinfo(values.dtype).max
    finite = values[np.isfinite(values)]
    outlier_count = np.count_nonzero(abs(finite / white - 0.5) > 0.5 + _OVERSHOOT_TOLERANCE)
    overflows = outlier_count > max(1, _MAX_OUTLIER_FRACTION * finite.size)
    if legacy:
        return 0, 255 if is_float and overflows and finite.max() > 1 else white
    if overflows or (not is_float and 0 < finite.max() < _MIN_PEAK_FRACTION * white):
        raise UnreadableError(
            f"its {values.dtype.name} values span {finite.min():g} to {finite.max():g}, which does "
            f"not match the default range of 0 to {white}, and it declares no other. Create the "
            "model with backbone.value_range (vae.value_range for a generator) set to the values "
            "of black and white, such as [0, 4095], or convert the file to 8 bits"
        )
    return 0, white


def scale_to_levels(values: np.ndarray, value_range: ValueRange, exponent: float = 1) -> np.ndarray:
    """Map `value_range` to uint8 levels through a power curve, clipping values outside it."""
    black, white = value_range
    fractions = np.nan_to_num((values - np.float64(black)) / (white - black)).clip(0, 1)
    return (255 * fractions**exponent).round().astype(np.uint8)
