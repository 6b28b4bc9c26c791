"""The order of the steps, reports, validations and checkpoints in one call of `fit`."""

import collections
import dataclasses
import time
from typing import Any

from embrax.core.errors import ConfigError, NonFiniteError, warn
from embrax.core.processes import exchange
from embrax.data.feed import END, Feed
from embrax.data.loader import is_padding
from embrax.train.loop.journal import Journal
from embrax.train.loop.keeper import Keeper
from embrax.train.loop.run import hand_back, peek, take_for_step
from embrax.train.state.trees import first_spoiled

_MANY_COMPILATIONS, _MANY_WITH_PADDING = 4, 16
_KEPT_BATCHES = 8
_POLL_SECONDS = 5


@dataclasses.dataclass
class Loop:
    journal: Journal
    feed: Feed
    keeper: Keeper | None
    has_peers: bool

    def __post_init__(self) -> None:
        self.run, self.settings = self.journal.run, self.journal.settings
        self._last_batch: Any = None
        self._kept: collections.deque[tuple[int, Any]] = collections.deque(maxlen=_KEPT_BATCHES)
        self._is_interrupted = self._warned = self._owes_checkpoint = False
        self._next_poll, self._polled = 0, (0.0, -1)
        is_padded = is_padding(self.feed.loader)
        self._compilations = _MANY_WITH_PADDING if is_padded else _MANY_COMPILATIONS

    def train(self, signals: list[int], is_resumed: bool) -> str:
        """Runs to the end, and says why that came."""
        run, feed, settings, first = self.run, self.feed, self.settings, self.run.step
        while not (self._is_done() or run.should_stop or self._is_interrupted):
            run.epoch = feed.epoch
            try:
                batch = feed.take()
            except KeyboardInterrupt:
                if self.has_peers or signals:
                    raise
                self._is_interrupted = True
                break
            if batch is END and not feed.batch:
                if run.step == first and not (feed.is_one_shot and first):
                    warn("The loader is empty, so fit took no step.")
                    return "empty"
                self._save(is_last=True)
                raise self._ran_dry()
            is_due = self._owes_checkpoint
            if batch is not END:
                self._step(batch, is_first=run.step == first)
                is_due |= self._is_multiple(settings.checkpoint_every)
                is_due |= self._is_multiple(settings.validate_every) and self._review(False)
            if batch is END or feed.is_at_end:
                feed.next_epoch()
                is_due |= self._review(ends_epoch=True) or settings.checkpoint_every is None
            if is_due and self._will_review_again(batch):
                self._owes_checkpoint = True
            elif is_due:
                self._save()
            if self._is_multiple(settings.log_every) or run.step == first + 1:
                self._report()
                self._check_writes()
            if self.has_peers and run.step >= self._next_poll:
                self._poll(bool(signals))
            self._is_interrupted |= bool(signals) and not self.has_peers
        if self.has_peers:
            exchange("ending the training", step_count=run.step)
        self._report()
        if run.step > first or is_resumed:
            if self._is_done() or not self._is_interrupted:
                self._review(ends_epoch=feed.batch > 0 and feed.batch == feed.length)
                self._review(ends_epoch=False)
            self._save(is_last=True)
        if run.step > first and self.keeper is None:
            self._require_finite()
        if self._is_done():
            return "finished"
        return "interrupted" if self._is_interrupted else "stopped"

    def _will_review_again(self, batch: Any) -> bool:
        """Whether the run, or a foreign loader's epoch, is about to end without another step."""
        is_last = batch is not END and self.feed.batch == self.feed.length
        return is_last or self._is_done() or self.run.should_stop

    def _is_multiple(self, every: int | None) -> bool:
        return every is not None and self.run.step % every == 0

    def _is_done(self) -> bool:
        if self.settings.steps is not None:
            return self.run.step >= self.settings.steps
        return self.feed.epoch >= (self.settings.epochs or 0)

    def _step(self, batch: Any, is_first: bool) -> None:
        run, journal = self.run, self.journal
        shares = self.feed.shares() if self.has_peers and not is_first else None
        states, metrics, rows = journal.driver.step(take_for_step(run), batch, shares)
        hand_back(run, states)
        run.step += 1
        journal.pending.append((metrics, rows))
        self._last_batch = batch
        if run.step % self.settings.max_skipped == 0:  # Every run of bad steps has one of these.
            self._kept.append((run.step, batch))
        journal.progress.advance(rows)
        for callback in journal.callbacks:
            callback.on_step(run)
        if not self._warned and (cause := journal.driver.recompile_cause(self._compilations)):
            self._warned = True
            warn(f"The train step keeps recompiling: {cause}")

    def _report(self) -> None:
        if bad := self.journal.report():
            raise self._not_finite(bad)

    def _review(self, ends_epoch: bool) -> bool:
        if not self.journal.wants_review(ends_epoch):
            return False
        self._report()
        return self.journal.review(ends_epoch)

    def _save(self, is_last: bool = False) -> None:
        """Starts a checkpoint. After a bad step that waits for a good one, or for the end."""
        if self.keeper is None:
            return
        if not self.keeper.is_up_to_date:
            self._report()
            self._owes_checkpoint = bool(self.journal.skipped_in_a_row) and not is_last
            if not self._owes_checkpoint:
                self._require_finite()
                self.keeper.save()
        if is_last:
            self._check_writes(waits=True)

    def _check_writes(self, waits: bool = False) -> None:
        if self.keeper is not None:
            with self.keeper.writing():
                self.keeper.folder.wait() if waits else self.keeper.folder.check()

    def _last_good(self) -> Any:
        self._check_writes(waits=True)
        return self.keeper and self.keeper.last_good()

    def _poll(self, is_signalled: bool) -> None:
        """Asks whether any process is to stop, and agrees to ask again within a few seconds."""
        self._report()
        step, every, (then, at) = self.run.step, self.settings.log_every, self._polled
        self._polled = time.monotonic(), step
        pace = (self._polled[0] - then) / max(step - at, 1)
        gap = max(1, min(int(_POLL_SECONDS / max(pace, 1e-6)), every - step % every))
        answers = exchange("asking whether to stop", [is_signalled, gap if at >= 0 else 1])
        self._is_interrupted = any(stops for stops, _ in answers)
        self._next_poll = step + min(gap for _, gap in answers)

    def _require_finite(self) -> None:
        """A step tries its update on one weight only, so another may have gone wrong."""
        if path := first_spoiled(peek(self.run)):
            raise NonFiniteError(
                f"By step {self.run.step} the optimiser has made {path} non-finite, from finite "
                "gradients. Check its schedule and settings. The last good checkpoint is "
                f"{self._last_good() or 'none'}."
            )

    def _ran_dry(self) -> ConfigError:
        error = ConfigError(
            f"The loader ran dry after step {self.run.step}: a new pass over it is empty, as with "
            "a one-shot iterator. Pass something that can be iterated again, such as an "
            "ex.DataLoader over a list. The state so far is this error's .state."
        )
        error.state = self.run.state  # type: ignore[attr-defined]
        return error

    def _not_finite(self, bad: range) -> NonFiniteError:
        batch = next((batch for step, batch in self._kept if step in bad), self._last_batch)
        cause = self.journal.driver.non_finite_cause(self.run.state, batch)
        kept = "The last good state is this error's .state"
        if file := self._last_good():
            kept += f", and the last good checkpoint is {file}"
        error = NonFiniteError(
            f"Training stopped at step {self.run.step}: the loss or gradient was non-finite for "
            f"{len(bad)} steps in a row, since step {bad[0]}. {cause} Check the data, or lower "
            f"the learning rate. {kept}."
        )
        error.state = self.run.state  # type: ignore[attr-defined]
        return error
