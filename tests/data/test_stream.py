import itertools
import json
import threading
import weakref

import jax
import numpy as np
import optax
import pytest
from hypothesis import given, strategies as st

import embrax as ex
from embrax import nn


class Counting:
    """Counts from 100 times its epoch, without end if `size` is None."""

    def __init__(self, size=None):
        self.size, self.epoch = size, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return itertools.islice(itertools.count(100 * self.epoch), self.size)


def rows(batches):
    return [batch.tolist() for batch in batches]


def take(loader, count):
    return rows(itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), count))


def loss(model, batch):
    return ((model(batch[:, None] / 100) - 1) ** 2).mean()


def train(loader, state=None, **options):
    model = nn.Linear(1, 1).init(jax.random.key(0))
    state = (
        ex.TrainState.create(model, optax.sgd(0.01), jax.random.key(1)) if state is None else state
    )
    return ex.fit(state, loss, loader, progress=False, **options)


@given(st.integers(0, 12), st.integers(1, 5), st.booleans(), st.sampled_from([0, 2]))
def test_a_stream_is_cut_in_order_in_every_epoch(size, batch_size, drop_last, prefetch):
    loader = ex.DataLoader(Counting(size), batch_size, drop_last=drop_last, prefetch=prefetch)
    for first in (0, 100):
        samples = list(range(first, first + size))
        expected = [samples[i : i + batch_size] for i in range(0, size, batch_size)]
        assert rows(loader) == [x for x in expected if len(x) == batch_size or not drop_last]


@given(st.integers(0, 7), st.sampled_from([6, 7, None]), st.booleans(), st.sampled_from([0, 2]))
def test_a_resumed_stream_continues_the_unbroken_run(stop, size, drop_last, prefetch):
    first, second, whole = (
        ex.DataLoader(Counting(size), 3, drop_last=drop_last, prefetch=prefetch) for _ in range(3)
    )
    head = take(first, stop)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert head + take(second, 9 - stop) == take(whole, 9)


def test_resuming_beyond_the_end_of_a_stream_is_refused():
    long, short = ex.DataLoader(Counting(9), 2), ex.DataLoader(Counting(3), 2)
    take(long, 3)
    short.load_state_dict(long.state_dict())
    with pytest.raises(ex.ConfigError, match=r"after batch 3 .* ends after 2"):
        list(short)


@given(st.integers(1, 12), st.integers(1, 5), st.integers(2, 4))
def test_processes_share_each_batch_of_a_stream(size, batch_size, count):
    whole = np.split(np.arange(size), range(batch_size, size, batch_size))
    for rank in range(count):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(jax, "process_count", lambda: count)
            patch.setattr(jax, "process_index", lambda rank=rank: rank)
            loader = ex.DataLoader(Counting(size), batch_size, collate_fn=np.array)
            assert rows(loader) == [np.array_split(x, count)[rank].tolist() for x in whole]


def test_a_generator_works_once():
    class Wrapper:
        samples = iter(range(3))

        def __iter__(self):
            return self.samples

    for data in ((i for i in range(3)), Wrapper()):
        loader = ex.DataLoader(data, 2)
        assert rows(loader) == [[0, 1], [2]]
        with pytest.raises(ex.ConfigError, match="only once"):
            list(loader)
    endless = ex.DataLoader(itertools.count(), 2)
    next(iter(endless))
    with pytest.raises(ex.ConfigError, match="only once"):
        next(iter(endless))


def test_an_iterator_that_rewinds_is_read_again_and_may_have_a_length():
    class Rewinding:
        def __len__(self):
            return 3

        def __iter__(self):
            self.rest = iter(range(3))
            return self

        def __next__(self):
            return next(self.rest)

    loader = ex.DataLoader(Rewinding(), 2)
    assert (len(loader), take(loader, 4)) == (2, [[0, 1], [2]] * 2)


def test_what_a_stream_cannot_do_is_refused():
    for options in ({"shuffle": True}, {"sampler": [0]}):
        with pytest.raises(ex.ConfigError, match="only in its own order"):
            ex.DataLoader(Counting(), 2, **options)
    loader = ex.DataLoader(Counting(), 2)
    assert loader
    assert "a stream" in repr(loader)
    with pytest.raises(TypeError, match="has no __len__"):
        len(loader)
    with pytest.raises(ex.ConfigError, match="gives batches"):
        ex.DataLoader(loader, 2)
    with pytest.raises(ex.ConfigError, match="Call it"):
        ex.DataLoader(lambda: (yield 1), 2)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_exception_in_a_stream_arrives_at_its_batch(prefetch):
    loader = ex.DataLoader((1 // (5 - i) for i in range(9)), 2, prefetch=prefetch)
    with pytest.raises(ZeroDivisionError, match="read sample 5"):
        list(loader)
    assert loader.state_dict()["batch"] == 2


@pytest.mark.parametrize("pad", [None, 0])
def test_an_endless_stream_holds_few_samples_and_is_closed_with_the_loop(pad):
    alive, closed, threads = weakref.WeakValueDictionary(), [], threading.enumerate()

    class Endless:
        def __iter__(self):
            try:
                for index in itertools.count():
                    alive[index] = sample = np.ones(2)
                    yield sample
            finally:
                closed.append(True)

    for count, _ in enumerate(ex.DataLoader(Endless(), 10, pad=pad)):
        if count == 100:
            assert len(alive) <= 40
            break
    assert (closed, threading.enumerate()) == ([True], threads)


def test_fit_over_a_stream_resumes_to_the_run_over_its_batches(tmp_path):
    batches = [np.arange(first, first + 2) for e in (0, 100, 200) for first in (e, e + 2, e + 4)]
    expected = train(batches, epochs=1).history["loss"]
    for steps in (3, 4):  # At the end of an epoch, and inside one.
        last = train(ex.DataLoader(Counting(6), 2), steps=steps, checkpoint_dir=tmp_path)
    result = train(ex.DataLoader(Counting(6), 2), epochs=3, checkpoint_dir=tmp_path)
    assert result.history["loss"] == expected
    without_checkpoint = train(ex.DataLoader(Counting(6), 2), last.state, epochs=3)
    assert without_checkpoint.history["loss"] == expected[4:]


def test_fit_resumes_an_endless_generator(tmp_path):
    expected = train(np.split(np.arange(10), 5), epochs=1).history["loss"]
    threads = threading.enumerate()
    for steps in (2, 5):
        result = train(ex.DataLoader(itertools.count(), 2), steps=steps, checkpoint_dir=tmp_path)
    assert result.history["loss"] == expected
    assert not [x for x in threading.enumerate() if "prefetch" in x.name and x not in threads]


def test_fit_keeps_the_state_when_a_generator_runs_dry():
    with pytest.raises(ex.ConfigError, match="one-shot"):
        train(ex.DataLoader(iter(range(4)), 2), epochs=2)
    with pytest.raises(ex.ConfigError, match="ran dry") as caught:
        train(ex.DataLoader(iter(range(4)), 2), steps=3)
    assert caught.value.state.step == 2


def test_evaluate_counts_each_sample_of_a_stream_once():
    loader, model = ex.DataLoader(Counting(7), 3), nn.Linear(1, 1).init(jax.random.key(0))
    for _ in range(2):
        assert ex.evaluate(model, lambda _, x: {"mean": x * 1.0}, loader) == {"mean": 3.0}
