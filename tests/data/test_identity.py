import collections
import dataclasses
import functools
import random
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import embrax as ex
from embrax.data import identity
from embrax.data.identity import data_fingerprint

X = np.random.default_rng(0).normal(size=(80_000, 4))


class Rows:
    def __init__(self, x):
        self.columns = {"x": x}

    def __len__(self):
        return len(self.columns["x"])

    def __getitem__(self, index):
        return {name: column[index] for name, column in self.columns.items()}


class Wrapped:
    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return self.inner[index]


@dataclasses.dataclass(frozen=True)
class Streamed:
    x: np.ndarray

    def __iter__(self):
        yield from self.x


HOLDERS = {
    "array": lambda x: x,
    "batches": lambda x: [{"x": part} for part in np.split(x, 100)],
    "loader": lambda x: ex.DataLoader({"x": x}, 8),
    "transformed": lambda x: ex.DataLoader((x, x[:, 0]), 8, transform=lambda x, rng: x),
    "dataset": lambda x: ex.DataLoader(Wrapped(Rows(x)), 8),
    "stream": lambda x: ex.DataLoader(Streamed(x), 8),
    "numbers": lambda x: x[:, 2].tolist(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_one_corrected_value_among_80_000_rows_is_noticed(hold):
    corrected = X.copy()
    corrected[51_234, 2] += 1
    assert data_fingerprint(hold(X)) == data_fingerprint(hold(X.copy()))
    assert data_fingerprint(hold(X)) != data_fingerprint(hold(corrected))


def test_where_and_how_the_values_are_held_makes_no_difference(tmp_path):
    np.save(tmp_path / "x.npy", X)
    split = NamedSharding(Mesh(np.array(jax.devices()), ("d",)), PartitionSpec("d"))
    forms = [jnp.asarray(X), jax.device_put(X, split), np.asfortranarray(X), X.astype(">f8")]
    forms += [np.load(tmp_path / "x.npy", mmap_mode="r"), ex.DataLoader(X, 3, shuffle=True)]
    assert set(map(data_fingerprint, forms)) == {data_fingerprint(X)}
    assert data_fingerprint({"a": 1, "b": "/one/x.jpg"}) == data_fingerprint(
        {"b": "/two/x.jpg", "a": 1}
    )


def test_values_that_only_look_alike_differ():
    ids = np.arange(4)
    forms = [ids, ids + 2**32, ids.reshape(2, 2), ids.astype(np.float32), {"a": ids}, {"b": ids}]
    forms += [
        ids.astype(str),
        ids.astype(object),
        (ids, ids + 1),
        (ids + 1, ids),
        jax.random.key(0),
    ]
    assert len(set(map(data_fingerprint, forms))) == len(forms)


class Busy:
    """Changes everything that it can when it is read."""

    def __init__(self, x, path):
        self.x, self.path, self.file, self.rng = x, path, None, np.random.default_rng()
        self.cache, self.slots, self.log, self.memo = {}, [None] * len(x), [], {}
        self.counts, self.buffer = np.zeros(len(x)), np.empty(4)
        self.order, self.shuffled = np.arange(len(x)), list(range(len(x)))
        self.nested, self.seen = {"reads": []}, collections.defaultdict(int)

    @functools.cached_property
    def mean(self):
        return self.x[:].copy()

    def set_epoch(self, epoch):
        self.order = self.rng.permutation(len(self.order))
        random.shuffle(self.shuffled)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        self.file = self.file or self.path.open("a")
        self.file.close()
        self.cache[i] = self.slots[i] = self.x[self.order[self.shuffled[i]]]
        self.counts[i] += 1
        self.log.append(self.seen[i])
        self.nested["reads"].append(len(self.log))
        memo = self.memo
        memo[i] = self.cache[i]
        np.add(self.memo[i], self.mean[0], out=self.buffer)
        return self.buffer[:] + np.random.random() + self.counts[i] + self.slots[i]


def test_reading_a_dataset_does_not_change_its_fingerprint_nor_the_reverse(tmp_path):
    fresh, used, other = (Busy(x, tmp_path / "log") for x in (X[:9], X[:9], X[1:10]))
    loader = ex.DataLoader(Wrapped(used), 2, shuffle=True)
    list(loader), list(loader)
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    assert data_fingerprint(loader) == data_fingerprint(Wrapped(fresh))
    assert data_fingerprint(loader) != data_fingerprint(Wrapped(other))
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
    )
    assert fresh.log == []


def test_what_cannot_be_known_has_no_fingerprint_and_is_not_read():
    class Endless:
        def __iter__(self):
            raise AssertionError

    samples = iter([1, 2])
    for source in (samples, ex.DataLoader(samples, 1), Endless(), None):
        assert data_fingerprint(source) is None
    assert list(samples) == [1, 2]


def test_no_copy_of_the_whole_is_made():
    x = np.ones((2, 2**22))[:, ::2]
    tracemalloc.start()
    try:
        data_fingerprint(x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 8
    finally:
        tracemalloc.stop()


def test_a_large_file_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_MAPPED_WHOLE", 100)
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (1000, 2))
    before = data_fingerprint(x)
    x[1] = 1
    assert data_fingerprint(x) == before
    x[-1] = 1
    assert data_fingerprint(x) != before


def test_fingerprints_are_pinned_so_that_checkpoints_outlive_upgrades():
    x = np.arange(8.0).reshape(2, 4)
    sources = [{"x": x, "text": ["a", b"b"], "n": [1, 2.5]}, Wrapped(Rows(x)), Streamed(x)]
    pinned = ["bed7aced", "028df67b", "74b8b264", "74b8b264"]
    assert list(map(data_fingerprint, [*sources, Busy(x, None)])) == pinned
