"""A moving average of the weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import widen
from embrax.core.checks import require_probability
from embrax.core.errors import ConfigError
from embrax.core.node import ties
from embrax.parallel.devices import put
from embrax.train.loop.run import Callback, Run, peek
from embrax.train.state.packed import Packed
from embrax.train.state.trees import state_named


@jax.jit
def _blend(average: Any, weights: Any, rate: float) -> Any:
    return jax.tree.map(lambda a, w: a + rate * (widen(w) - a), average, weights)


class MovingAverage(Callback):
    """Keeps `average = decay * average + (1 - decay) * weights`, starting from the first weights.

    `model` has the averaged parameters, and the run's latest buffers. So has what
    `ex.load(model, checkpoint, prefix="average")` gives. With `validate=True`, `fit` validates
    that model. Among several states, `of` names the one to average.
    """

    def __init__(self, decay: float = 0.999, *, validate: bool = False, of: str | int = "") -> None:
        self.decay = require_probability("decay", decay)
        self.validate, self.of = bool(validate), str(of)
        self._run: Run | None = None
        self._average: tuple[Any, ...] = ()
        self._is_placed = False
        self._loaded: Mapping[str, Any] | None = None

    def _state(self, run: Run) -> Packed:
        return state_named(peek(run), self.of, "MovingAverage")

    def on_start(self, run: Run) -> None:
        state = self._state(run)
        if self._loaded is not None:
            packed = state.structure.pack(self._loaded, state.stack_axis)
            self._average = tuple(map(np.asarray, packed))
        elif not (run.step and self._run and self._state(self._run).structure == state.structure):
            self._average = tuple(jnp.copy(widen(x)) for x in state.merged("weights"))
        self._run, self._loaded, self._is_placed = run, None, False

    def on_step(self, run: Run) -> None:
        weights = self._state(run).merged("weights")
        if not self._is_placed:  # The first step may have moved the weights.
            pairs = zip(self._average, weights, strict=True)
            self._average = tuple(put(a, w.sharding) if w.committed else a for a, w in pairs)
            self._is_placed = True
        self._average = _blend(self._average, weights, 1 - self.decay)

    def model_for(self, state: Packed) -> Any:
        pairs = zip(self._average, state.variables.weights, strict=True)
        return state.model(tuple(jnp.asarray(a, w.dtype) for a, w in pairs))

    @property
    def model(self) -> Any:
        if self._run is None:
            raise ConfigError("There is no average yet. Pass this callback to ex.fit first.")
        return self.model_for(state_named(self._run.state, self.of, "MovingAverage"))

    def state_dict(self) -> dict[str, Any]:
        if self._run is None:
            return {}
        state = self._state(self._run)
        arrays = state.structure.by_path(self._average, state.stack_axis)
        links = ties(state.structure.outline()).items()
        return arrays | {alias: arrays[source] for alias, source in links if source in arrays}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state
