"""Image augmentation, as pure functions that run inside the compiled training step."""
