"""Reading NumPy's and PyTorch's files. Neither is allowed to run code."""

import contextlib
import math
import pickle
import re
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embrax.core.errors import RecordError
from embrax.records import unpickling
from embrax.records.header import damaged
from embrax.records.memory import MappingSource, is_numeric, is_torch_tensor
from embrax.records.source import HostArray, Source, row_slices

_WEIGHT_KEYS = (
    *("state_dict", "model_state_dict", "model_state", "model"),
    *("module", "net", "network", "weights", "params"),
)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    """The zip and pickle readers answer damage with errors of nearly every type."""
    try:
        yield
    except (RecordError, MemoryError, PermissionError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise damaged(path, f"it is truncated or cannot be read ({cause})") from None


def open_zip(path: Path, stack: contextlib.ExitStack) -> Source:
    with _reading(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        names = archive.namelist()
        if any(name.endswith("/constants.pkl") for name in names):
            raise RecordError(
                f"{path} is a TorchScript program, and embrax runs no code from files. "
                "Save its state_dict() instead."
            )
        if not any(name.endswith("/data.pkl") for name in names):
            return _NpzSource(path, archive)
        # torch.load skips the checksums. torch.save can be told to leave them all at zero.
        if any(info.CRC for info in archive.infolist()) and (bad := archive.testzip()):
            raise damaged(path, f"{bad} does not match its checksum")
    return open_torch(path)


class _NpzSource(Source):
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.label, self._path, self._archive = str(path), path, archive
        self.shapes, self.dtypes = {}, {}
        for info in archive.infolist():
            name = info.filename.removesuffix(".npy")
            if name == info.filename:
                raise RecordError(
                    f"{path} is a zip archive that holds {name}, not an .npz or PyTorch file. "
                    "Unpack it first."
                )
            with archive.open(info) as stream:
                shape, _, dtype = self._header(stream)
                size = stream.tell() + math.prod(shape) * dtype.itemsize
            if not is_numeric(dtype):
                why = " It needs pickle, which could run code." if dtype.hasobject else ""
                raise RecordError(
                    f"{path} holds {name} with the dtype {dtype}, which embrax cannot read.{why} "
                    "Save plain numbers, and bfloat16 as float32."
                )
            if size != info.file_size or name in self.shapes:
                raise damaged(path, f"{name} appears twice, or does not fill its shape {shape}")
            self.shapes[name], self.dtypes[name] = shape, dtype.newbyteorder("=")

    @staticmethod
    def _header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        if np.lib.format.read_magic(stream) == (1, 0):
            return np.lib.format.read_array_header_1_0(stream)
        return np.lib.format.read_array_header_2_0(stream)

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        with _reading(self._path), self._archive.open(f"{name}.npy") as stream:
            array = np.atleast_1d(np.lib.format.read_array(stream, allow_pickle=False))
        for rows in row_slices(array.shape, array.dtype):
            yield rows, np.asarray(array[rows], self.dtypes[name])


def open_torch(path: Path) -> Source:
    try:
        import torch
    except ImportError:
        raise RecordError(
            f"{path} is a PyTorch or pickle file, and reading it needs torch. "
            "Run pip install 'embrax[torch]', or use the model's safetensors file."
        ) from None
    if tuple(map(int, re.findall(r"\d+", torch.__version__)[:2])) < (2, 6):
        raise RecordError(
            f"Reading {path} needs torch 2.6 or later, since a file can make torch "
            f"{torch.__version__} run code (CVE-2025-32434). Run pip install -U torch."
        )
    # Given a name, torch.load would choose its reader by the suffix.
    with _reading(path), open(path, "rb") as stream:
        if stream.read(1) == pickle.PROTO and tarfile.is_tarfile(path):  # torch would unpack it.
            raise damaged(path, "it is both a pickle and a tar archive")
        stream.seek(0)
        if stream.read(1) == pickle.PROTO:
            stream.seek(0)
            if not isinstance(unpickling.load(stream, encoding="bytes"), int):
                raise _no_weights(path)
        stream.seek(0)
        content = torch.load(stream, "cpu", pickle_module=unpickling, weights_only=False)
        sets = _find_weights(content, path)
        source = MappingSource(sets if len(sets) > 1 else next(iter(sets.values())), str(path))
        source.sets = tuple(f"{name}." for name in sets) if len(sets) > 1 else ()
        return source


def _no_weights(path: Path) -> RecordError:
    return RecordError(
        f"{path} holds no named tensors, or only inside Python objects, which embrax never "
        "rebuilds. Save the weights with torch.save(model.state_dict(), path)."
    )


def _tensors(content: Any, depth: int = 0) -> dict[str, Any]:
    """The tensors in nested dicts, without the epochs and settings beside them."""
    found = {}
    for key, value in content.items() if isinstance(content, Mapping) and depth < 16 else ():
        if is_torch_tensor(value):
            found[key] = value
        elif inner := _tensors(value, depth + 1):
            found[key] = inner
    return found


def _find_weights(content: Any, path: Path) -> dict[str, Any]:
    """The state dict in a checkpoint, and then any beside it that share a key with it.

    Where none has a usual name, each keeps its key as a prefix.
    """
    found, name = _tensors(content), ""
    others: dict[str, Any] = {}
    if not found:
        raise _no_weights(path)
    while len(inner := [key for key in _WEIGHT_KEYS if isinstance(found.get(key), dict)]) == 1:
        others |= {key: x for key, x in found.items() if key != inner[0] and isinstance(x, dict)}
        name, found = inner[0], found[inner[0]]
    keys = tuple(map(str, found))
    alike = {k: x for k, x in others.items() if any(str(key).endswith(keys) for key in _keys(x))}
    return {name: found} | {str(key): x for key, x in alike.items() if key != name}


def _keys(nested: dict[str, Any]) -> Iterator[Any]:
    for key, value in nested.items():
        yield from _keys(value) if isinstance(value, dict) else [key]
