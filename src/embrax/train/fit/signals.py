"""Turning Ctrl-C and SIGTERM into a request to stop between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


class Signals:
    """`number` is that of the first signal, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self) -> None:
        self.number, self._is_repeated, self._interrupts = 0, False, False

    def _note(self, number: int, frame: Any) -> None:
        self._is_repeated |= number == self.number == signal.SIGINT
        interrupts, self._interrupts = self._interrupts, False
        self.number = self.number or number
        if self._is_repeated or interrupts:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def interrupting(self, at_once: bool) -> Iterator[None]:
        """If `at_once`, a signal ends the block with a `KeyboardInterrupt`."""
        self._interrupts = at_once
        try:
            yield
        finally:
            self._interrupts = False

    def note_interrupt(self, error: KeyboardInterrupt) -> None:
        """Takes one that was raised, as by a callback, for a first Ctrl-C."""
        if self._is_repeated:
            raise error
        self.number = self.number or signal.SIGINT

    def error(self) -> BaseException:
        return (
            KeyboardInterrupt() if self.number == signal.SIGINT else SystemExit(128 + self.number)
        )
