"""Saving a run, and going on from it."""
