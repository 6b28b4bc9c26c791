"""Batches from arrays and datasets, in an order that can be shared out and resumed."""

from embrax.data.loader import DataLoader
from embrax.data.packed_rows import pack
from embrax.data.sampler import DistributedSampler

__all__ = ["DataLoader", "DistributedSampler", "pack"]
