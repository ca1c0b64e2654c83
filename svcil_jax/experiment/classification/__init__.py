"""Experiments on classifiers."""
