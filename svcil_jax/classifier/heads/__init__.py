"""Classifiers on top of a backbone's features."""
