"""Checks that a module behaves like a built-in layer, under every JAX transform."""

from embrax.testing.case import Case, ErrorCase
from embrax.testing.run import CHECKS, Report, check_case, check_error, check_module

__all__ = ["CHECKS", "Case", "ErrorCase", "Report", "check_case", "check_error", "check_module"]
