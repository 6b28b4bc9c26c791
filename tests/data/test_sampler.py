import collections
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import embrax as ex
from embrax.data.order import Shuffled


def ranks(size, replicas, **options):
    return [list(ex.DistributedSampler(size, replicas, r, **options)) for r in range(replicas)]


def test_four_ranks_get_disjoint_quarters():
    parts = ranks(100, 4)
    assert [len(part) for part in parts] == [25] * 4
    assert sorted(itertools.chain(*parts)) == list(range(100))
    assert all(type(index) is int for index in parts[0])


def test_one_sample_serves_eight_ranks():
    assert ranks(1, 8) == [[0]] * 8
    assert ranks(1, 8, drop_last=True) == ranks(0, 8) == [[]] * 8


@given(st.integers(1, 40), st.integers(1, 9), st.booleans(), st.booleans())
def test_ranks_interleave_to_the_order_wrapped_or_cut(size, replicas, shuffle, drop_last):
    order = list(ex.DistributedSampler(size, 1, 0, shuffle))
    each = size // replicas if drop_last else -(-size // replicas)
    parts = ranks(size, replicas, shuffle=shuffle, drop_last=drop_last)
    assert len(ex.DistributedSampler(size, replicas, 0, drop_last=drop_last)) == each
    assert [i for row in zip(*parts, strict=True) for i in row] == (order * 9)[: each * replicas]


def test_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        sampler = ex.DistributedSampler(50, seed=seed)
        sampler.set_epoch(epoch)
        return tuple(sampler)

    assert order(3, 2) == order(3, 2)
    pairs = [(0, 0), (1, 0), (0, 1), (1, 1), (11, 1), (1, 11), (2**32, 0)]
    assert len({order(*pair) for pair in pairs}) == len(pairs)


def test_each_pass_is_a_new_epoch_unless_one_was_chosen():
    sampler, epochs = ex.DistributedSampler(20), [Shuffled(20, 0, e)(0, 20) for e in range(4)]
    for count, epoch in zip((3, 20, 1, 20), epochs, strict=True):
        assert list(itertools.islice(sampler, count)) == epoch[:count].tolist()
    for _ in range(2):
        sampler.set_epoch(1)
        assert next(iter(sampler)) == epochs[1][0]


def test_defaults_come_from_the_process_group(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    monkeypatch.setattr(jax, "process_index", lambda: 2)
    assert list(ex.DistributedSampler(6, shuffle=False)) == [2, 5]


@pytest.mark.parametrize(
    ("args", "match"),
    [
        ((10, 4, 4), "rank must be below num_replicas, which is 4, but got 4"),
        ((10, 4, -1), "rank"),
        ((10, 0, 0), "num_replicas"),
        ((-1,), "num_samples"),
        (([1, 2],), r"len\(dataset\)"),
        ((10, 1, 0, "no"), "shuffle"),
        ((10, 1, 0, True, 0.5), "seed"),
    ],
)
def test_bad_arguments_are_refused(args, match):
    with pytest.raises(ex.ConfigError, match=match):
        ex.DistributedSampler(*args)


@pytest.mark.parametrize("size", [0, 1, 2, 2**14, 2**14 + 1, 2**15, 100_003])
def test_an_order_is_a_permutation_however_it_is_read(size):
    order = Shuffled(size, 1, 2)
    parts = [order(start, min(start + 999, size)) for start in range(0, size + 1, 999)]
    np.testing.assert_array_equal(np.sort(np.concatenate(parts)), np.arange(size))
    np.testing.assert_array_equal(np.concatenate(parts), Shuffled(size, 1, 2)(0, size))


def test_orders_are_pinned_so_that_checkpoints_outlive_releases():
    assert Shuffled(7, 0, 0)(0, 7).tolist() == [4, 0, 3, 2, 6, 1, 5]
    assert Shuffled(100_001, 0, 0)(0, 5).tolist() == [52614, 58091, 31748, 13793, 83573]


def test_small_orders_are_equally_likely():
    counts = collections.Counter(tuple(Shuffled(4, 0, epoch)(0, 4)) for epoch in range(2400))
    assert len(counts) == 24
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 49.7  # chi2(23), 0.1%


def test_a_large_order_forgets_positions_and_neighbours():
    size = 40_000
    order = Shuffled(size, 0, 0)(0, size)
    for other in (np.arange(size), np.roll(order, 1), Shuffled(size, 0, 1)(0, size)):
        for digit in (lambda x: x // 4000, lambda x: x % 10):
            cells = np.bincount(10 * digit(order) + digit(other), minlength=100)
            assert ((cells - 400) ** 2 / 400).sum() < 137  # chi2(81), 0.01%
