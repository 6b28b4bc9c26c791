"""A moving average of the weights."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import widen
from embrax.core.checks import require_probability
from embrax.core.errors import ConfigError
from embrax.core.module.bundle import unbundled
from embrax.core.node import Node, leaves, modules, set_leaves, ties
from embrax.core.paths import join
from embrax.core.processes import local_copy
from embrax.parallel.devices import beside, put
from embrax.train.fit.callbacks.base import Callback, Run, peek
from embrax.train.state import TrainState
from embrax.train.states import state_named


def _followed(state: TrainState) -> tuple[Any, dict[str, Any]]:
    """The packed weights, and by path the statistics that were gathered under them."""
    buffers = zip(state.structure.buffers, state.merged("buffers"), strict=True)
    return state.merged("weights"), {
        k: x for k, x in buffers if k.endswith(("running_mean", "running_var"))
    }


@jax.jit
def _sum_of_bits(weights: Any) -> Any:
    words = (jax.lax.bitcast_convert_type(widen(x.real), np.uint32) for x in weights)
    return sum((x.sum(dtype=np.uint32) for x in words), np.uint32(0))


@jax.jit
def _blend(average: Any, now: Any, bits_before: Any, rate: Any) -> Any:
    """A step that was skipped, or that only gathered gradients, is no update."""
    bits = _sum_of_bits(now[0])
    rate = jnp.where(bits == bits_before, 0, rate)
    return jax.tree.map(
        lambda a, x: (a + rate * (widen(x) - a)).astype(a.dtype), average, now
    ), bits


def _fitted_buffers(model: Node) -> dict[str, Any]:
    """Those that follow from the weights, as the vectors of a spectral norm do."""
    layers = ((path, x) for path, x in modules(model) if hasattr(type(x), "fitted_buffers"))
    return {join(path, k): value for path, x in layers for k, value in x.fitted_buffers().items()}  # type: ignore[attr-defined]


class MovingAverage(Callback):
    """Keeps `average = decay * average + (1 - decay) * weights` over the optimiser's updates.

    It starts from the first weights, and averages a norm's running statistics with them. `model`
    is the result, as is what `ex.load(model, checkpoint, prefix="average")` gives. With
    `validate=True`, `fit` validates that model. Among several states, `of` names one.
    """

    def __init__(self, decay: float = 0.999, *, validate: bool = False, of: str | int = "") -> None:
        self.decay = require_probability("decay", decay)
        self.validate, self.of = bool(validate), str(of)
        self._run: Any = None
        self._loaded: Mapping[str, Any] = {}

    def _state(self) -> TrainState:
        return state_named(peek(self._run), self.of, "MovingAverage")

    def _by_path(self) -> Any:
        return self._structure.packing.unpack(self._average[0], self._axis) | self._average[1]

    def _follow(self, state: TrainState, known: Mapping[str, Any]) -> None:
        """Holds the `known` averages as `state` holds its arrays. Others start from those."""
        self._structure, self._axis = state.structure, state.packed.member_axes
        packing, now = state.structure.packing, _followed(state)
        start = packing.unpack(now[0], self._axis) | now[1]
        for path, x in start.items():
            start[path] = widen(
                known[path] if path in known and known[path].shape == x.shape else x
            )
        packed = packing.pack(start, self._axis), {path: jnp.copy(start[path]) for path in now[1]}
        self._average: Any = jax.tree.map(
            lambda a, x: put(a, x.sharding) if x.committed else a, packed, now
        )
        self._place = state.packed.step.sharding
        self._frozen = dict(zip(state.structure.fixed, state.packed.fixed, strict=True))

    def on_start(self, run: Run) -> None:
        if self.validate and not run.has_validation:
            raise ConfigError(
                "MovingAverage(validate=True) is for validation. Pass validation=batches with it."
            )
        known = self._loaded or (self._by_path() if self._run and run.step else {})
        self._run, self._loaded = run, {}
        self._follow(self._state(), known)
        self._bits = _sum_of_bits(self._state().merged("weights"))

    def on_step(self, run: Run) -> None:
        state = self._state()
        if state.structure is not self._structure or state.packed.step.sharding != self._place:
            self._follow(state, self._frozen | self._by_path())
            self._bits = beside(self._bits, state.packed.step)
        self._average, self._bits = _blend(
            self._average, _followed(state), self._bits, 1 - self.decay
        )

    def _module(self) -> tuple[Node, dict[str, Any]]:
        """The averaged model, and the buffers that were fitted to it."""
        model = self._state().module()
        dtypes = {x.path: x.value.dtype for x in leaves(model)}
        model = set_leaves(
            model,
            {k: local_copy(x.astype(dtypes[k])) for k, x in self._by_path().items() if k in dtypes},
        )
        fitted = (jax.vmap(_fitted_buffers) if self._axis else _fitted_buffers)(model)
        return set_leaves(model, fitted), fitted

    @property
    def model(self) -> Any:
        if self._run is None:
            raise ConfigError("There is no average yet. Pass this callback to ex.fit first.")
        self._run.state = peek(self._run)  # So that no later step reuses the model's buffers.
        return unbundled(self._module()[0])

    def models_to_validate(self) -> dict[str, Any]:
        return {self.of: unbundled(self._module()[0])} if self.validate else {}

    def saved_model(self) -> tuple[str, str]:
        return "average", self.of

    def state_dict(self) -> dict[str, Any]:
        if self._run is None:
            return {}
        model, fitted = self._module()
        arrays: dict[str, Any] = self._by_path() | fitted
        return arrays | {alias: arrays[x] for alias, x in ties(model).items() if x in arrays}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loaded = state
