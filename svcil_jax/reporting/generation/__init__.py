"""Reports of generator runs."""
