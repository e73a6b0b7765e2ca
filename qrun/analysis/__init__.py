"""Analyses of models and tensors, which return their results as dataclasses."""
