"""What `fit` adds to a checkpoint beside the states, and how it takes that back."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from embrax.core.arrays import is_array
from embrax.core.errors import ConfigError, warn
from embrax.core.processes import exchange
from embrax.data.feed import Feed
from embrax.records.formats.safetensors import MODEL_PREFIX
from embrax.train.checkpoint.contents import EXTRA, Extras, contents_of, prefix_of
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.loop.average import MovingAverage
from embrax.train.loop.callbacks import EarlyStopping
from embrax.train.loop.history import curves_as_arrays, load_curves
from embrax.train.loop.journal import Journal, Memory
from embrax.train.loop.logs import JSONLines
from embrax.train.loop.run import hand_back, peek
from embrax.train.state.trees import step_of


@dataclasses.dataclass
class Keeper:
    folder: CheckpointFolder
    journal: Journal
    feed: Feed
    data: dict[str, str]
    """A fingerprint of the training data, and of the validation data."""

    def __post_init__(self) -> None:
        callbacks, self._run = self.journal.callbacks, self.journal.run
        kinds = [type(callback).__name__ for callback in callbacks]
        self._callbacks = {f"{k}#{kinds[:i].count(k)}": callbacks[i] for i, k in enumerate(kinds)}
        self._logs = {k: x for k, x in self._callbacks.items() if isinstance(x, JSONLines)}
        self._saved: tuple[int, ...] | None = None

    def _moment(self) -> tuple[int, ...]:
        return self._run.step, self.journal.memory.reviewed_at, self.journal.memory.validated_at

    @property
    def is_up_to_date(self) -> bool:
        return self._saved == self._moment()

    def last_good(self) -> Any:
        """The newest checkpoint that is on the disk, or `None`."""
        steps = [step for step in self.folder.steps() if step <= self._run.step]
        return self.folder.file(steps[0]) if steps else None

    def resume(self) -> bool:
        found = self.folder.newest(peek(self._run), self.feed.loader)
        if not found:
            for name, started in self.folder.first_start().items():
                if name in self._logs:
                    self._logs[name].load_state_dict(started)
            return False
        run, journal, (states, (values, arrays, _)) = self._run, self.journal, found
        hand_back(run, states)
        run.step = values["step"] if "step" in values else step_of(states)
        if not values:  # The file came from save_state.
            self.feed.align(run.step)
            return True
        self.feed.epoch, self.feed.batch = values["place"]
        ranked_by, journal.memory = journal.memory.ranked_by, Memory(**values["memory"])
        changed = [k for k, x in values.get("data", {}).items() if self.data.get(k, x) != x]
        self.feed.first_batch = None if "training" in changed else values.get("first_batch")
        if changed and not jax.process_index():
            warn(
                f"The {' and the '.join(changed)} data differ from those of the run in "
                f"checkpoint_dir, which goes on from step {run.step}. A best checkpoint on other "
                "validation data no longer counts. To start afresh, use another folder."
            )
        is_new_scale = exchange("resuming", "validation" in changed)[0]
        if journal.memory.ranked_by != ranked_by or is_new_scale:
            fresh = {"ranked_by": ranked_by, "best_score": math.inf, "best_step": None}
            journal.memory = Memory(**values["memory"] | fresh)
        load_curves(run.history, _under(arrays, "history."))
        for name, callback in self._callbacks.items():
            is_stale = is_new_scale and isinstance(callback, EarlyStopping)
            if name in values["callbacks"] and not is_stale:
                callback.load_state_dict(values["callbacks"][name] | _under(arrays, name + "."))
        self._saved = self._moment()
        return True

    def note_start(self) -> None:
        """Lets a run that ends before its first checkpoint take back its lines of log."""
        if self._logs:
            self.folder.note_start({name: log.state_dict() for name, log in self._logs.items()})

    def save(self) -> None:
        run, memory = self._run, self.journal.memory
        arrays = {f"history.{name}": x for name, x in curves_as_arrays(run.history).items()}
        sets: dict[str, list[str]] = {}
        held = {}
        for name, callback in self._callbacks.items():
            own = callback.state_dict()
            arrays |= {f"{name}.{key}": x for key, x in own.items() if is_array(x)}
            held[name] = _as_json(name, {key: x for key, x in own.items() if not is_array(x)})
            if isinstance(callback, MovingAverage):
                layers = [prefix_of(callback.of) + MODEL_PREFIX, f"{EXTRA}{name}."]
                sets[f"average{len(sets) + 1 if sets else ''}"] = layers
        values = {
            "step": run.step,
            "place": (self.feed.epoch, self.feed.batch),
            "memory": dataclasses.asdict(memory),
            "callbacks": held,
            "data": self.data,
            "first_batch": self.feed.first_batch,
        }
        extras, save_frozen = Extras(values, arrays, sets), self.journal.settings.save_frozen
        contents = contents_of(peek(run), self.feed.loader, extras, save_frozen)
        with self.writing():
            self.folder.save(run.step, contents, memory.best_step)
        self._saved = self._moment()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Surrounds a call that may raise why a checkpoint was not written."""
        try:
            yield
        except Exception as error:
            error.state = self._run.state  # type: ignore[attr-defined]
            error.add_note(
                f"A checkpoint could not be written to {self.folder.path}. The last good one is "
                f"{self.last_good()}, and the state as of now is this error's .state."
            )
            raise


def _as_json(name: str, values: dict[str, Any]) -> Any:
    def number(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        raise ConfigError(
            f"The state_dict of {name.partition('#')[0]} holds a {type(value).__name__} that "
            "cannot be saved. Give each array a name of its own, and make the rest JSON values."
        )

    return json.loads(json.dumps(values, default=number))


def _under(arrays: Any, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}
