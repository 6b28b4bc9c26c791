"""Where a loader stands, and where its next pass begins."""

from typing import Any, NamedTuple

from embrax.data.sampler import note_pass, was_given_epoch


class Position(NamedTuple):
    epoch: int = 0
    batch: int = 0


class Cursor:
    """Each pass is a new epoch, unless the cursor was placed. A sampler's epoch follows it."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler if hasattr(sampler, "set_epoch") else None
        self._position = Position()
        self._start = 0
        """The batch at which this epoch's pass begins, or began."""
        self.moves = 0
        """How often it was placed. A pass that began before the last time no longer moves it."""
        self.skips = 0
        """How many epochs were left early since it was placed."""
        self.is_placed = False
        """Whether it was placed, and has at most been peeked at since."""
        self.bookmark: Position | None = None
        """Where it was last placed or left, peeks aside."""
        self.left_at: int | None = None
        """The step count of the run that last read it."""
        self.is_held = False
        """Whether passes are whole, and leave it where it is."""

    @property
    def position(self) -> Position:
        """What follows the last batch that was handed out."""
        # PyTorch's habit is to call set_epoch on the sampler, not on the loader.
        epoch = getattr(self._sampler, "epoch", None)
        if isinstance(epoch, int) and epoch != self._position.epoch:
            self.place(Position(epoch))
        return self._position

    def place(self, position: Position) -> None:
        self._go(position)
        self._start, self.bookmark, self.is_placed = position.batch, position, True
        self.moves, self.skips = self.moves + 1, 0

    def set_epoch(self, epoch: int) -> None:
        self.place(Position(epoch, self._start if epoch == self.position.epoch else 0))

    def begin_pass(self) -> Position:
        epoch, batch = self.position
        if batch > self._start:  # The last pass was left early.
            stays = self.is_placed or was_given_epoch(self._sampler)
            self._go(Position(epoch, self._start) if stays else Position(epoch + 1))
            self._start, self.is_placed = self._position.batch, False
            self.skips += not stays
        note_pass(self._sampler)
        return self._position

    def advance(self, position: Position, *, is_peek: bool = False) -> None:
        self._go(position)
        if not position.batch:
            self._start = 0
        if not is_peek:
            self.bookmark, self.is_placed = position, False

    def _go(self, position: Position) -> None:
        known = getattr(self._sampler, "epoch", self._position.epoch)
        if self._sampler is not None and position.epoch != known:
            self._sampler.set_epoch(position.epoch)
        self._position = position
