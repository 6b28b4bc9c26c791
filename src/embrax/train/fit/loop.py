"""The owner of a run: the order of its steps, reports, validations and checkpoints."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from embrax.core.errors import ConfigError, EmbraxError, NonFiniteError, warn
from embrax.core.processes import exchange
from embrax.data.feed import END, Feed
from embrax.data.loader import is_padding
from embrax.train.fit.callbacks.base import hand_back, peek, take_for_step
from embrax.train.fit.journal import Journal
from embrax.train.fit.outcome import take_step
from embrax.train.fit.saving import Checkpoints
from embrax.train.fit.signals import Signals
from embrax.train.fit.validation import Validate
from embrax.train.health import HAS_STATE, Supervision
from embrax.train.states import first_non_finite, last_good, states_of

_MANY_PROGRAMS, _MANY_WITH_PADDING = 5, 17
_POLL_SECONDS, _LONG_VALIDATION_SECONDS = 5, 10


@dataclasses.dataclass
class Loop:
    train_step: Callable[..., Any]
    extra: tuple[Any, ...]
    feed: Feed
    validate: Validate | None
    journal: Journal
    checkpoints: Checkpoints | None
    has_peers: bool
    """Whether other processes take the same steps, so that all must stop and save together."""

    def __post_init__(self) -> None:
        self.run, self.settings, self.signals = self.journal.run, self.journal.settings, Signals()
        self._first_step, self._owes_checkpoint, self._must_stop = self.run.step, False, False
        self._next_poll, self._polled, self._validation_seconds = 0, (0.0, -1), math.inf
        is_padded, self._is_finite = is_padding(self.feed.loader), True
        self._many_programs: float = _MANY_WITH_PADDING if is_padded else _MANY_PROGRAMS

    def is_done(self) -> bool:
        if self.settings.steps is not None:
            return self.run.step >= self.settings.steps
        return self.feed.epoch >= (self.settings.epochs or 0)

    def train(self, is_resumed: bool) -> str:
        """Runs to the end or to a signal, and gives the `stop_reason`."""
        run, feed, settings, first = self.run, self.feed, self.settings, self._first_step
        owed = self.journal.memory.owed_reviews
        self._review()
        while not (self.is_done() or run.should_stop or self._is_signalled()):
            run.epoch, batch = feed.epoch, END
            with self._saving_on_failure():
                batch = feed.take()
            if self._must_stop:
                break
            if batch is END and not feed.batch:
                if run.step == first and not (feed.is_one_shot and first):
                    warn("The loader is empty, so fit took no step.")
                    return "empty"
                self._save(is_last=True)
                raise ConfigError(
                    f"The loader ran dry after step {run.step}: a new pass over it is empty, as "
                    "with a one-shot iterator. Pass something that can be iterated again, such as "
                    "an ex.DataLoader over a list."
                )
            if batch is not END:
                self._step(batch)
                self._owes_checkpoint |= self._is_multiple(settings.checkpoint_every)
                owed += [False] * self._is_multiple(settings.validate_every)
            if batch is END or feed.is_at_end:
                feed.next_epoch()
                self._owes_checkpoint |= settings.checkpoint_every is None
                owed.append(True)
            self._review()
            # Where the run or a foreign loader's epoch is about to end, that review comes first.
            is_last = batch is not END and feed.batch == feed.length
            if self._owes_checkpoint and not (is_last or self.is_done() or run.should_stop):
                self._save()
            if self._is_multiple(settings.log_every) or run.step == first + 1:
                self.journal.report()
                if self.checkpoints:
                    self.checkpoints.folder.check(waits=False)
        if self.has_peers:
            numbers = exchange("ending the training", self.signals.number, step_count=run.step)
            self.signals.number = max(numbers)
        self.journal.report()
        if run.step > first or is_resumed:
            if not self.signals.number:
                owed += [feed.batch > 0 and feed.batch == feed.length, False]
                self._owes_checkpoint = True
                self._review()
            self._save(is_last=True)
        if run.step > first and self.checkpoints is None:
            self._require_finite()
        return "finished" if self.is_done() else "stopped"

    def _is_multiple(self, every: int | None) -> bool:
        return every is not None and self.run.step % every == 0

    def _step(self, batch: Any) -> None:
        run, journal = self.run, self.journal
        recorder = self.checkpoints and self.checkpoints.first_steps
        shares = self.feed.shares() if self.has_peers and run.step > self._first_step else None
        is_recorded = recorder and recorder.before_step(peek(run), batch, self.feed)
        supervision = Supervision(batch, shares, self.settings.max_skipped)
        states, outcome = take_step(self.train_step, take_for_step(run), self.extra, supervision)
        hand_back(run, states)
        run.step += 1
        journal.pending.append(outcome)
        if recorder and is_recorded:
            recorder.after_step(states, outcome)
        if any(state.has_failed(waits=False) for state in states_of(states).values()):
            journal.report()
        journal.progress.advance(outcome.rows)
        for callback in journal.callbacks:
            try:
                callback.on_step(run)
            except KeyboardInterrupt as error:
                self.signals.note_interrupt(error)
        batches: Any = getattr(self.train_step, "traces", ())
        if len(batches) >= self._many_programs and batches[-1] != batches[-2]:
            self._many_programs = math.inf
            warn(
                f"The train step keeps recompiling, as the batch changes, last from {batches[-2]} "
                f"to {batches[-1]}. Pad to a few fixed shapes, as ex.DataLoader(..., pad=...) does."
            )

    def _review(self) -> None:
        """Validates, and ends the epoch, as far as those are owed."""
        journal, owed = self.journal, self.journal.memory.owed_reviews
        while owed and not self._must_stop:
            if journal.wants_review(owed[0]):
                journal.report()
                validates = self.validate and journal.is_ranked(owed[0])
                # A validation that runs out of memory or time ends the process with no warning.
                is_risky = validates and self._validation_seconds > _LONG_VALIDATION_SECONDS
                if is_risky and (self._owes_checkpoint or self.has_peers):
                    self._save(is_last=True, is_final=False)
                with self._saving_on_failure():
                    validated = self._validated() if validates else None
                    self._owes_checkpoint |= journal.review(owed[0], validated)
            if not self._must_stop:
                owed.pop(0)

    def _validated(self) -> dict[str, float]:
        assert self.validate is not None
        models = {
            k: x for each in self.journal.callbacks for k, x in each.models_to_validate().items()
        }
        start, may_stop = time.monotonic(), not self.has_peers
        with self.signals.interrupting(may_stop):
            if may_stop and self.signals.number:
                raise KeyboardInterrupt
            results = self.validate(peek(self.run), models, self.run.step)
        self._validation_seconds = max(exchange("ending a validation", time.monotonic() - start))
        return results

    @contextlib.contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Surrounds the user's code between steps. One process cannot save without its peers."""
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            if self.has_peers:
                raise
            if isinstance(error, Exception):
                if self.run.step > self._first_step:
                    self._save(is_last=True, is_final=not self.journal.memory.owed_reviews)
                raise
            self.signals.note_interrupt(error)
            self._must_stop = True

    def _save(self, is_last: bool = False, is_final: bool = True) -> None:
        """Starts a checkpoint. After a bad step that waits for a good one, unless it `is_last`."""
        if (checkpoints := self.checkpoints) is None:
            return
        if not checkpoints.is_up_to_date:
            self.journal.report()
            if self.journal.is_after_bad_step and not is_last:
                return
            self._require_finite()
            checkpoints.save(is_final and not self.journal.memory.owed_reviews)
        self._owes_checkpoint = not is_final
        if is_last:
            checkpoints.folder.check(waits=True)

    def _is_signalled(self) -> bool:
        """With peers it asks them all, and agrees to ask again within a few seconds."""
        step, every, (then, at) = self.run.step, self.settings.log_every, self._polled
        if not self.has_peers or step < self._next_poll:
            return bool(self.signals.number) and not self.has_peers
        self.journal.report()
        self._polled = time.monotonic(), step
        pace = (self._polled[0] - then) / max(step - at, 1)
        gap = max(1, min(int(_POLL_SECONDS / max(pace, 1e-6)), every - step % every))
        answers = exchange("asking whether to stop", [self.signals.number, gap if at >= 0 else 1])
        self._next_poll = step + min(gap for _, gap in answers)
        return any(number for number, _ in answers)

    def _require_finite(self) -> None:
        """A step tries its update on one weight only, so another may have gone wrong."""
        if path := first_non_finite(peek(self.run)):
            self._is_finite = False
            raise NonFiniteError(
                f"By step {self.run.step} the optimiser has made {path} non-finite, from finite "
                "gradients. Check its schedule and settings."
            )

    def add_what_is_left(self, error: BaseException) -> None:
        """Gives whatever ends the run its last good states, and names its last checkpoint."""
        state = last_good(peek(self.run)) if self._is_finite else None
        if isinstance(error, EmbraxError) or not hasattr(error, "state"):
            error.state = state  # type: ignore[attr-defined]
        notes = [] if state is None else [HAS_STATE]
        if self.checkpoints:
            if not self.has_peers:
                with contextlib.suppress(Exception):  # The first error is the one to report.
                    self.checkpoints.folder.check(waits=True)
            if path := self.checkpoints.folder.last_good:
                notes.append(f"Of the checkpoints, the last good one is {path}.")
        if isinstance(error, EmbraxError) and len(error.args) == 1:
            error.args = (" ".join([str(error).removesuffix(f" {HAS_STATE}"), *notes]),)
        elif notes:
            error.add_note(" ".join(notes))
