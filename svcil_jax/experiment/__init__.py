"""Experiments: run a protocol of `learn` and `forget` tasks, and evaluate after each task."""
