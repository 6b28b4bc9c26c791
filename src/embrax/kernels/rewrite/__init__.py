"""Passes over the train step when it is compiled for the CPU."""
