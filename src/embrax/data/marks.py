"""Telling whether two readings of some data gave the same samples, despite augmentation."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from embrax.data.collate import as_tree, flatten_sample, is_array
from embrax.data.identity import checksum_of

Marks: TypeAlias = list[list[int]]
"""For each field: a checksum, and whether its rows vary too much to agree by chance."""

ROWS = 32
_FIELDS, _TELLING_CHANGES = 32, 3


def _mark(rows: Sequence[int]) -> list[int]:
    changes = sum(a != b for a, b in itertools.pairwise(rows))
    return [zlib.crc32(str(list(rows)).encode()), changes >= _TELLING_CHANGES]


def checksums_of_sample(sample: Any) -> list[int]:
    return [checksum_of(leaf) for leaf in flatten_sample(sample)[0][:_FIELDS]]


def marks_of_samples(checksums: Sequence[Sequence[int]]) -> Marks:
    return [_mark(column) for column in zip(*checksums, strict=False)]


def marks_of_batch(batch: Any) -> Marks:
    def rows(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array):
            is_key = jax.numpy.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            leaf = np.asarray(leaf) if leaf.is_fully_addressable and not is_key else None
        return leaf[:ROWS] if is_array(leaf) and np.ndim(leaf) else [leaf]

    leaves = jax.tree.leaves(as_tree(batch))[:_FIELDS]
    return [_mark([checksum_of(row) for row in rows(leaf)]) for leaf in leaves]


def are_same_samples(one: Marks, other: Marks) -> bool:
    """Whether all fields agree, or one that could not by chance, as the labels do."""
    return one == other or any(a == b and a[1] for a, b in zip(one, other, strict=False))
