"""The header of a safetensors file, and the checksums that embrax keeps in its metadata."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from embrax.core.errors import DamagedError, NewerFormatError, RecordError

VERSION = 1
VERSION_KEY = "embrax.version"
CHECKSUMS_KEY = "embrax.checksums"
SEAL_KEY = "embrax.seal"
_OWN_KEYS = (VERSION_KEY, CHECKSUMS_KEY, SEAL_KEY)
_MAX_BYTES = 100_000_000  # The limit of the safetensors format.

DTYPES: dict[str, np.dtype[Any]] = {
    code: jnp.dtype(name)
    for code, name in {
        "BOOL": "bool",
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
        "C64": "complex64",
    }.items()
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class Entry(NamedTuple):
    """A tensor's place among the data. `checksum` is `None` in the files of other programs."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int
    checksum: int | None = None
    unreadable: str | None = None

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, str]
    data_start: int


def damaged(file: object, cause: str) -> RecordError:
    return DamagedError(f"{file} is damaged: {cause}. Copy, download or save it again.")


def _seal(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> str:
    """A checksum of what the header says, whichever way its JSON is spelled."""
    tensors = {name: [CODES[entry.dtype], entry.shape] for name, entry in entries.items()}
    rest = {key: value for key, value in metadata.items() if key != SEAL_KEY}
    text = json.dumps([rest, tensors], sort_keys=True, separators=(",", ":"))
    return f"{zlib.crc32(text.encode()):08x}"


def encode(entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> bytes:
    """The bytes before the data. Their number does not depend on the checksums."""
    checksums = " ".join(f"{entries[name].checksum or 0:08x}" for name in sorted(entries))
    sealed = {**metadata, VERSION_KEY: str(VERSION), CHECKSUMS_KEY: checksums}
    sealed[SEAL_KEY] = _seal(entries, sealed)
    tensors = {
        name: {"dtype": CODES[x.dtype], "shape": x.shape, "data_offsets": [x.start, x.end]}
        for name, x in entries.items()
    }
    text = json.dumps({"__metadata__": sealed, **tensors}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _MAX_BYTES:
        raise RecordError(
            f"The names and metadata take {len(text):,} bytes, but a safetensors header holds "
            f"{_MAX_BYTES:,} at most. Store less metadata."
        )
    return len(text).to_bytes(8, "little") + text


def decode(stream: BinaryIO, size: int, file: str) -> Header:
    """Reads and checks the header of a file of `size` bytes."""
    length = int.from_bytes(stream.read(8), "little")
    if length > size - 8:
        raise damaged(
            file,
            f"it is truncated, for its header claims {length:,} bytes "
            f"and the whole file has {size:,}",
        )
    if length > _MAX_BYTES:
        raise damaged(file, f"its header claims {length:,} bytes, over the limit of {_MAX_BYTES:,}")
    try:
        fields = json.loads(stream.read(length).decode(), object_pairs_hook=unique_keys)
    except (ValueError, RecursionError) as error:
        raise damaged(file, f"its header is not valid JSON ({error})") from None
    if not isinstance(fields, dict):
        raise damaged(file, "its header is not a JSON object")
    metadata = fields.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(x, str) for x in metadata.values()):
        raise damaged(file, "its metadata is not a table of strings")
    # Any one of the keys marks the file as ours, so that damage to another cannot hide it.
    ours = any(key in metadata for key in _OWN_KEYS)
    if ours:
        _check_version(metadata, file)
    entries = {name: _entry(name, field, file) for name, field in fields.items()}
    _check_extent(entries, size - 8 - length, file)
    if ours:
        entries = _with_checksums(entries, metadata, file)
    return Header(entries, {k: v for k, v in metadata.items() if k not in _OWN_KEYS}, 8 + length)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """For `json.loads`, which would let the last of two equal keys win."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
        found[key] = value
    return found


def _check_version(metadata: Mapping[str, str], file: str) -> None:
    version = metadata.get(VERSION_KEY, "")
    if not re.fullmatch(r"[1-9][0-9]{0,17}", version):
        raise damaged(file, f"its format version is {version[:20]!r}, not a whole number")
    if int(version) > VERSION:
        raise NewerFormatError(
            f"{file} has format version {version}, which is newer than this embrax reads "
            f"(up to {VERSION}). Upgrade embrax."
        )


def _counts(values: object) -> bool:
    return isinstance(values, list) and all(type(x) is int and 0 <= x < 2**63 for x in values)


def _entry(name: str, field: Any, file: str) -> Entry:
    given: dict[str, Any] = field if isinstance(field, dict) else {}
    code, shape, span = (given.get(key, ()) for key in ("dtype", "shape", "data_offsets"))
    if not (isinstance(code, str) and _counts(shape) and _counts(span) and len(span) == 2):
        raise damaged(file, f"its header gives no valid dtype, shape and offsets for {name!r}")
    if code not in DTYPES:
        return Entry(DTYPES["U8"], (max(span[1] - span[0], 0),), span[0], unreadable=code)
    entry = Entry(DTYPES[code], tuple(shape), span[0])
    if len(shape) > 32 or math.prod(filter(None, shape)) >= 2**59 or entry.end != span[1]:
        raise damaged(file, f"{name} has {span[1] - span[0]:,} bytes for {code} {entry.shape}")
    return entry


def _check_extent(entries: Mapping[str, Entry], available: int, file: str) -> None:
    position = 0
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
        if entry.start != position:
            raise damaged(file, f"the data of {name} overlap another tensor's, or follow a gap")
        position = entry.end
    if position != available:
        state = "it is truncated" if position > available else "it has extra bytes at its end"
        raise damaged(
            file, f"{state}, for its header claims {position:,} bytes of data, not {available:,}"
        )


def _with_checksums(
    entries: Mapping[str, Entry], metadata: Mapping[str, str], file: str
) -> dict[str, Entry]:
    checksums = re.findall("[0-9a-f]{8}", metadata.get(CHECKSUMS_KEY, ""))
    if metadata.get(SEAL_KEY) != _seal(entries, metadata) or len(checksums) != len(entries):
        raise checksum_failed(file, "its header")
    found = dict(zip(sorted(entries), checksums, strict=True))
    return {name: x._replace(checksum=int(found[name], 16)) for name, x in entries.items()}


def checksum_failed(file: str, what: str) -> RecordError:
    return DamagedError(
        f"{file} is damaged: {what} does not match its checksum. Copy, download or save it again. "
        "(A program that changes the file on purpose must drop the embrax.* metadata.)"
    )
