"""Writing and reading safetensors files, one tensor at a time and with checksums.

The safetensors package wants every array at once to write, and reads through a file mapping,
which doubles peak memory and crashes if the file shrinks. So the bytes are moved here.
"""

import contextlib
import itertools
import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, BinaryIO

import jax
import numpy as np

from embrax.core.errors import ConfigError, RecordError
from embrax.core.processes import on_first_process, to_host
from embrax.records.atomic import PathLike, as_path, replacing
from embrax.records.formats import safetensors_header as header
from embrax.records.formats.safetensors_header import Entry
from embrax.records.formats.sniff import sniff
from embrax.records.source import BLOCK_BYTES, HostArray, Source, aligned_empty, row_slices

CLASSES_KEY = "embrax.classes"
SETTINGS_KEY = "embrax.settings"
SAVE_KEY = "embrax.save"
"""The id of the save that wrote a file as one of several."""
SAVE_FIELD = "embrax_save"
"""Holds that id in a JSON file."""
RUN_KEY = "embrax.run"
"""Marks a training checkpoint, whose model's tensors have names that start with `MODEL_PREFIX`."""
MODEL_PREFIX = "model."


def write_tensors(path: PathLike, tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    """Writes a file atomically, from this process alone."""
    entries = _lay_out(tensors, metadata)
    _write(path, entries, (np.asarray(tensors[name]) for name in _data_order(entries)), metadata)


def write_together(
    path: PathLike,
    tensors: Mapping[str, Any],
    metadata: Mapping[str, str],
    stored_as: Mapping[str, jax.ShapeDtypeStruct] | None = None,
    convert: Callable[[str, HostArray], HostArray] = lambda name, array: array,
) -> None:
    """`write_tensors` for every process to call: all help to gather, and the first one writes.

    `convert(name, array)` gives each tensor the shape and dtype that `stored_as` has for it.
    """
    entries = _lay_out(stored_as or tensors, metadata)
    gathered = ((name, to_host(tensors[name])) for name in _data_order(entries))

    def finish_gathering() -> None:
        if jax.process_count() > 1:
            for _ in gathered:
                pass

    def write() -> None:
        try:
            _write(path, entries, itertools.starmap(convert, gathered), metadata)
        finally:
            finish_gathering()  # The others would wait for ever in their next gather.

    if jax.process_index():
        finish_gathering()
    on_first_process("save", write)


def _lay_out(tensors: Mapping[str, Any], metadata: Mapping[str, str]) -> dict[str, Entry]:
    for key, value in metadata.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise ConfigError(f"Metadata maps strings to strings, but got {key!r}: {value!r}.")
    entries = {}
    for name, array in tensors.items():
        dtype = array.dtype
        if isinstance(dtype, np.dtype) and not dtype.isnative:
            dtype = dtype.newbyteorder()
        if not isinstance(name, str) or name == "__metadata__":
            raise RecordError(f"A safetensors file cannot hold a tensor named {name!r}. Rename it.")
        if dtype not in header.CODES:
            raise RecordError(
                f"{name} has the dtype {dtype}, which a safetensors file cannot hold. Convert it "
                "first (a random key with jax.random.key_data)."
            )
        entries[name] = Entry(dtype, tuple(map(int, array.shape)), 0)
    position = 0
    for name in _data_order(entries):
        entries[name] = entries[name]._replace(start=position)
        position = entries[name].end
    return entries


def _data_order(entries: Mapping[str, Entry]) -> list[str]:
    """Wide dtypes come first, which keeps every tensor aligned for readers that map the file."""
    return sorted(entries, key=lambda name: -entries[name].dtype.itemsize)


def _bytes_of(array: HostArray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _write(
    path: PathLike,
    entries: dict[str, Entry],
    arrays: Iterator[HostArray],
    metadata: Mapping[str, str],
) -> None:
    with replacing(path) as file:
        file.seek(len(header.encode(entries, metadata)))
        for name in _data_order(entries):
            entry = entries[name]
            data = _bytes_of(np.asarray(next(arrays), entry.dtype, order="C").reshape(entry.shape))
            entries[name] = entry._replace(checksum=zlib.crc32(data))
            file.write(data)
            del data
        file.seek(0)
        file.write(header.encode(entries, metadata))


class TensorFile(Source):
    """A safetensors file. Once its stream is closed, it opens the file anew for each tensor."""

    is_thread_safe = True

    def __init__(self, stream: BinaryIO, label: str) -> None:
        self._stream, self._lock, self.label = stream, threading.Lock(), label
        self._status = os.fstat(stream.fileno())
        size = self._status.st_size
        self._entries, self.metadata, self._data_start = header.decode(stream, size, label)
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}
        self.dtypes = {name: entry.dtype for name, entry in self._entries.items()}
        self.unreadable = {name: x.unreadable for name, x in self._entries.items() if x.unreadable}
        try:
            self.classes = dict(json.loads(self.metadata.get(CLASSES_KEY, "{}")).items())
            self.settings = dict(json.loads(self.metadata.get(SETTINGS_KEY, "{}")).items())
        except (ValueError, AttributeError, RecursionError):
            raise header.damaged(label, f"its {CLASSES_KEY} is not a JSON object") from None

    def read(self, name: str) -> HostArray:
        entry = self._entry(name)
        result = aligned_empty(entry.shape, entry.dtype)
        data = _bytes_of(result)
        pieces = (data[start : start + BLOCK_BYTES] for start in range(0, len(data), BLOCK_BYTES))
        for _ in self._fill(name, pieces):
            pass
        return result

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        entry = self._entry(name)
        slices = row_slices(entry.shape, entry.dtype)
        room = np.empty((slices[0].stop if slices else 0, *entry.shape[1:]), entry.dtype)
        parts = [room[: rows.stop - rows.start] for rows in slices]
        for index, _ in enumerate(self._fill(name, map(_bytes_of, parts))):
            yield slices[index], parts[index]

    def _entry(self, name: str) -> Entry:
        if name not in self._entries:
            raise RecordError(f"{self.label} holds no tensor named {name}.")
        return self._entries[name]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        if not self._stream.closed:
            yield self._stream
            return
        with open(self.label, "rb") as stream:
            now, before = os.fstat(stream.fileno()), self._status
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise RecordError(f"{self.label} changed while it was being read. Load it again.")
            yield stream

    def _read_at(self, stream: BinaryIO, position: int, piece: memoryview) -> int:
        # preadv needs no lock, so threads read side by side. It stops short at about 2 GB.
        if hasattr(os, "preadv") and len(piece) < 1 << 30:
            return os.preadv(stream.fileno(), [piece], position)
        with self._lock:
            stream.seek(position)
            return stream.readinto(piece)  # type: ignore[attr-defined, no-any-return]

    def _fill(self, name: str, pieces: Iterator[memoryview]) -> Iterator[None]:
        """Reads a tensor's bytes into each piece in turn, summing them while they are cached."""
        entry, checksum = self._entries[name], 0
        position = self._data_start + entry.start
        with self._opened() as stream:
            for piece in pieces:
                if self._read_at(stream, position, piece) != len(piece):
                    cause = f"it was truncated while {name} was being read"
                    raise header.damaged(self.label, cause)
                position += len(piece)
                if entry.checksum is not None:
                    checksum = zlib.crc32(piece, checksum)
                yield
        if entry.checksum not in (None, checksum):
            raise header.checksum_failed(self.label, name)


@contextlib.contextmanager
def open_tensors(path: PathLike) -> Iterator[TensorFile]:
    """Opens a safetensors file, and checks its header. Each tensor is checked as it is read."""
    file = as_path(path)
    if (kind := sniff(file)) != "safetensors":
        raise RecordError(f"{file} is damaged, or is a {kind} file and not a safetensors file.")
    with open(file, "rb") as stream:
        yield TensorFile(stream, str(file))
