"""Telling a run's loss from another, by taking its first steps again."""

import importlib.metadata
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from embrax.core.forward.closed_over import ClosedOver
from embrax.core.processes import exchange
from embrax.data.feed import Feed
from embrax.data.identity import checksum_of
from embrax.train.fit.outcome import Outcome, take_step
from embrax.train.health import Supervision
from embrax.train.states import copy_states

STEPS = 2
"""The second step's loss shows the first one's gradient."""
LOSS = "the loss (its value on the first batches)"


def _losses(outcome: Outcome) -> dict[str, float]:
    return {name: x for name, x in outcome.read()[0].items() if name.endswith("loss")}


def _checksums(batch: Any) -> list[int]:
    return exchange("checking a run's first batches", checksum_of(batch))


class FirstSteps:
    """A record of where a run began in its loader, and of its first batches and losses.

    `layout` names the devices if their count changes those losses, and is otherwise empty.
    """

    def __init__(
        self,
        train_step: Callable[..., Any],
        watched: Any,
        extra: Any,
        max_skipped: int | None,
        layout: str,
        is_half: bool,
    ) -> None:
        self._step, self._extra, self._max_skipped, self._is_half = (
            train_step,
            extra,
            max_skipped,
            is_half,
        )
        self._closed_over, self._expected = ClosedOver([watched]), None
        # A copy of the source that was never installed has no version.
        own_version = [x.version for x in importlib.metadata.distributions(name="embrax")][:1]
        self._setting = {
            "layout": [layout, jax.process_count()],
            "platform": jax.default_backend(),
            "software": [jax.__version__, *own_version],
        }
        self.record: dict[str, Any] | None = None

    def begin(self, states: Any, feed: Feed) -> None:
        self._expected = states
        self.record = self._setting | {"place": feed.place(), "batches": [], "losses": []}

    def before_step(self, states: Any, batch: Any, feed: Feed) -> bool:
        """Whether this step is to be recorded. One that a callback has prepared is not."""
        is_due, self._expected = states is self._expected and self.current() is not None, None
        if is_due and self.record:
            self.record["place"].setdefault("first_batch", feed.first_batch)
            self.record["batches"].append(_checksums(batch))
        return is_due

    def after_step(self, states: Any, outcome: Outcome) -> None:
        assert self.record is not None
        self.record["losses"].append(_losses(outcome))
        self._expected = states if len(self.record["losses"]) < STEPS else None

    def current(self) -> dict[str, Any] | None:
        """The record, unless the run changes what its loss reads, so that no replay could match."""
        if self._closed_over.changed():
            self.record = None
        return self.record

    def _again(self, states: Any, batches: list[Any]) -> dict[str, Any]:
        states, losses = copy_states(states), []
        for batch in batches:
            states, outcome = take_step(
                self._step, states, self._extra, Supervision(batch, None, self._max_skipped)
            )
            losses.append(_losses(outcome))
        return {"batches": list(map(_checksums, batches)), "losses": losses}

    def _agree(self, now: dict[str, Any], then: dict[str, Any]) -> bool:
        tolerance = 2e-5 if now["software"] == then["software"] else 5e-4
        tolerance *= 100 if self._is_half or now["platform"] != then["platform"] else 1
        steps = zip(now["losses"], then["losses"], strict=True)
        pairs = np.reshape(
            [(x[name], y[name]) for x, y in steps for name in x.keys() & y.keys()], (-1, 2)
        )
        return bool(
            np.allclose(pairs[:, 0], pairs[:, 1], tolerance, tolerance / 100, equal_nan=True)
        )

    def compare(self, saved: dict[str, Any], states: Any, feed: Feed) -> dict[str, str]:
        """Replays the `saved` steps from `states`, which makes a new record, and says what differs.

        What two replays do not agree on is left to chance, and so is no difference.
        """
        self.record, count = saved, len(saved["losses"])
        if not count or saved["layout"] != self._setting["layout"]:
            return {}

        def replay() -> dict[str, Any]:
            return (
                saved
                | self._setting
                | self._again(states, feed.first_batches(saved["place"], count))
            )

        now = replay()
        self.record = now if now["losses"] else saved
        if now["batches"] != saved["batches"]:
            is_certain = not feed.is_one_shot and replay()["batches"] == now["batches"]
            return (
                {"the training data": "the training data (its first batches)"} if is_certain else {}
            )
        return {LOSS: LOSS} if not self._agree(now, saved) and self._agree(replay(), now) else {}
