"""Saving a whole run in one file, and going on from it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from embrax.core.errors import NonFiniteError
from embrax.parallel.devices import put
from embrax.records.atomic import PathLike
from embrax.records.formats.orbax import is_orbax_step
from embrax.records.formats.safetensors import open_tensors, write_together
from embrax.train.checkpoint.contents import Extras, contents_of
from embrax.train.checkpoint.orbax import open_step
from embrax.train.checkpoint.restore import Read, Stored, restore
from embrax.train.state.trees import first_spoiled, states_of

S = TypeVar("S")


@contextlib.contextmanager
def open_file(path: PathLike) -> Iterator[Stored]:
    with open_tensors(path) as file:

        def reader(places: Mapping[str, Any]) -> Read:
            def read(name: str) -> Any:
                value = file.read(name)
                return put(value, places[name]) if places.get(name) else value

            return read

        yield Stored.of(file, file.metadata, reader)


def save_state(path: PathLike, state: Any, loader: Any = None, *, save_frozen: bool = True) -> None:
    """Writes the model, optimiser, key, step, strategy's state and loader's position, atomically.

    `state` is a `TrainState`, which may be a vmapped ensemble, or any pytree of them. With
    `save_frozen=False`, frozen weights are left out, and `load_state` checks that it is given the
    same ones. With several processes every one calls this, and the first one writes.
    """
    states_of(state, "save_state, after its path,")
    if spoiled := first_spoiled(state):
        raise NonFiniteError(
            f"{spoiled} is not finite, so no run could go on from this state, and {path} is left "
            "as it was. Check the optimiser's settings. To inspect the weights, use ex.save."
        )
    write_together(path, *contents_of(state, loader, Extras(), save_frozen))


def load_state(path: PathLike, state: S, loader: Any = None) -> S:
    """The run at `path`, in the shape of `state`, which may be a fresh one. Also moves `loader`.

    `path` is a file, or the folder of one step that `fit` wrote through Orbax.
    """
    states_of(state, "load_state, after its path,")
    with (open_step if is_orbax_step(path) else open_file)(path) as stored:
        return restore(stored, state, loader)[0]  # type: ignore[no-any-return]
