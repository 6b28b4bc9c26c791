"""Saving a whole run in one file, and going on from it, in a loop of the user's own."""

from typing import Any, TypeVar

from embrax.core.errors import ConfigError, NonFiniteError, RecordError
from embrax.records.atomic import PathLike
from embrax.records.formats.opening import open_run
from embrax.records.formats.safetensors import write_together
from embrax.train.checkpoint.restore import restore
from embrax.train.checkpoint.tensors import FitNotes, contents_of
from embrax.train.states import first_non_finite, states_of

S = TypeVar("S")


def _require_arguments(taker: str, state: Any, loader: Any) -> None:
    for each in states_of(state, f"{taker}, after its path,").values():
        each.checked()
    if loader is not None and not hasattr(loader, "load_state_dict"):
        raise ConfigError(
            f"loader needs state_dict and load_state_dict, as ex.DataLoader has, but got a "
            f"{type(loader).__name__}. Leave it out."
        )


def save_state(path: PathLike, state: Any, loader: Any = None, *, save_frozen: bool = True) -> None:
    """Writes the model, optimiser, key, step, strategy's state and loader's position, atomically.

    `state` is a `TrainState`, which may be a vmapped ensemble, or any pytree of them. With
    `save_frozen=False`, frozen weights are left out, and `load_state` checks that it is given the
    same ones. With several processes every one calls this, and the first one writes.
    """
    _require_arguments("save_state", state, loader)
    if bad := first_non_finite(state):
        raise NonFiniteError(
            f"{bad} is not finite, so no run could go on from this state, and {path} is left "
            "as it was. Check the optimiser's settings. To inspect the weights, use ex.save."
        )
    write_together(path, *contents_of(state, loader, FitNotes(), save_frozen))


def load_state(path: PathLike, state: S, loader: Any = None) -> S:
    """The run at `path`, in the shape of `state`, which may be a fresh one. Also moves `loader`.

    `path` is a file, or the folder of one step that `fit` wrote through Orbax.
    """
    _require_arguments("load_state", state, loader)
    with open_run(path) as source:
        restored, place, _ = restore(source, state)
    if loader is not None and place is None:
        raise RecordError(
            f"{path} holds no loader position. Leave loader out, or pass one to save_state too."
        )
    if loader is not None:
        loader.load_state_dict(place)
    return restored  # type: ignore[no-any-return]
