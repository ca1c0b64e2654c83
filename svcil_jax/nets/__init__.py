"""Flax modules, free of file access and console output."""
