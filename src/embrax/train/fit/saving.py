"""What `fit` adds to a checkpoint beside the states, and how it takes that back."""

import dataclasses
import functools
import json
import math
from typing import Any

import jax
import numpy as np

from embrax.core.arrays import is_array
from embrax.core.edit.edit import set_frozen, unfreeze
from embrax.core.errors import ConfigError
from embrax.core.node import leaves
from embrax.core.paths import join
from embrax.core.processes import exchange
from embrax.data.feed import Feed
from embrax.records.formats.safetensors import MODEL_PREFIX
from embrax.records.source import Source
from embrax.train.checkpoint.folder import CheckpointFolder
from embrax.train.checkpoint.restore import restore
from embrax.train.checkpoint.tensors import EXTRA, FitNotes, contents_of, prefix_of
from embrax.train.checkpoint.upgrade import header_of
from embrax.train.fit.callbacks.base import hand_back, peek
from embrax.train.fit.history import curves_as_arrays, load_curves
from embrax.train.fit.identity import Identity, differences, hyperparams_of, start_of
from embrax.train.fit.journal import Journal, Memory
from embrax.train.fit.outcome import EpochMetrics
from embrax.train.fit.replay import LOSS, FirstSteps
from embrax.train.state import TrainState
from embrax.train.states import for_evaluation, map_named, states_of, step_of

_MOST_LISTED = 6
_LOADER = "the loader"


@dataclasses.dataclass
class Checkpoints:
    folder: CheckpointFolder
    journal: Journal
    feed: Feed
    identity: Identity
    first_steps: FirstSteps
    save_frozen: bool

    def __post_init__(self) -> None:
        callbacks, self._run = self.journal.callbacks, self.journal.run
        kinds = [type(callback).__name__ for callback in callbacks]
        self._callbacks = {f"{k}#{kinds[:i].count(k)}": callbacks[i] for i, k in enumerate(kinds)}
        self._saved: Any = None
        self._first_frozen = _frozen_paths(peek(self._run))
        self.is_unchecked = False
        """Whether the checkpoint that was resumed had nothing to tell its run by."""

    def _moment(self) -> Any:
        return self._run.step, dataclasses.asdict(self.journal.memory)

    @property
    def is_up_to_date(self) -> bool:
        return bool(self._saved == self._moment())

    def save(self, is_final: bool) -> None:
        run, memory, epoch = self._run, self.journal.memory, self.journal.epoch
        arrays = {f"history.{name}": x for name, x in curves_as_arrays(run.history).items()}
        arrays |= {f"epoch.{name}": x for name, x in epoch.arrays().items()}
        held, sets = {}, dict[str, list[str]]()
        for name, callback in self._callbacks.items():
            own = callback.state_dict()
            arrays |= {f"{name}.{key}": x for key, x in own.items() if is_array(x)}
            held[name] = _as_json(name, {key: x for key, x in own.items() if not is_array(x)})
            if model := callback.saved_model():
                label = model[0] + (str(len(sets) + 1) if model[0] in sets else "")
                sets[label] = [prefix_of(model[1]) + MODEL_PREFIX, f"{EXTRA}{name}."]
        self.folder.serial += 1
        values = {
            "id": self.folder.run_id,
            "serial": self.folder.serial,
            "step": run.step,
            "place": (self.feed.epoch, self.feed.batch),
            "first_batch": self.feed.first_batch,
            "memory": dataclasses.asdict(memory),
            "epoch_so_far": epoch.values(),
            "callbacks": held,
            "identity": self.identity,
            "first_steps": self.first_steps.current(),
        }
        if (frozen := _frozen_paths(peek(run))) != self._first_frozen:
            values["frozen"] = {"first": self._first_frozen, "now": frozen}
        notes = FitNotes(values, arrays, sets)
        contents = contents_of(for_evaluation(peek(run)), self.feed.loader, notes, self.save_frozen)
        spared = {memory.best_step or -1, *memory.earlier_bests}
        self.folder.save(run.step, contents, spared, is_final)
        self._saved = self._moment()

    def _restore(self, source: Source) -> tuple[Any, Any, FitNotes]:
        """The run may have frozen or unfrozen arrays on its way, and then has other moments."""
        states, notes = peek(self._run), (header_of(source) or {}).get("extra", {})
        if frozen := notes.get("frozen"):
            if _frozen_paths(states) == frozen["first"]:
                states = map_named(functools.partial(_with_frozen, frozen["now"]), states)
            self._first_frozen = frozen["first"]
        return restore(source, states)

    def resume(self, anyway: bool) -> bool:
        """Makes the run that of the newest checkpoint, if there is one, and it is the same run."""
        run, journal, feed, given = self._run, self.journal, self.feed, peek(self._run)
        if not (found := self.folder.read_newest(self._restore)):
            return False
        states, place, (values, arrays, _) = found
        changed = self._differences(values, states, place, anyway)
        if changed and not anyway:
            raise self._another_run(list(changed.values()))
        hand_back(run, map_named(functools.partial(_with_new_hyperparams, given, changed), states))
        run.step = values["step"]
        (feed.epoch, feed.batch), feed.first_batch = values["place"], values["first_batch"]
        if _LOADER in changed:
            feed.start_at(feed.epoch)
        elif feed.loader is not None:
            feed.loader.load_state_dict(place)
        if anyway:
            feed.accept_any_order()

        ranked_by, journal.memory = journal.memory.ranked_by, Memory(**values["memory"])
        memory, scored_by = journal.memory, (LOSS, "the validation data", "the argument extra")
        run.has_new_scores = any(what.startswith(scored_by) for what in changed)
        is_reranked = run.has_new_scores or memory.ranked_by != ranked_by
        if memory.best_step is not None and (is_reranked or anyway or self.is_unchecked):
            memory.earlier_bests = sorted({*memory.earlier_bests, memory.best_step})
        if is_reranked:
            memory.ranked_by, memory.best_score, memory.best_step = ranked_by, math.inf, None
        journal.epoch = EpochMetrics(values["epoch_so_far"], _under(arrays, "epoch."))
        load_curves(run.history, _under(arrays, "history."))
        for name, callback in self._callbacks.items():
            if name in values["callbacks"]:
                callback.load_state_dict(values["callbacks"][name] | _under(arrays, name + "."))
        self._saved = self._moment()
        return True

    def _differences(self, values: Any, states: Any, place: Any, anyway: bool) -> dict[str, str]:
        saved, record = values["identity"], values.get("first_steps")
        self.is_unchecked, is_its_own = saved is None, False
        changed = {} if saved is None else differences(self.identity, saved)
        if saved is not None:
            # A run may also be given the state that it ended with, and then cannot be replayed.
            is_its_own = bool(changed) and self._run.step == step_of(states)
            if is_its_own := exchange("resuming", is_its_own)[0]:
                ended = {"start": start_of(states)}
                if "frozen" in values:  # The optimiser is judged on the weights that it trains.
                    ended["optimizers"] = self.identity["optimizers"]
                changed = differences(self.identity, saved | ended)
                self.identity |= {group: saved[group] for group in ended}
            self.identity["data"] = saved["data"] | self.identity["data"]
        changed = _as_process_0_finds(changed | self._loader_difference(place))
        if is_its_own or _LOADER in changed or not record:
            self.first_steps.record = None if changed or anyway else record
        elif anyway or not changed:
            replayed = self.first_steps.compare(record, peek(self._run), self.feed)
            return changed | replayed
        return changed

    def _loader_difference(self, place: Any) -> dict[str, str]:
        if ((loader := self.feed.loader) is None) != (place is None):
            return {_LOADER: f"{_LOADER}: only one of the two is an ex.DataLoader"}
        try:
            if loader is not None:
                loader.load_state_dict(place)
        except ConfigError as error:
            details = (x.strip() for x in str(error).splitlines() if x.startswith(" "))
            return {_LOADER: f"{_LOADER}: {'; '.join(details)}"}
        return {}

    def _another_run(self, changed: list[str]) -> ConfigError:
        more = [f"and {len(changed) - _MOST_LISTED} more"] * (len(changed) > _MOST_LISTED)
        lines = "".join(f"\n  {line}" for line in (*changed[:_MOST_LISTED], *more))
        return ConfigError(
            f"{self.folder.path} holds the checkpoints of another run. These differ:{lines}\n"
            "For a new run, use another checkpoint_dir. To go on from that run's checkpoint with "
            'these changes, pass resume="anyway".'
        )


def _frozen_paths(states: Any) -> dict[str, list[str]]:
    outlines = {name: state.structure.outline for name, state in states_of(states).items()}
    return {name: [x.path for x in leaves(model) if x.frozen] for name, model in outlines.items()}


def _with_frozen(paths: dict[str, list[str]], name: str, item: Any) -> Any:
    if not isinstance(item, TrainState):
        return item
    return item.replace(model=set_frozen(unfreeze(item.module()), set(paths[name]), True))


def _as_process_0_finds(changed: dict[str, str]) -> dict[str, str]:
    """Only its data were saved. The weights come last, since there may be many of them."""
    names = sorted(changed, key=lambda what: what.startswith("the starting weights"))
    theirs = exchange("resuming", [what[:200] for what in names[:_MOST_LISTED]])[0]
    return {what: changed.get(what, what) for what in (theirs if jax.process_index() else names)}


def _with_new_hyperparams(given: Any, changed: Any, name: str, item: Any) -> Any:
    """A checkpoint holds the injected hyperparameters, which would undo a change to them."""
    if not isinstance(item, TrainState):
        return item
    own = hyperparams_of(states_of(given)[name])
    new = {k: x for k, x in own.items() if f"the optimiser's {join(name, k)}" in changed}
    return item.replace(hyperparams=new) if new else item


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
