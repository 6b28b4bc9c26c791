"""Turning PyTorch modules into embrax ones."""
