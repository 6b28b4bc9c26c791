"""Modules, and the transforms that work on them."""
