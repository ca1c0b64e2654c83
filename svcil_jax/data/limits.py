"""Limits on the size of an image file, and the error for a file that cannot be decoded."""

MAX_PIXEL_COUNT = 500_000_000  # Pixel-shift cameras reach 400 million.
LARGE_PIXEL_COUNT = 16_000_000  # Above this, an image is reduced while it is decoded.


class UnreadableError(Exception):
    """An image cannot be decoded. The message is the cause."""


def check_pixel_count(width: int, height: int) -> None:
    """Raise UnreadableError if an image of this size exceeds MAX_PIXEL_COUNT."""
    if width * height > MAX_PIXEL_COUNT:
        raise UnreadableError(f"it has more than {MAX_PIXEL_COUNT:,} pixels")
