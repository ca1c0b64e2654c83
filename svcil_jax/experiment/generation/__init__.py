"""Experiments on generators."""
