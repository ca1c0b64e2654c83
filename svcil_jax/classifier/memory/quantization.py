"""Packing of a feature bank: four bits for a feature value, and eight for a coefficient.

Packing unpacked values reproduces them, so that errors do not accumulate from task to task.
"""

import numpy as np

MAX_PACKED_LEVEL = 7


def pack_features(features: np.ndarray) -> np.ndarray:
    """Pack int8 `features` of magnitude at most MAX_PACKED_LEVEL, two to a byte."""
    nibbles = np.pad(features + 8, [(0, 0), (0, features.shape[1] % 2)]).astype(np.uint8)
    return nibbles[:, ::2] << 4 | nibbles[:, 1::2]


def unpack_features(packed: np.ndarray) -> np.ndarray:
    """Invert `pack_features`."""
    nibbles = np.stack([packed >> 4, packed & 15], axis=-1).reshape(len(packed), -1)
    # No value is stored as 0, which only pads the last byte.
    return nibbles[:, : None if nibbles[0, -1] else -1].astype(np.int8) - 8


def pack_coefficients(coefficients: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Quantize the magnitudes of the dual coefficients.

    Args:
        coefficients: Shape (rows, columns), grouped by class.
        counts: The number of rows of each class.

    Returns:
        The magnitudes as uint8 step counts, and for each class and column log2 of the step.
    """
    steps, powers = [], []
    for magnitudes in np.split(abs(coefficients).astype(np.float64), np.cumsum(counts)[:-1]):
        powers.append(np.ceil(np.log2(magnitudes.max(0, initial=1e-30) / 255)))
        # Rounding the running sum preserves the total, whose error would shift every decision.
        totals = np.floor(np.cumsum(magnitudes / 2 ** powers[-1], axis=0) + 0.5)
        steps.append(np.diff(totals, axis=0, prepend=0))
    return np.concatenate(steps).astype(np.uint8), np.array(powers, np.int8)


def unpack_coefficients(
    steps: np.ndarray, powers: np.ndarray, counts: np.ndarray, rivals: np.ndarray
) -> np.ndarray:
    """Invert `pack_coefficients`, restoring the signs from the class that each column opposes."""
    signs = np.sign(rivals - np.arange(len(counts))[:, None])
    signed_steps = np.ldexp(signs, powers).astype(np.float32)
    return steps * signed_steps.repeat(counts, axis=0)
