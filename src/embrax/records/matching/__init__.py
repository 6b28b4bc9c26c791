"""Fitting the tensors of a file to the leaves of a model."""
