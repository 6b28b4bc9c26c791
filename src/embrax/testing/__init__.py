"""Checks that a module behaves like a built-in layer, under every JAX transform."""

from embrax.testing.case import Case, ErrorCase

__all__ = ["Case", "ErrorCase"]
