import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import embrax as ex
from embrax import nn
from tests.support import new_state

Pair = collections.namedtuple("Pair", "ids label")
ROWS = [[1, 2], [], [3, 4, 5]]
PADDED = [[1, 2, -1], [-1, -1, -1], [3, 4, 5]]


class Indexed:
    def __init__(self, samples):
        self.samples, self.reads = samples, 0

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        self.reads += 1
        return self.samples[index]


class Streamed:
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def rows_of(lengths):
    return [np.full(length, 1 + index % 100, np.int8) for index, length in enumerate(lengths)]


def lengths_in(low, high, seed=0, repeats=1):
    lengths = np.linspace(low, high, 400).astype(int).repeat(repeats)
    return lengths if seed is None else np.random.default_rng(seed).permutation(lengths)


def plain(batches):
    return [jax.tree.map(lambda x: (x.shape, x.dtype, x.tolist()), batch) for batch in batches]


def as_process(patch, rank, count):
    patch.setattr(jax, "process_count", lambda: count)
    patch.setattr(jax, "process_index", lambda: rank)


@pytest.mark.parametrize(
    ("data", "pad", "pick"),
    [
        (ROWS, -1, lambda b: b),
        ([np.array(x) for x in ROWS], np.int32(-1), lambda b: b),
        (np.array(ROWS, object), -1, lambda b: b),
        (
            [{"ids": tuple(x), "name": "a", "none": None} for x in ROWS],
            {"ids": -1},
            lambda b: b["ids"],
        ),
        ([collections.UserDict(ids=x) for x in ROWS], {"ids": -1}, lambda b: b["ids"]),
        ([{"a": {"ids": x, "n": 1}} for x in ROWS], {"a": {"ids": -1}}, lambda b: b["a"]["ids"]),
        ([{"a": {"ids": x}} for x in ROWS], {"a.ids": -1}, lambda b: b["a"]["ids"]),
        ([{"a": (0, x)} for x in ROWS], {("a", 1): -1}, lambda b: b["a"][1]),
        ([(x, 0) for x in ROWS], {0: -1}, lambda b: b[0]),
        ([[0, x] for x in ROWS], (None, -1), lambda b: b[1]),
        ([Pair(x, 0) for x in ROWS], {"ids": -1}, lambda b: b.ids),
        ([Pair(x, 0) for x in ROWS], {0: -1}, lambda b: b.ids),
        ([Pair(x, 0) for x in ROWS], Pair(-1, None), lambda b: b.ids),
        ({"ids": ROWS, "y": np.arange(3), "z": [0, 1, 2]}, {"ids": -1}, lambda b: b["ids"]),
        ((ROWS, np.arange(3)), {0: -1}, lambda b: b[0]),
        (Indexed(ROWS), -1, lambda b: b),
        (Streamed(ROWS), -1, lambda b: b),
    ],
)
def test_each_kind_of_field_is_padded_at_its_end(data, pad, pick):
    (batch,) = ex.DataLoader(data, 3, pad=pad)
    np.testing.assert_array_equal(pick(batch), np.array(PADDED), strict=True)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.uint8, bool])
def test_further_axes_and_dtypes_are_kept_even_in_a_batch_of_empty_rows(dtype):
    rows = [[], np.ones((2, 3), dtype), [np.ones(3, dtype)]]
    batches = list(ex.DataLoader([{"x": x, "y": i} for i, x in enumerate(rows)], 1, pad={"x": 0}))
    for length, index, batch in zip([0, 2, 1], range(3), batches, strict=True):
        expected = np.zeros((1, 2, 3), dtype)
        expected[0, :length] = 1
        np.testing.assert_array_equal(batch["x"], expected, strict=True)
        assert batch["y"].tolist() == [index]


def test_no_rows_and_only_empty_rows_work():
    assert list(ex.DataLoader([], 2, pad=0)) == list(ex.DataLoader(iter([]), 2, pad=0)) == []
    assert [batch.shape for batch in ex.DataLoader([[], []], 2, pad=0)] == [(2, 0)]


@pytest.mark.parametrize(("low", "high"), [(1, 400), (100, 500), (1, 5000)])
@pytest.mark.parametrize(
    ("kind", "repeats", "seed", "shuffle"),
    [
        (list, 1, None, False),
        (list, 1, 0, True),
        (Indexed, 2, None, False),
        (Indexed, 2, 0, True),
        (Streamed, 2, 0, False),
        (Streamed, 5, None, False),
    ],
)
def test_an_epoch_has_few_shapes_and_loses_nothing(low, high, kind, repeats, seed, shuffle):
    lengths = lengths_in(low, high, seed, repeats)
    limit = high if kind is list else 2 ** int(np.ceil(np.log2(high)))
    for batch_size in (3, 48):
        loader = ex.DataLoader(kind(rows_of(lengths)), batch_size, shuffle, pad=0, prefetch=0)
        batches = list(loader)
        assert len({batch.shape for batch in batches}) <= 8
        assert max(batch.shape[1] for batch in batches) <= limit
        found = [np.count_nonzero(batch, axis=1) for batch in batches]
        assert sorted(np.concatenate(found)) == sorted(lengths)
        tightest = sum(len(x) * x.max() for x in found)
        assert sum(x.size for x in batches) <= tightest * (1.25 if kind is list else 1.7)


def test_rare_long_rows_do_not_widen_the_rest_or_add_shapes_in_later_epochs():
    lengths = np.random.default_rng(0).lognormal(4, 1, 1003).astype(int)
    loader = ex.DataLoader(rows_of(lengths), 16, True, pad=0)
    batches = [batch for _ in range(8) for batch in loader]
    assert len({batch.shape for batch in batches}) <= 8
    tightest = sum(len(x) * np.count_nonzero(x, axis=1).max() for x in batches)
    assert sum(x.size for x in batches) <= 1.35 * tightest


@pytest.mark.parametrize(("kind", "repeats"), [(list, 1), (Indexed, 2), (Streamed, 2)])
def test_several_fields_do_not_multiply_the_shapes(kind, repeats):
    sources, targets = lengths_in(1, 5000, 0, repeats), lengths_in(1, 500, 1, repeats)
    samples = list(zip(rows_of(sources), rows_of(targets), rows_of(targets), strict=True))
    batches = list(ex.DataLoader(kind(samples), 3, pad=(0, 0, -100)))
    assert len({tuple(x.shape for x in batch) for batch in batches}) <= 8
    assert all(ids.shape == labels.shape and ids.shape[1] <= 512 for _, ids, labels in batches)
    assert [n for batch in batches for n in (batch[2] != -100).sum(1)] == targets.tolist()


def test_a_large_dataset_is_not_read_whole_and_rows_that_were_cut_keep_their_limit():
    data = Indexed(rows_of(np.random.default_rng(0).integers(1, 100, 5000).clip(max=77)))
    assert next(iter(ex.DataLoader(data, 64, pad=0, prefetch=0))).shape == (64, 77)
    assert data.reads <= 512 + 64


def test_a_row_longer_than_any_measured_widens_only_its_field():
    samples = [([1] * 10, [1] * 20)] * 600 + [([1] * 100, [1])]
    *_, (source, target) = ex.DataLoader(Streamed(samples), 1, pad=(0, 0))
    assert (source.shape, source.sum(), target.shape) == ((1, 128), 100, (1, 20))


def test_fit_traces_a_step_at_most_eight_times():
    traces = []

    def loss(model, batch):
        traces.append(batch.shape)
        return model(batch.sum(1, keepdims=True, dtype=jnp.float32)).mean()

    state = new_state(nn.Linear(1, 1).init(jax.random.key(0)))
    loader = ex.DataLoader(rows_of(lengths_in(1, 400, None)), 12, pad=0)
    assert ex.fit(state, loss, loader, epochs=1, progress=False).steps == 34
    assert 1 < len(traces) <= 8


@given(st.lists(st.integers(0, 60), min_size=1, max_size=20), st.integers(1, 7), st.integers(2, 4))
def test_processes_hold_the_shares_of_a_lone_process_s_batch(lengths, batch_size, count):
    for kind in (list, Indexed, Streamed):

        def batches(kind=kind):
            data = kind(rows_of(lengths))
            return list(ex.DataLoader(data, batch_size, kind is not Streamed, pad=0, prefetch=0))

        whole = batches()
        for rank in range(count):
            with pytest.MonkeyPatch.context() as patch:
                as_process(patch, rank, count)
                assert plain(batches()) == plain(np.array_split(x, count)[rank] for x in whole)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("is_foreign", [False, True])
def test_ranks_of_a_sampler_agree_on_shapes(monkeypatch, shuffle, is_foreign):
    lengths, shapes = lengths_in(1, 400)[:50], []
    for rank in range(3):
        as_process(monkeypatch, rank, 3)
        order = list(ex.DistributedSampler(50, shuffle=shuffle))
        sampler = order if is_foreign else ex.DistributedSampler(50, shuffle=shuffle)
        batches = list(ex.DataLoader(rows_of(lengths), 2, sampler=sampler, pad=0))
        assert [n for x in batches for n in np.count_nonzero(x, axis=1)] == lengths[order].tolist()
        shapes.append([batch.shape for batch in batches])
    assert shapes[0] == shapes[1] == shapes[2]
    with pytest.raises(ex.ConfigError, match="cannot know how long"):
        list(ex.DataLoader(Indexed(ROWS * 200), 2, sampler=[0], pad=0))


@pytest.mark.parametrize("kind", [Indexed, Streamed])
def test_resuming_and_prefetch_change_no_batch(kind):
    class Growing(kind):
        def set_epoch(self, epoch):
            self.samples = rows_of(lengths_in(1, 40 * (epoch + 1), epoch, 2))

    def make(prefetch):
        return ex.DataLoader(Growing(rows_of([1] * 800)), 7, pad=0, prefetch=prefetch)

    loader, resumed = make(0), make(3)
    list(loader)
    batches = iter(loader)
    for _ in range(90):
        next(batches)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert plain(resumed) == plain(batches)


def test_a_state_is_refused_by_a_loader_that_pads_otherwise():
    states = [ex.DataLoader([[1]], 1, pad=pad).state_dict() for pad in (None, 0, 1)]
    assert "pad" not in states[0]["of"]
    for pad, state in zip((0, 1, None), states, strict=True):
        with pytest.raises(ex.ConfigError, match="pad is"):
            ex.DataLoader([[1]], 1, pad=pad).load_state_dict(state)


def test_collate_fn_gets_padded_samples_and_the_other_fields_as_they_are():
    samples = [{"ids": x, "words": ["a"] * len(x)} for x in ROWS]
    (batch,) = ex.DataLoader(samples, 3, pad={"ids": -1}, collate_fn=list)
    assert [x["ids"].tolist() for x in batch] == PADDED
    assert [x["words"] for x in batch] == [x["words"] for x in samples]


@pytest.mark.parametrize("kind", [list, Indexed, Streamed])
@pytest.mark.parametrize(
    ("samples", "pad", "match"),
    [
        ([{"a": x, "b": {"c": x}} for x in ROWS], {"a": 0}, r"\['b'\]\['c'\].*pad=\{'b.c': 0\}"),
        ([(x, ["w"] * (1 + len(x))) for x in ROWS], {0: 0}, r"only one has sample\[1\]\[1\]"),
        ([{"ids": [1], "y": 0}], {"id": 0}, "'id', which is no field.*'ids', 'y'"),
        ([{"a": {"ids": [1]}}], {"a": 0}, r"'a', which is no field.*pad=\{'a.ids': 0\}"),
        ([{"ids": [1]}], 0, r"names no field.*pad=\{'ids': 0\}"),
        ([([1], 0)], 0, r"names no field.*pad=\{0: 0\}"),
        ([(np.ones(2), np.ones(2))], 0, "names no field"),
        ([{"x": [np.ones(1), np.ones(2)]}], {"x": 0}, "ragged within"),
        (ROWS, {0: 0}, "one array. Pass pad=0"),
        ([{"y": 1}], {"y": 0}, r"\['y'\] is 1 in sample 0, which has no axis"),
        ([{"x": ["a"]}], {"x": 0}, r"\['x'\] has dtype .* only numbers"),
        ([{"x": [1]}, {"z": [1]}], {"x": 0}, "Sample 1 has the structure"),
        ([{"x": np.ones(1, np.uint8)}], {"x": -100}, r"\['x'\] with -100.*uint8 cannot hold"),
        (ROWS, 0.5, "0.5.*int64 cannot hold"),
        (ROWS, np.nan, "nan.*cannot hold"),
        (ROWS, 2**40, "does not fit int32"),
        ([np.ones(1, np.float16)], -1e9, "float16 cannot hold"),
        ([[True]], 2, "bool cannot hold"),
        ([{"x": np.ones((2, 3))}, {"x": np.ones((2, 4))}], {"x": 0}, r"\['x'\].*first axis only"),
        ([{"x": [[1], [2, 3]]}], {"x": 0}, r"\['x'\] is ragged within sample 0"),
        (ROWS, True, "pad must give"),
        (ROWS, {}, "pad must give"),
        (ROWS, ["ids"], "pad must give"),
    ],
)
def test_bad_padding_names_the_field_and_the_fix(kind, samples, pad, match):
    with pytest.raises((ex.ConfigError, ex.ShapeError), match=match):
        list(ex.DataLoader(kind(samples), 1, pad=pad))


@pytest.mark.parametrize(
    ("data", "pad", "match"),
    [
        (ROWS, None, "as in pad=0"),
        ([np.ones(1), np.ones(2)], None, "as in pad=0"),
        ([(x, 0) for x in ROWS], None, r"sample\[0\].*pad=\{0: 0\}"),
        ({"ids": ROWS}, None, r"data\['ids'\] is ragged.*pad=\{'ids': 0\}"),
        ({"ids": ROWS, "y": [1]}, {"ids": 0}, r"3 items and data\['y'\] has 1"),
        ({"ids": ROWS, "y": 1}, {"ids": 0}, r"data\['y'\] must be a list"),
    ],
)
def test_ragged_data_without_pad_and_bad_columns_are_named(data, pad, match):
    with pytest.raises(ex.ShapeError, match=match):
        list(ex.DataLoader(data, 3, pad=pad))
