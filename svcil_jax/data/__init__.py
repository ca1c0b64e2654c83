"""Data sets, image decoding and augmentation."""
