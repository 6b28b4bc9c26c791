"""Precision, random draws, exact means, and gradients."""
