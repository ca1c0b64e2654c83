"""Evaluation of samples with the judge, a classifier trained independently of the generator."""
