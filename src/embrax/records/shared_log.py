"""A file of lines that several writers share, and from which each can take back its own."""

import secrets
import zlib
from pathlib import Path

from embrax.records.atomic import locked, replacing


class SharedLog:
    """The `ledger` has the place, length and checksum of each line that this writer appended.

    Between them stand its marks, which are random words. Without a ledger nothing is taken back.
    """

    def __init__(self, path: Path, ledger: Path | None) -> None:
        self._path, self._ledger = path, ledger

    def _note(self, entry: str) -> None:
        if self._ledger is not None:
            with open(self._ledger, "a") as file:
                file.write(f"\n{entry}")

    def append(self, line: bytes) -> None:
        with locked(self._path, waits=True), open(self._path, "ab") as file:
            if self._ledger is not None:
                self._note(f"{file.tell()} {len(line)} {zlib.crc32(line)}")
            file.write(line)

    def mark(self) -> str:
        """A word by which `go_back_to` finds this moment."""
        self._note(mark := f"mark-{secrets.token_hex(8)}")
        return mark

    def go_back_to(self, mark: str | None) -> None:
        """Removes this writer's lines since `mark`. With `None`, all, if it never made a mark."""
        open(self._path, "ab").close()
        if self._ledger is None or not self._ledger.exists():
            return
        text = self._ledger.read_text()
        is_known = mark in text if mark else mark is None and "mark" not in text
        kept = text.partition(mark)[0] + mark if is_known and mark else ""
        entries = map(str.split, text[len(kept) :].splitlines() if is_known else ())
        if places := [list(map(int, x)) for x in entries if len(x) == 3]:
            self._remove(places)
        with replacing(self._ledger) as file:
            file.write(kept.encode())

    def _remove(self, places: list[list[int]]) -> None:
        with locked(self._path, waits=True):
            data, others, end = self._path.read_bytes(), [], 0
            for start, length, checksum in sorted(places):
                if start >= end and zlib.crc32(data[start : start + length]) == checksum:
                    others.append(data[end:start])
                    end = start + length
            if data.startswith(rest := b"".join([*others, data[end:]])):
                with open(self._path, "r+b") as file:  # Whoever has it open can go on with it.
                    file.truncate(len(rest))
            else:
                with replacing(self._path) as new:
                    new.write(rest)
