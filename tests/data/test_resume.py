import itertools
import json
import random

import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

import embrax as ex

X = np.arange(10)
RELEASED_STATE = {
    "version": 1,
    "epoch": 1,
    "batch": 2,
    "of": {
        "data length": 10,
        "data layout": "data: int64[10]",
        "data fingerprint": "5c4c59296ffc2095",
        "batch_size": 3,
        "shuffle": True,
        "seed": 0,
        "drop_last": False,
        "sampler": None,
        "has collate_fn": False,
    },
}
RELEASED_BATCHES = [[9, 1, 3], [7]]


def make(data=X, batch_size=3, **options):
    return ex.DataLoader(data, batch_size, **{"shuffle": "sampler" not in options, **options})


def take(loader, count):
    endless = itertools.chain.from_iterable(itertools.repeat(loader))
    return [batch.tolist() for batch in itertools.islice(endless, count)]


@given(st.integers(0, 9), st.sampled_from([0, 2]), st.sampled_from(["arrays", "list", "sampler"]))
def test_a_resumed_loader_continues_the_unbroken_run(stop, prefetch, kind):
    def build():
        options = {"sampler": ex.DistributedSampler(10, 2, 1)} if kind == "sampler" else {}
        return make(X.tolist() if kind == "list" else X, prefetch=prefetch, **options)

    first, second = build(), build()
    head = take(first, stop)
    state = json.loads(json.dumps(first.state_dict()))
    assert (state["epoch"], state["batch"]) == divmod(stop, len(first))
    for loader in (first, second):
        loader.load_state_dict(state)
        assert loader.state_dict() == state
        assert head + take(loader, 14 - stop) == take(build(), 14)


def test_a_peek_or_set_epoch_keeps_the_resumed_place():
    source, loader = make(), make()
    take(source, 6)
    loader.load_state_dict(source.state_dict())
    next(iter(loader))
    loader.set_epoch(1)
    assert take(loader, 4) == take(make(), 10)[6:]


def test_the_state_is_the_same_for_every_process_and_count(monkeypatch):
    alone = make()
    take(alone, 2)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for rank in range(2):
        monkeypatch.setattr(jax, "process_index", lambda rank=rank: rank)
        loader = make()
        take(loader, 2)
        assert loader.state_dict() == alone.state_dict()


def test_a_sampler_resumes_on_other_replicas_at_the_same_global_batch():
    def loaders(count):
        samplers = [ex.DistributedSampler(12, count, rank) for rank in range(count)]
        return [make(np.arange(12), 4 // count, sampler=sampler) for sampler in samplers]

    (alone,) = loaders(1)
    take(alone, 1)
    resumed = []
    for loader in loaders(2):
        loader.load_state_dict(alone.state_dict())
        resumed += take(loader, 1)[0]
    assert sorted(resumed) == sorted(take(loaders(1)[0], 2)[1])


@pytest.mark.parametrize(
    ("other", "match"),
    [
        ({"data": np.arange(11)}, "length is 11 here, but 10 in the state"),
        ({"data": {"x": X}}, "layout"),
        ({"data": X[:, None]}, "layout"),
        ({"data": X.astype(np.int32)}, "layout"),
        ({"data": X[::-1]}, "fingerprint"),
        ({"batch_size": 2}, "batch_size is 2 here, but 3"),
        ({"seed": 1}, "seed"),
        ({"shuffle": False}, "shuffle"),
        ({"drop_last": True}, "drop_last"),
        ({"sampler": range(10)}, "sampler"),
    ],
)
def test_other_data_or_settings_are_refused_and_nothing_moves(other, match):
    source, loader = make(), make(**other)
    take(source, 5)
    before = loader.state_dict()
    with pytest.raises(ex.ConfigError, match=match):
        loader.load_state_dict(source.state_dict())
    assert loader.state_dict() == before


def test_large_arrays_and_lists_are_told_apart_by_content(tmp_path):
    large = np.arange(2**19, dtype=np.float32).reshape(-1, 4)
    for data, other in [(large, large + 1), ([(1, 2.0)] * 4, [(1, 3.0)] * 4)]:
        with pytest.raises(ex.ConfigError, match="fingerprint"):
            make(other).load_state_dict(make(data).state_dict())
    np.save(tmp_path / "x.npy", large)
    for same in (np.load(tmp_path / "x.npy", mmap_mode="r"), np.asfortranarray(large)):
        assert make(same).state_dict() == make(large).state_dict()


@pytest.mark.parametrize(
    "damage", [{"version": 2}, {"batch": 4}, {"batch": -1}, {"epoch": None}, {"of": None}]
)
def test_a_damaged_state_is_refused(damage):
    loader = make()
    with pytest.raises(ex.RecordError, match="loader state"):
        loader.load_state_dict({**loader.state_dict(), "epoch": 3, **damage})
    assert loader.epoch == 0


class Shuffling:
    """A sampler or a stream of `range(10)`, in a new order each time."""

    def __init__(self, kind):
        held = {
            "Generator": np.random.Generator(np.random.Philox()),
            "RandomState": np.random.RandomState(),
            "Random": random.Random(),
            "np.random": np.random,
            "random": random,
        }
        self.rng = held.get(kind)

    def __len__(self):
        return 10

    def __iter__(self):
        order = list(range(10))
        (self.rng or np.random.default_rng()).shuffle(order)
        return iter(order)


BUILDERS = pytest.mark.parametrize(
    "build",
    [lambda x: make(sampler=x), lambda x: make(x, shuffle=False)],
    ids=["sampler", "stream"],
)


@BUILDERS
@pytest.mark.parametrize("kind", ["Generator", "RandomState", "Random", "np.random", "random"])
def test_a_random_order_is_drawn_again_to_resume_inside_it(build, kind):
    loader, other = build(Shuffling(kind)), build(Shuffling(kind))
    head = take(loader, 6)[4:]
    other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert sorted(itertools.chain(*head, *take(other, 2))) == X.tolist()


@BUILDERS
def test_an_order_that_cannot_be_drawn_again_is_refused_inside_an_epoch(build):
    loader, other = build(Shuffling(None)), build(Shuffling(None))
    take(loader, 2)
    other.load_state_dict(loader.state_dict())
    with pytest.raises(ex.ConfigError, match="Shuffling cannot repeat the order"):
        list(other)
    other.set_epoch(1)
    assert sorted(itertools.chain(*take(other, 4))) == X.tolist()


def test_a_state_that_the_release_wrote_still_loads():
    loader = make(workers=2)
    loader.load_state_dict(RELEASED_STATE)
    assert take(loader, 2) == RELEASED_BATCHES
