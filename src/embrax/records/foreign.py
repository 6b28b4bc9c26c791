"""Reading NumPy's and PyTorch's files. Neither is allowed to run code."""

import contextlib
import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embrax.core.errors import RecordError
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
    # Given a name, torch.load would choose its reader by the suffix.
    with _reading(path), open(path, "rb") as stream:
        try:
            content = torch.load(stream, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)", str(error))
            if "Unsupported operand 149" in str(error):  # FRAME, which protocol 4 introduced.
                raise RecordError(
                    f"{path} uses pickle protocol 4 or later, which cannot be read without "
                    "rebuilding Python objects, and embrax runs no code from files. Save the "
                    "weights with torch.save(model.state_dict(), path) and no pickle_protocol."
                ) from None
            raise RecordError(
                f"{path} is damaged, or holds Python objects{f' ({found[1]})' if found else ''} "
                "that only running its code could rebuild, which embrax never does. "
                "Save the weights alone, with torch.save(model.state_dict(), path)."
            ) from None
        return MappingSource(_find_weights(content, path), str(path))


def _tensors(content: Any, depth: int = 0) -> dict[str, Any]:
    """The tensors in nested dicts, without the epochs and settings beside them."""
    found = {}
    for key, value in content.items() if isinstance(content, Mapping) and depth < 16 else ():
        if is_torch_tensor(value):
            found[key] = value
        elif inner := _tensors(value, depth + 1):
            found[key] = inner
    return found


def _find_weights(content: Any, path: Path) -> Mapping[str, Any]:
    """The state dict in a checkpoint. Where there are several, each keeps its key as a prefix."""
    found = _tensors(content)
    if not found:
        raise RecordError(
            f"{path} holds a {type(content).__name__} with no named tensors. "
            "Save the weights with torch.save(model.state_dict(), path)."
        )
    while True:
        inner = [key for key in _WEIGHT_KEYS if isinstance(found.get(key), dict)]
        if len(inner) != 1:
            return found
        found = found[inner[0]]
