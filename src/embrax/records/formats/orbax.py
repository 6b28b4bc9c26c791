"""One checkpoint in Orbax's format: a flat dict of tensors, and a header with their checksums."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.checks import import_extra
from embrax.core.errors import RecordError
from embrax.records.atomic import PathLike, as_path, is_url
from embrax.records.fingerprint import fingerprints
from embrax.records.formats.safetensors import CLASSES_KEY
from embrax.records.source import HostArray, Source

STEP_PREFIX = "orbax"
STEP_NAME = re.compile(rf"{STEP_PREFIX}_(\d+)")
_ARRAYS, _HEADER = "arrays", "run"


class DamagedStepError(RecordError):
    """Orbax cannot read a checkpoint, or reads other values than were written."""


def orbax() -> Any:
    return import_extra("orbax.checkpoint", "orbax")


def located(path: PathLike) -> Any:
    if is_url(path) and "://" in str(path):
        return import_extra("etils.epath", "orbax").Path(str(path))
    return as_path(path).resolve()


def is_orbax_step(path: PathLike) -> bool:
    if is_url(path):
        return bool(STEP_NAME.fullmatch(str(path).rstrip("/").rpartition("/")[2]))
    return all((as_path(path) / name).is_dir() for name in (_ARRAYS, _HEADER))


def save_arguments(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> Any:
    """What Orbax's manager is to save. It holds no empty array, so only the header has those."""
    arguments, held = orbax().args, {name: x for name, x in arrays.items() if x.size}
    header = {
        "tensors": {name: [x.shape, x.dtype.name] for name, x in arrays.items()},
        "fingerprints": fingerprints(held),
        "metadata": metadata,
    }
    items = {_ARRAYS: arguments.PyTreeSave(held), _HEADER: arguments.JsonSave(header)}
    return arguments.Composite(**items)


class OrbaxStep(Source):
    def __init__(self, path: PathLike) -> None:
        self._folder = located(path)
        self.label, header = str(self._folder), self._item(_HEADER, orbax().args.JsonRestore())
        self.shapes = {name: tuple(x[0]) for name, x in header["tensors"].items()}
        self.dtypes = {name: jnp.dtype(x[1]) for name, x in header["tensors"].items()}
        self.metadata, self._fingerprints = header["metadata"], header["fingerprints"]
        self.classes = json.loads(self.metadata.get(CLASSES_KEY, "{}"))

    def _damaged(self, cause: object) -> DamagedStepError:
        return DamagedStepError(f"{self._folder} is damaged: {cause}. Use an earlier checkpoint.")

    def _item(self, name: str, arguments: Any) -> Any:
        ocp = orbax()
        with contextlib.closing(ocp.Checkpointer(ocp.CompositeCheckpointHandler())) as reader:
            try:
                return reader.restore(self._folder, ocp.args.Composite(**{name: arguments}))[name]
            except (FileNotFoundError, ValueError, KeyError) as error:
                raise self._damaged(f"{error!s:.200}") from error

    def fetch(self, places: Mapping[str, Any]) -> dict[str, Any]:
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
        found = self._item(_ARRAYS, ocp.args.PyTreeRestore(item, wishes, partial_restore=True))
        for name, fingerprint in fingerprints(found).items():
            if fingerprint != self._fingerprints[name]:
                raise self._damaged(f"{name} does not match its checksum")
        return empty | found  # type: ignore[no-any-return]

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        array = np.atleast_1d(self.fetch({name: None})[name])
        yield slice(0, len(array)), array
