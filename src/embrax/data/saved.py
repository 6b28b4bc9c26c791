"""Checking a loader's saved state against the loader that is to take it."""

from collections.abc import Mapping
from typing import Any

from embrax.core.checks import require_at_least
from embrax.core.errors import ConfigError, RecordError
from embrax.data.cursor import Position

STATE_VERSION = 1


def saved_position(state: Any, own: Mapping[str, Any]) -> Position:
    """Where `state` stands, if it is whole and was saved with the data and settings in `own`."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise RecordError(f"Expected the result of DataLoader.state_dict(), but got {state!r}.")
    if state["version"] != STATE_VERSION:
        raise RecordError(
            f"The loader state has version {state['version']!r}, but this release of embrax "
            f"reads version {STATE_VERSION}. Load it with the release that wrote it."
        )
    saved = state.get("of")
    if not isinstance(saved, Mapping):
        raise RecordError("The loader state is damaged: it does not describe its data.")
    differences = [
        f"\n  {name} is {own.get(name)!r} here, but {saved.get(name)!r} in the state"
        for name in {**own, **saved}
        if saved.get(name) != own.get(name)
    ]
    if differences:
        raise ConfigError(
            f"The loader state is for different data or settings:{''.join(differences)}\n"
            "Build the loader as it was, or start a new epoch with set_epoch instead."
        )
    try:
        epoch, batch = (require_at_least(name, state.get(name), 0) for name in ("epoch", "batch"))
    except ConfigError as error:
        raise RecordError(f"The loader state is damaged: {error}") from None
    return Position(epoch, batch)
