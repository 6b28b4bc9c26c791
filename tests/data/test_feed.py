import itertools

import numpy as np
import pytest
from hypothesis import given, strategies as st

import embrax as ex
from embrax.data.feed import END, Feed
from embrax.data.loader import aside
from embrax.data.order import Shuffled

EXPECTED = [x for epoch in range(9) for x in Shuffled(12, 0, epoch)(0, 12).reshape(4, 3).tolist()]


def shuffled():
    return ex.DataLoader(np.arange(12), 3, shuffle=True)


def take(feed, count):
    taken = []
    while len(taken) < count:
        if (batch := feed.take()) is not END:
            taken.append(batch)
        if batch is END or feed.is_at_end:
            feed.next_epoch()
    return [batch["id"].tolist() if isinstance(batch, dict) else batch.tolist() for batch in taken]


def resumed(feed, source):
    fresh = Feed(source)
    if feed.loader is not None:
        source.load_state_dict(feed.loader.state_dict())
    fresh.epoch, fresh.batch, fresh.first_batch = feed.epoch, feed.batch, feed.first_batch
    return fresh


@given(st.lists(st.sampled_from(["close", "peek", "read", "evaluate", "resume", "fit"])))
def test_nothing_between_two_batches_changes_the_run(events):
    feed, taken = Feed(shuffled()), []
    next(iter(feed.loader))
    for event in events[:30]:
        taken += take(feed, 1)
        if event == "close":
            feed.close()
        elif event == "peek":
            next(iter(feed.loader))
        elif event == "read":
            assert len(list(feed.loader)) == 4
        elif event == "evaluate":
            with aside(feed.loader):
                assert len(list(feed.loader)) == 4
        elif event == "resume":
            feed = resumed(feed, shuffled())
        else:
            feed.close()
            feed = Feed(feed.loader)
            feed.align(len(taken))
    taken += take(feed, 5)
    assert taken == EXPECTED[: len(taken)]


def test_a_loader_explains_a_step_if_it_was_placed_or_gave_so_many_batches():
    def explained(use):
        use(loader := shuffled())
        return [step for step in range(1, 7) if Feed(loader).explains(step)]

    assert explained(len) == []
    assert explained(list) == [4]
    assert explained(lambda x: list(itertools.islice(x, 2))) == [2]
    assert explained(lambda x: Feed(x).leave_at(6)) == [6]
    assert explained(lambda x: x.load_state_dict(x.state_dict())) == [1, 2, 3, 4, 5, 6]
    assert (Feed([1]).explains(1), Feed(iter([1])).explains(1)) == (False, True)


def test_a_run_that_joined_a_loader_late_goes_on_from_the_loader_s_own_place():
    feed = Feed(shuffled())
    feed.start_at(1)
    assert take(feed, 2) == EXPECTED[4:6]
    feed.close()
    feed = Feed(feed.loader)
    feed.align(101)
    assert (feed.epoch, feed.batch, take(feed, 3)) == (1, 2, EXPECTED[6:9])


class Foreign:
    """Batches with noise that cannot be repeated, in an order that `shuffle` gives."""

    def __init__(self, shuffle):
        self.shuffle = shuffle

    def __iter__(self):
        for ids in self.shuffle(np.arange(24)).reshape(3, 8):
            yield {"id": ids, "x": np.random.default_rng().random(8), "mask": np.ones(8)}


@pytest.mark.parametrize("stop", [1, 4])
@pytest.mark.parametrize("shuffle", [np.random.permutation, np.flip])
def test_a_foreign_loader_resumes_to_the_unbroken_order(shuffle, stop):
    np.random.seed(0)
    expected = [batch["id"].tolist() for _ in range(3) for batch in Foreign(shuffle)]
    np.random.seed(0)
    head = take(feed := Feed(Foreign(shuffle)), stop)
    fresh = resumed(feed, Foreign(shuffle))
    np.random.seed(1)
    assert head + take(fresh, 9 - stop) == expected


def test_a_foreign_loader_that_cannot_repeat_its_order_is_refused_inside_an_epoch():
    source = Foreign(lambda ids: np.random.default_rng().permutation(ids))
    take(feed := Feed(source), 1)
    with pytest.raises(ex.ConfigError, match="starts with other samples"):
        resumed(feed, source).take()
    (lenient := resumed(feed, source)).accept_any_order()
    assert len(take(lenient, 2)) == 2


def test_a_foreign_loader_that_has_shrunk_is_refused():
    take(feed := Feed([np.ones(1)] * 3), 2)
    with pytest.raises(ex.ConfigError, match="now has fewer"):
        resumed(feed, [np.ones(1)]).take()
