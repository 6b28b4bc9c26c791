import collections
import itertools
import threading
import traceback
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import embrax as ex
from embrax.data.loader import aside
from embrax.data.order import Shuffled

Pair = collections.namedtuple("Pair", "x y")


class Squares:
    def __init__(self, size, fail_at=None):
        self.size, self.fail_at, self.reads, self.threads = size, fail_at, [], set()

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads.append(index)
        self.threads.add(threading.current_thread())
        if index == self.fail_at:
            raise KeyError("broken sample")
        return {"x": np.full(2, index**2, np.float32), "id": index}


def rows(batches):
    return [batch.tolist() for batch in batches]


def test_three_samples_in_twos_give_two_then_one():
    loader = ex.DataLoader(np.arange(3), 2)
    assert len(loader) == 2
    assert rows(loader) == [[0, 1], [2]]
    assert rows(ex.DataLoader(np.arange(3), 2, drop_last=True)) == [[0, 1]]


def test_no_data_gives_no_batch():
    for data in (np.zeros((0, 2), np.int64), [], Squares(0)):
        loader = ex.DataLoader(data, 2, shuffle=True)
        assert (len(loader), list(loader)) == (0, [])
        loader.load_state_dict(loader.state_dict())


@given(st.integers(1, 30), st.integers(1, 9), st.booleans())
def test_shuffled_rows_stay_together_and_come_once(size, batch_size, drop_last):
    ids = np.arange(size)
    data = {"id": ids, "pair": Pair(np.asfortranarray(np.stack([ids, -ids], 1)), [ids * 0.5])}
    loader = ex.DataLoader(data, batch_size, shuffle=True, drop_last=drop_last)
    batches = list(loader)
    assert len(batches) == len(loader)
    seen = [i for batch in batches for i in batch["id"]]
    assert len(set(seen)) == len(seen) == (size - size % batch_size if drop_last else size)
    for batch in batches:
        np.testing.assert_array_equal(batch["pair"].x[:, 1], -batch["id"])
        np.testing.assert_array_equal(batch["pair"].y[0], batch["id"] / 2)


def test_batches_are_numpy_copies_made_without_a_thread():
    x, before = np.arange(4.0), threading.enumerate()
    for first, second in ex.DataLoader((x, jnp.asarray(np.ones(4, jnp.bfloat16))), 2):
        assert threading.enumerate() == before
        assert (type(first), type(second), second.dtype) == (np.ndarray, np.ndarray, jnp.bfloat16)
        first[:] = -1
    assert x.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("count", [1, 2, 8])
@pytest.mark.parametrize("by_sampler", [False, True])
def test_each_pass_is_a_new_epoch_however_early_it_is_left(count, by_sampler):
    order = {"sampler": ex.DistributedSampler(32, 1, 0)} if by_sampler else {"shuffle": True}
    loader = ex.DataLoader(np.arange(32), 4, **order)
    passes = [rows(itertools.islice(loader, count)) for _ in range(200)]
    epochs = [Shuffled(32, 0, epoch)(0, 32).reshape(8, 4).tolist() for epoch in range(200)]
    assert passes == [epoch[:count] for epoch in epochs]
    assert len(np.unique(passes)) == 32


def test_a_placed_loader_survives_one_peek_and_then_moves_on():
    loader, twin = (ex.DataLoader(np.arange(20), 6, shuffle=True, seed=5) for _ in range(2))
    epochs = [rows(twin) for _ in range(4)]
    loader.set_epoch(1)
    peeks = [next(iter(loader)).tolist() for _ in range(3)]
    assert peeks == [epochs[1][0], epochs[1][0], epochs[2][0]]
    loader.set_epoch(2)
    assert [rows(itertools.islice(loader, 2)) for _ in range(2)] == [x[:2] for x in epochs[2:]]


def test_two_passes_side_by_side_are_two_epochs():
    loader, twin = (ex.DataLoader(np.arange(20), 6, shuffle=True) for _ in range(2))
    first, second = zip(*zip(loader, loader, strict=True), strict=True)
    assert [rows(x) for x in (first, second, loader)] == [rows(twin) for _ in range(3)]


class Epochs:
    """Sample `i` is `i` plus a hundred for each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return 100 * self.epoch + index


class Wrapper:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.inner[0][index]


def test_the_epoch_reaches_a_dataset_inside_wrappers():
    loader = ex.DataLoader(Wrapper([Wrapper({0: Epochs()})]), 2)
    assert [rows(loader) for _ in range(3)] == [[[0, 1]], [[100, 101]], [[200, 201]]]


def test_evaluating_a_wrapper_leaves_the_epoch_of_a_dataset_that_training_shares():
    shared = Epochs()
    shared.set_epoch(3)
    with aside(validation := ex.DataLoader(Wrapper([shared]), 2)):
        list(validation)
    assert shared.epoch == 3


@pytest.mark.parametrize("pad", [None, 0])
def test_evaluation_counts_no_sample_twice_that_a_sampler_repeats(monkeypatch, pad):
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    seen = []
    for rank in range(4):
        monkeypatch.setattr(jax, "process_index", lambda rank=rank: rank)
        data = np.arange(10)[:, None]
        with aside(loader := ex.DataLoader(data, 2, sampler=ex.DistributedSampler(10), pad=pad)):
            seen += [row[0] for batch in rows(loader) for row in batch]
    assert sorted(seen) == list(range(10))


def test_set_epoch_in_a_pass_holds_for_the_next():
    loader = ex.DataLoader(np.arange(4), 2)
    for _ in loader:
        loader.set_epoch(7)
    assert loader.epoch == 7


def test_an_npz_file_is_a_dict_of_arrays(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(3), y=np.ones(3))
    with np.load(tmp_path / "data.npz") as data:
        assert next(iter(ex.DataLoader(data, 2)))["x"].tolist() == [0, 1]


def test_a_memory_map_is_never_read_whole(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.int64, (2**20, 4))
    x[-1] = 2**40  # A scan for large values would stop at this.
    tracemalloc.start()
    try:
        loader = ex.DataLoader({"x": x, "strided": x[:, ::2]}, 8, shuffle=True)
        batch = next(iter(loader))
        loader.state_dict()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 16
    assert type(batch["x"]) is np.ndarray
    with pytest.raises(ex.ShapeError, match="does not fit int32"):
        list(ex.DataLoader(x[-4:], 2))


def test_a_tuple_holds_columns_and_a_list_holds_samples():
    a, b = np.array([1, 2]), np.array([3, 4])
    assert rows(next(iter(ex.DataLoader((a, b), 1)))) == [[1], [3]]
    assert rows(ex.DataLoader([a, b], 1)) == [[[1, 2]], [[3, 4]]]
    x, y = next(iter(ex.DataLoader([(a, 0), (b, 1)], 2)))
    assert (x.tolist(), y.tolist()) == ([[1, 2], [3, 4]], [0, 1])


def test_a_list_that_cannot_be_samples_holds_columns():
    x, y = next(iter(ex.DataLoader([np.ones((9, 2)), np.arange(9)], 4)))
    assert (x.shape, y.tolist()) == ((4, 2), [0, 1, 2, 3])


def test_samples_may_hold_lists_scalars_and_text():
    samples = [{"ids": [i, 9], "text": b"a\0", "both": [np.ones(1), i]} for i in range(2)]
    (batch,) = ex.DataLoader(samples, 2)
    assert batch["ids"].tolist() == [[0, 9], [1, 9]]
    assert batch["text"].tolist() == [b"a\0"] * 2
    assert rows(batch["both"]) == [[[1], [1]], [0, 1]]
    assert rows(next(iter(ex.DataLoader([[3, np.ones(2)]], 1)))) == [[3], [[1, 1]]]


def test_collate_fn_gets_a_list_of_samples():
    def pad(samples):
        return np.stack([np.pad(x, (0, 2 - len(x))) for x in samples])

    ragged = [np.array([1]), np.array([2, 3])]
    assert rows(ex.DataLoader(ragged, 2, collate_fn=pad)) == [[[1, 0], [2, 3]]]
    loader = ex.DataLoader({"x": np.arange(3)}, 2, collate_fn=lambda s: [row["x"] for row in s])
    assert list(loader) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("samples", "match"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], r"sample\['x'\] has shape \(3,\).*collate_fn"),
        ([{"x": 1}, {"y": 1}], "Sample 1 has the structure"),
        ([1, None], "Sample 1 is None"),
        ([1, "a"], "dtype object in sample 1"),
        ([object(), object()], "is a object in sample 0"),
        ([{"id": 1}, {"id": 2**31}], r"\['id'\] holds the int64 value 2147483648"),
        ([-1, 2**63], "does not fit"),
    ],
)
def test_samples_that_do_not_stack_are_named(samples, match):
    with pytest.raises(ex.ShapeError, match=match):
        list(ex.DataLoader(samples, 2))


@pytest.mark.parametrize(
    ("data", "options", "match"),
    [
        (np.ones(3), {"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        (np.ones(3), {"batch_size": 1.5}, "batch_size"),
        (np.ones(3), {"prefetch": -1}, "prefetch"),
        (np.ones(3), {"collate_fn": 3}, "collate_fn"),
        (np.ones(3), {"device": []}, "device must be"),
        (np.ones(3), {"device": "cpu:99"}, "got 'cpu:99'. This process has"),
        (np.ones(3), {"workers": -1}, "workers"),
        (np.ones(3), {"transform": 3}, "transform must be"),
        (np.ones(3), {"transform": lambda x: x}, r"transform\(sample, rng\)"),
        (np.ones(3), {"sampler": [0], "shuffle": True}, "sampler decides the order"),
        (np.ones(3), {"sampler": iter([0])}, "__len__"),
        (np.ones(3), {"sampler": ex.DistributedSampler(4, 1, 0)}, "for 4 samples.*has 3"),
        ({"x": np.ones(3), "y": np.ones(4)}, {}, r"\['x'\] has 3 rows and data\['y'\] has 4"),
        ([np.ones(5), np.ones(4)], {}, r"data\[1\] has shape \(4,\)"),
        ([np.ones(5), np.ones(5)], {}, "could be 2 samples or 5"),
        ({"x": np.ones(3), "n": 3}, {}, r"data\['n'\] must be an array"),
        (np.array(1.0), {}, r"shape \(\)"),
        (np.ma.masked_equal([1, 2], 1), {}, "mask"),
        ({}, {}, "at least one array"),
        ({1, 2}, {}, "__len__ and __getitem__"),
        ("data.npz", {}, "but got a str"),
        ({"id": np.array([0, -(2**31) - 1])}, {}, r"\['id'\] holds .* does not fit int32"),
        (np.array([2**32], np.uint64), {}, "does not fit uint32"),
    ],
)
def test_bad_arguments_are_refused_at_construction(data, options, match):
    with pytest.raises((ex.ConfigError, ex.ShapeError), match=match):
        ex.DataLoader(data, **{"batch_size": 2, **options})


def test_large_integers_arrive_whole_with_64_bit_types(x64):
    loader = ex.DataLoader(np.array([2**40]), 1, prefetch=1, device=jax.devices()[0])
    assert rows(loader) == [[2**40]]


def test_a_sampler_chooses_the_rows_and_follows_the_epochs():
    sampler, twin = (ex.DistributedSampler(20, 2, 1) for _ in range(2))
    loader = ex.DataLoader(np.arange(20), 4, sampler=sampler)
    epochs = [list(twin) for _ in range(3)]
    assert len(loader) == 3
    next(iter(loader))
    sampler.set_epoch(0)
    assert [np.concatenate(list(loader)).tolist() for _ in range(3)] == epochs
    for owner in (sampler, loader):
        owner.set_epoch(1)
        assert loader.epoch == 1
        assert np.concatenate(list(loader)).tolist() == epochs[1]


@pytest.mark.parametrize("sampler", [[0, 3], [-1], [0.5], [[0, 1]], np.array([True])])
def test_a_sampler_must_give_single_indices_in_range(sampler):
    with pytest.raises(ex.ShapeError, match="sampler"):
        list(ex.DataLoader(np.arange(3), 2, sampler=sampler))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_dataset_exception_arrives_in_turn_with_its_traceback(prefetch):
    before, loader = threading.enumerate(), ex.DataLoader(Squares(9, 5), 2, prefetch=prefetch)
    with pytest.raises(KeyError, match="read sample 5") as caught:
        list(loader)
    assert traceback.extract_tb(caught.tb)[-1].name == "__getitem__"
    assert loader.state_dict()["batch"] == 2
    assert threading.enumerate() == before


def test_a_stray_stop_iteration_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(ex.DataLoader([1, 2], 1, collate_fn=lambda _: next(iter(()))))


def test_prefetch_runs_ahead_by_its_depth_and_ends_with_the_loop():
    data, ready = Squares(100), threading.Semaphore(0)
    loader = ex.DataLoader(data, 1, prefetch=3, collate_fn=lambda _: ready.release())
    for _ in loader:
        assert all(ready.acquire(timeout=30) for _ in range(4))
        assert not ready.acquire(timeout=0.05)
        assert loader.state_dict()["batch"] == 1
        break
    assert data.reads == [0, 1, 2, 3]
    assert not any(thread.is_alive() for thread in data.threads)


def test_the_thread_ends_with_the_last_batch():
    data = Squares(2)
    batches = iter(ex.DataLoader(data, 1, prefetch=2))
    assert [next(batches)["id"].item() for _ in range(2)] == [0, 1]
    assert not any(thread.is_alive() for thread in data.threads)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_arrive_whole_on_the_devices(prefetch):
    devices, x = jax.devices()[:4], np.arange(22.0).reshape(11, 2)
    sharding = NamedSharding(Mesh(np.array(devices), ("d",)), PartitionSpec("d", None))
    for device in (devices, sharding):
        full, rest = ex.DataLoader((x, x[:, 0]), 8, device=device, prefetch=prefetch)
        assert [shard.data.shape for shard in full[0].addressable_shards] == [(2, 2)] * 4
        assert [shard.data.shape for shard in full[1].addressable_shards] == [(2,)] * 4
        assert rest[0].devices() == set(devices)
        np.testing.assert_array_equal(np.concatenate([full[0], rest[0]]), x)
    (batch,) = ex.DataLoader(x, 11, device=devices[2], prefetch=prefetch)
    assert batch.devices() == {devices[2]}


def test_duplicate_devices_and_text_on_a_device_are_refused():
    with pytest.raises(ex.ConfigError, match="duplicate"):
        ex.DataLoader(np.ones(2), 1, device=[jax.devices()[0]] * 2)
    with pytest.raises(ex.ShapeError, match=r"batch\['name'\] has dtype"):
        list(ex.DataLoader([{"name": "a"}], 1, device="cpu"))


@given(st.integers(1, 20), st.integers(1, 7), st.integers(2, 5), st.booleans())
def test_processes_read_contiguous_shares_of_each_batch(size, batch_size, count, as_dataset):
    def make():
        ids = np.arange(size)
        arrays = {"x": np.stack([ids, ids], 1).astype(np.float32) ** 2, "id": ids}
        data = Squares(size) if as_dataset else arrays
        return data, ex.DataLoader(data, batch_size, shuffle=True)

    whole = list(make()[1])
    for rank in range(count):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax, "process_count", lambda: count)
            patch.setattr(jax, "process_index", lambda rank=rank: rank)
            data, loader = make()
            batches = list(loader)
            for index, (share, batch) in enumerate(zip(batches, whole, strict=True)):
                for name in batch:
                    parts = np.array_split(batch[name], count)
                    np.testing.assert_array_equal(share[name], parts[rank], strict=True)
                assert loader._shares(index) == (None if as_dataset else tuple(map(len, parts)))
        if as_dataset and all(len(share["id"]) for share in batches):
            assert data.reads == [i for share in batches for i in share["id"]]


def test_a_loader_with_a_sampler_does_not_shard_again(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    loader = ex.DataLoader(np.arange(8), 2, sampler=ex.DistributedSampler(8, shuffle=False))
    assert rows(loader) == [[1, 3], [5, 7]]
    assert loader._shares(0) is None
