"""What a classifier retains of its training data."""
