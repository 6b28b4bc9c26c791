"""Reading NumPy's and PyTorch's files. Neither is allowed to run code."""

import contextlib
import math
import os
import pickle
import re
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from embrax.core.errors import RecordError
from embrax.records.formats import unpickling
from embrax.records.formats.mapping import MappingSource, is_numeric
from embrax.records.formats.safetensors_header import damaged
from embrax.records.formats.weight_sets import find_weights, no_weights
from embrax.records.source import HostArray, Source, row_slices

_FORCED = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"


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


def open_zip(path: Path, stack: contextlib.ExitStack, prefix: str | None) -> Source:
    with _reading(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        names = archive.namelist()
        if any(name.endswith("/constants.pkl") for name in names):
            raise _torchscript(path)
        if not any(name.endswith("/data.pkl") for name in names):
            return _NpzSource(path, archive)
        # torch.load skips the checksums. torch.save can be told to leave them all at zero.
        if any(info.CRC for info in archive.infolist()) and (bad := archive.testzip()):
            raise damaged(path, f"{bad} does not match its checksum")
        archive.close()
    return open_torch(path, prefix)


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


def open_torch(path: Path, prefix: str | None) -> Source:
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
        _require_plain_pickle(torch, stream, path)
        stream.seek(0)
        # Unchecked, a sparse tensor's index could make to_dense write outside its memory.
        with torch.sparse.check_sparse_tensor_invariants():
            content = _unpickle(torch, stream, path)
        return MappingSource(find_weights(content, path, prefix), str(path))


def _require_plain_pickle(torch: Any, stream: BinaryIO, path: Path) -> None:
    """Refuses what `torch.load` would run or unpack, judging as it does."""
    head = stream.read(4)
    stream.seek(0)
    if head == b"PK\x03\x04":
        if "constants.pkl" in torch.PyTorchFileReader(stream).get_all_records():
            raise _torchscript(path)
    elif tarfile.is_tarfile(path):
        raise damaged(path, "it is both a pickle and a tar archive")
    elif not isinstance(unpickling.load(stream, encoding="bytes"), int):
        raise no_weights(path)


def _unpickle(torch: Any, stream: BinaryIO, path: Path) -> Any:
    if os.environ.get(_FORCED, "").lower() not in ("1", "y", "yes", "true"):
        # Python 2 saved NumPy's bytes as text.
        options = {"weights_only": False, "mmap": False, "errors": "replace"}
        return torch.load(stream, "cpu", pickle_module=unpickling, **options)
    try:
        return torch.load(stream, "cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError:
        raise RecordError(
            f"{path} is damaged, or holds Python objects, which torch refuses while {_FORCED} is "
            "set. Unset it, and embrax passes over them without running their code."
        ) from None


def _torchscript(path: Path) -> RecordError:
    return RecordError(
        f"{path} is a TorchScript program, and embrax runs no code from files. "
        "Save its state_dict() instead."
    )
