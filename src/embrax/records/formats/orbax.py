"""One checkpoint in Orbax's format: a flat dict of tensors, and a header with their checksums."""

import contextlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.checks import import_extra
from embrax.core.errors import DamagedError
from embrax.core.processes import exchange
from embrax.records.atomic import PathLike, as_path, is_url
from embrax.records.fingerprint import fingerprints
from embrax.records.formats.safetensors import CLASSES_KEY, SETTINGS_KEY
from embrax.records.source import HostArray, Source

_STEP_NAME = re.compile(r"orbax_\d+(-\d+)?")
_ARRAYS, _HEADER = "arrays", "run"
_HEADER_FIELDS = "tensors", "fingerprints", "metadata"
# TensorStore's codes for a read that may well work the next time.
_NOT_DAMAGE = re.compile(
    "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED"
)


def orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax")


def located(path: PathLike) -> Any:
    if is_url(path) and "://" in str(path):
        return import_extra("etils.epath", "orbax").Path(str(path))
    return as_path(path).resolve()


def is_orbax_step(path: PathLike) -> bool:
    if is_url(path):
        return bool(_STEP_NAME.fullmatch(str(path).rstrip("/").rpartition("/")[2]))
    folder = as_path(path)
    has_parts = [(folder / name).is_dir() for name in (_ARRAYS, _HEADER)]
    return any(has_parts) if _STEP_NAME.fullmatch(folder.name) else all(has_parts)


def is_finished_step(folder: Any) -> bool:
    """Orbax renames a local folder once it is whole, and in a bucket writes a commit file."""
    has_parts = any((folder / name).is_dir() for name in (_ARRAYS, _HEADER))
    return has_parts and bool(orbax().utils.is_checkpoint_finalized(folder))


def _seal(header: Mapping[str, Any]) -> int:
    return zlib.crc32(json.dumps([header[x] for x in _HEADER_FIELDS], sort_keys=True).encode())


def _is_damage(error: BaseException) -> bool:
    """Orbax wraps the errors of its reads in plain `Exception`s."""
    if isinstance(error, FileNotFoundError | ValueError | KeyError | TypeError):
        return not _NOT_DAMAGE.search(str(error))
    return error.__cause__ is not None and _is_damage(error.__cause__)


def save_arguments(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> Any:
    """What Orbax is to save. It holds no empty array, so only the header has those."""
    arguments, held = orbax().args, {name: x for name, x in arrays.items() if x.size}
    header = {
        "tensors": {name: [x.shape, x.dtype.name] for name, x in arrays.items()},
        "fingerprints": fingerprints(held),
        "metadata": metadata,
    }
    items = {
        _ARRAYS: arguments.PyTreeSave(held),
        _HEADER: arguments.JsonSave(header | {"seal": _seal(header)}),
    }
    return arguments.Composite(**items)


class OrbaxStep(Source):
    def __init__(self, path: PathLike) -> None:
        self._folder = located(path)
        self.label = str(self._folder)
        with self._reading():
            header = json.loads((self._folder / _HEADER / "metadata").read_bytes())
            # Version 2 has no seal, and so no field beside the others.
            if len(header) > len(_HEADER_FIELDS) and header["seal"] != _seal(header):
                raise ValueError("its header does not match its checksum")
            self.shapes = {name: tuple(x[0]) for name, x in header["tensors"].items()}
            self.dtypes = {name: jnp.dtype(x[1]) for name, x in header["tensors"].items()}
            self.metadata, self._fingerprints = header["metadata"], header["fingerprints"]
            self.classes, self.settings = (
                json.loads(self.metadata.get(x, "{}")) for x in (CLASSES_KEY, SETTINGS_KEY)
            )

    def _damaged(self, cause: object) -> DamagedError:
        return DamagedError(f"{self._folder} is damaged: {cause}. Use an earlier checkpoint.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if _is_damage(error):
                raise self._damaged(f"{error!s:.200}") from error
            raise

    def reader(self, places: Mapping[str, Any]) -> Callable[[str], Any]:
        """Every process calls this, and all learn of a shard that only one finds damaged."""
        failure = None
        try:
            found = self._fetch({name: places.get(name) for name in self.shapes})
        except DamagedError as error:
            failure = error
        if any(exchange("reading a checkpoint", failure is not None)):
            raise failure or self._damaged("another process cannot read its shards")
        return self._verified(found).__getitem__

    def _verified(self, found: dict[str, Any]) -> dict[str, Any]:
        for name, fingerprint in fingerprints({k: x for k, x in found.items() if x.size}).items():
            if fingerprint != self._fingerprints.get(name):
                raise self._damaged(f"{name} does not match its checksum")
        return found

    def _fetch(self, places: Mapping[str, Any]) -> dict[str, Any]:
        """The named tensors, each on its sharding, or on the host where that is `None`."""
        ocp = orbax()

        def wish(name: str) -> Any:
            if places[name] is None or self.dtypes[name] == np.int64:
                return ocp.RestoreArgs(restore_type=np.ndarray)
            return ocp.ArrayRestoreArgs(sharding=places[name])

        empty = {k: np.zeros(self.shapes[k], self.dtypes[k]) for k in places if 0 in self.shapes[k]}
        wishes = {name: wish(name) for name in places if name not in empty}
        if not wishes:
            return empty
        item = {name: jax.ShapeDtypeStruct(self.shapes[name], self.dtypes[name]) for name in wishes}
        arguments = ocp.args.PyTreeRestore(item, wishes, partial_restore=True)
        folder = import_extra("etils.epath", "orbax").Path(str(self._folder / _ARRAYS))
        with self._reading(), contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler:
            found = handler.restore(folder, args=arguments)
        return empty | found  # type: ignore[no-any-return]

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        array = np.atleast_1d(self._verified(self._fetch({name: None}))[name])
        yield slice(0, len(array)), array
