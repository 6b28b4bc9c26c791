"""The part of `from_torch` that needs PyTorch."""
