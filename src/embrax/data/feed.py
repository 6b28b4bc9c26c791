"""A run's place in any iterable of batches, over epochs."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax

from embrax.core.errors import ConfigError
from embrax.data.cursor import Position
from embrax.data.generators import rewind, states_of, used_since
from embrax.data.loader import (
    DataLoader,
    accept_any_order,
    cursor_of,
    own_copy,
    place_after,
    shares_of,
    stream_of,
)
from embrax.data.marks import are_same_samples, marks_of_batch
from embrax.data.parts import tell_epoch

END = object()


class Feed:
    """`epoch` counts this run's finished passes, and `batch` those taken of the current one.

    From `take` until `close`, whoever else reads an `ex.DataLoader` does not move it.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.loader = source if isinstance(source, DataLoader) else None
        self._cursor = None if self.loader is None else cursor_of(self.loader)
        self._stream = None if self.loader is None else stream_of(self.loader)
        self.is_one_shot = (
            self._stream.is_one_shot if self._stream else isinstance(source, Iterator)
        )
        try:
            self.length: int | None = len(source)
        except (TypeError, NotImplementedError):
            self.length = None
        self.epoch = self.batch = 0
        self._pass: Any = None
        self._ended_stream = self._holds_loader = False
        self._beginning: dict[str, Any] = {}
        self._is_restored = False

    def explains(self, step: int) -> bool:
        """Whether the source's own position says where a run is after `step` steps.

        That holds for an iterator, and for an `ex.DataLoader` that was placed, that a run left at
        this step, or that has given just so many batches.
        """
        if (cursor := self._cursor) is None:
            return self.is_one_shot
        reached = Position(*divmod(step, self.length)) if self.length else None
        return (
            cursor.is_placed
            or step == cursor.left_at
            or reached in (cursor.position, cursor.bookmark)
        )

    def leave_at(self, step: int) -> None:
        """Closes the feed, and lets a later run of that state go on in the same loader."""
        self.close()
        if self._cursor is not None:
            self._cursor.left_at = step

    @property
    def first_batch(self) -> str | None:
        """How this pass over a foreign source began, as text for a checkpoint to keep.

        Assigning it back repeats the source's shuffle, and checks that that worked.
        """
        beginning = self._beginning
        if beginning and not self.batch and not self._is_restored:
            now = states_of(self.source)
            beginning = {"generators": {x: now[x] for x in beginning["generators"] if x in now}}
        return json.dumps(beginning) if beginning else None

    @first_batch.setter
    def first_batch(self, text: str | None) -> None:
        self._beginning = json.loads(text) if text and text.startswith("{") else {}
        self._is_restored = True

    def place(self) -> dict[str, Any]:
        """Where the feed is, as JSON values. `first_batch` may be added once a batch is taken."""
        return {
            "at": [self.epoch, self.batch],
            "loader": None if self.loader is None else self.loader.state_dict(),
        }

    def first_batches(self, place: dict[str, Any], count: int) -> list[Any]:
        """Reads again what came after a `place`. A one-shot source loses nothing by it."""
        if self.is_one_shot:
            if self.loader is not None or place["at"][1]:
                return []
            head = [own_copy(x, self.source) for x in itertools.islice(self.source, count)]
            self.source = itertools.chain(head, self.source)
            return head
        other, batches = Feed(self.source), list[Any]()
        (other.epoch, other.batch), other.first_batch = place["at"], place.get("first_batch")
        if other.loader is not None:
            other.loader.load_state_dict(place["loader"])
        with contextlib.closing(other):
            while len(batches) < count:
                if (batch := other.take()) is not END:
                    batches.append(batch)
                elif other.batch:
                    other.next_epoch()
                else:
                    break
        return batches

    def accept_any_order(self) -> None:
        """Lets a resumed epoch go on even if the source cannot repeat its order."""
        self._beginning.pop("marks", None)
        if self.loader is not None:
            accept_any_order(self.loader)

    def start_at(self, epoch: int) -> None:
        """Goes to the first batch of `epoch`."""
        self._go(Position(epoch), epoch)

    def align(self, step: int) -> None:
        """Goes to where a run is after `step` steps, when no checkpoint says so."""
        cursor = self._cursor
        reached = Position(*divmod(step, self.length)) if self.length else Position()
        if cursor is None:
            self._go(reached, reached.epoch)
            return
        epoch, own = cursor.position.epoch, cursor.bookmark if step else None
        if self._stream and self.loader is not None:
            is_known = own is not None and cursor.is_placed
            reached = own if own and is_known else Position(*place_after(self.loader, step))
        # A loader that has given fewer batches than the run has had steps joined it later.
        if own is not None and (cursor.is_placed or own < reached):
            self._go(Position(min(own.epoch, reached.epoch), own.batch), own.epoch)
        else:
            self._go(reached, max(epoch, reached.epoch))

    def _go(self, position: Position, loader_epoch: int) -> None:
        self.close()
        self.epoch, self.batch = position
        self._beginning, self._ended_stream = {}, False
        if self._cursor is not None:
            self._cursor.place(Position(loader_epoch, self.batch))

    def shares(self) -> tuple[int, ...] | None:
        """Each process's rows in the batch last taken, where the loader knows them."""
        return None if self.loader is None else shares_of(self.loader, self.batch - 1)

    def take(self) -> Any:
        """The next batch, or `END` once the pass is over."""
        batch = self._take_foreign() if self._cursor is None else self._take_own()
        self.batch += batch is not END
        return own_copy(batch, self.source)

    def _take_own(self) -> Any:
        cursor = self._cursor
        assert cursor is not None
        # A one-shot stream ends quietly, so that the run is saved before it is refused.
        if (self.batch and self.is_at_end) or (self.is_one_shot and self._ended_stream):
            return END
        epoch, cursor.is_held, self._holds_loader = cursor.position.epoch, False, True
        if self._pass is None:
            cursor.place(Position(epoch, self.batch))
            self._pass = iter(self.source)
        batch = next(self._pass, END)
        cursor.advance(cursor.position)
        cursor.is_held = True
        self._ended_stream = self._stream is not None and cursor.position.epoch > epoch
        return batch

    def _take_foreign(self) -> Any:
        if self._pass is not None:
            return next(self._pass, END)
        source, known = self.source, self._beginning
        tell_epoch(source, self.epoch)
        # A checkpoint holds the generators and the first batch of process 0 only.
        if known and (self.batch or self._is_restored) and jax.process_count() == 1:
            rewind(source, known["generators"])
        is_fixed = isinstance(source, list | tuple)
        states = {} if is_fixed else states_of(source)
        self._pass, self._is_restored = iter(source), False
        batch = next(self._pass, END)
        is_same_order = True
        if not is_fixed and batch is not END:
            marks = marks_of_batch(batch)
            if self.batch and "marks" in known and not jax.process_index():
                is_same_order = are_same_samples(marks, known["marks"])
            self._beginning = {"generators": used_since(source, states), "marks": marks}
        for _ in range(self.batch):
            if batch is END:
                raise ConfigError(
                    f"The run stopped {self.batch} batches into an epoch, but the loader now has "
                    "fewer. Resume with the same data."
                )
            batch = next(self._pass, END)
        if not is_same_order and batch is not END:
            raise ConfigError(
                f"The run stopped {self.batch} batches into an epoch, but that epoch now "
                "starts with other samples, so its rest would repeat some and miss others. "
                "Use ex.DataLoader, or a loader whose order depends on set_epoch alone. To go "
                'on all the same, pass resume="anyway".'
            )
        return batch

    @property
    def is_at_end(self) -> bool:
        """Whether the pass is known to be over. Only our own loader is trusted to say so."""
        if self._stream:
            return self._ended_stream and self.batch > 0
        return self.loader is not None and self.batch == self.length

    def next_epoch(self) -> None:
        self._close_pass()
        self.epoch, self.batch = self.epoch + 1, 0
        if self._cursor is not None and (position := self._cursor.position).batch:
            self._cursor.advance(Position(position.epoch + 1))

    def close(self) -> None:
        """Ends the pass. A later `take` goes on from the same place."""
        self._close_pass()
        if self._cursor is not None and self._holds_loader:
            self._cursor.is_held = self._holds_loader = False

    def _close_pass(self) -> None:
        if not isinstance(self.source, Iterator) and hasattr(self._pass, "close"):
            self._pass.close()
        self._pass = None
