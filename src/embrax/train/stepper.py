"""The programs behind a train step: one for each model and batch, and their arguments."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import as_dtype, available_dtype
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError
from embrax.core.numerics.precision import as_autocast_dtype, autocast_dtype
from embrax.core.tracing import is_top_level, is_traced
from embrax.kernels.rewrite.options import compiler_options, is_tuned_for_cpu
from embrax.parallel.batch import (
    Rows,
    describe_batch,
    describe_placed,
    place_batch,
    require_no_model,
)
from embrax.parallel.devices import by_rows, described, replicated
from embrax.parallel.extras import Extras
from embrax.parallel.virtual import options_for
from embrax.train.objective import Objective, Precision
from embrax.train.reports import Update, add_reports, as_reports
from embrax.train.rounding import TargetWatch
from embrax.train.state.guard import choose
from embrax.train.state.packed import Packed
from embrax.train.state.structure import Structure
from embrax.train.strategies.engines import Step
from embrax.train.strategies.placement import describe_state, place_state, shardings
from embrax.train.strategies.protocol import Strategy, require_strategy

_FIRST_SCALE, _LARGEST_SCALE, _GROWTH_INTERVAL = 2.0**15, 2.0**24, 2000
_IN_FLIGHT = 4
_FLOAT16 = np.dtype(np.float16)


def _rescaled(scaling: dict[str, Array], finite: Array) -> dict[str, Array]:
    """Halves the loss scale after an overflow, and doubles it after a long run without one."""
    streak = jnp.where(finite, scaling["streak"] + 1, 0)
    factor = jnp.where(finite, jnp.where(streak >= _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
    scale = jnp.clip(scaling["scale"] * factor, 1.0, _LARGEST_SCALE)
    return {"scale": scale, "streak": streak % _GROWTH_INTERVAL}


def _precision(compute_dtype: DTypeLike | None, autocast: DTypeLike | None) -> Precision:
    if compute_dtype is not None:
        if not jnp.issubdtype(as_dtype(compute_dtype), jnp.floating):
            raise ConfigError(
                f"compute_dtype must be floating, such as jnp.bfloat16, but got {compute_dtype}."
            )
        if autocast is not None:
            raise ConfigError(
                "autocast and compute_dtype both set the precision. Pass autocast alone."
            )
        compute_dtype = available_dtype(compute_dtype)
    return Precision(compute_dtype, as_autocast_dtype(autocast), TargetWatch(compute_dtype))


class Stepper:
    """Takes the arguments of `make_train_step`, and steps packed states."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        strategy: Strategy | None = None,
        accumulate: int = 1,
        compute_dtype: DTypeLike | None = None,
        donate: bool = False,
        autocast: DTypeLike | None = None,
        report: Sequence[str] = (),
    ) -> None:
        if not callable(loss_fn):
            raise ConfigError(f"loss_fn must be a function of (model, batch), but got {loss_fn!r}.")
        require_strategy(strategy)
        self.strategy, self.mesh = strategy, None if strategy is None else strategy.mesh
        self.traces: list[tuple[Structure, str]] = []
        self._loss_fn, self._donate = loss_fn, bool(donate)
        self._accumulate = require_positive("accumulate", accumulate)
        self._report, self._extras = as_reports(report), Extras(self.mesh)
        self._asked = _precision(compute_dtype, autocast)
        self._has_float16 = any(x is not None and x == _FLOAT16 for x in self._asked[:2])
        self._settings = f"{strategy}, accumulate={accumulate}, dtypes {self._asked[:2]}"
        self._programs: dict[Any, Any] = {}
        devices = self.mesh.local_devices if self.mesh else []
        self._splits_cpu = len(devices) > 1 and devices[0].platform == "cpu"
        self._running: collections.deque[Array] = collections.deque()

    @property
    def _precision(self) -> Precision:
        """A step that has no `autocast` of its own follows the block that it is called in."""
        is_own = self._asked.autocast is not None
        return self._asked if is_own else self._asked._replace(autocast=autocast_dtype())

    def prepare(self, state: Packed) -> Packed:
        state = self._with_scaling(state, jax.device_put)
        if state.placed_for is self:
            return state
        if state.stack_axis:
            raise ConfigError(
                "This state has a leading axis of members or devices. Map the step over that, as "
                "in jax.vmap(step, (0, None)), and give fit the result as train_step=."
            )
        return place_state(state, self.strategy)

    def run(
        self, given: Packed, batch: Any, extra: Any = (), shares: tuple[int, ...] | None = None
    ) -> tuple[Packed, dict[str, Array], int]:
        """The next state, the metrics, and the rows of the global batch."""
        model, step = given.structure.description, self._settings
        batch, rows = place_batch(batch, self.mesh, "taking a step", shares, model=model, step=step)
        state = self.prepare(given)
        if extra and self._donate:  # As in step(state, batch, state.model).
            donated = set(map(id, jax.tree.leaves(state.changing)))
            extra = jax.tree.map(lambda x: jnp.copy(x) if id(x) in donated else x, extra)
        program, arguments = self._program(state, rows, batch, extra and self._extras.place(extra))
        changing, metrics = program(*arguments)
        traced = is_traced(changing[1])
        given.is_donated = self._donate and not traced
        if self._splits_cpu and not traced:
            self._pace(metrics["skipped"])
        self._asked.watch.check(batch)
        state = state.holding(changing, state.constant, None if traced else self)
        return state, metrics, rows.total

    def describe(self, state: Packed, batch: Any, extra: Any = ()) -> tuple[Any, tuple[Any, ...]]:
        """The program that `run` calls, and the shapes and places of its arguments."""
        state = describe_state(self._with_scaling(state, described), self.strategy)
        batch, rows = describe_placed(batch, self.mesh)
        return self._program(state, rows, batch, self._extras.describe(extra))

    def _pace(self, result: Array) -> None:
        """Keeps the queue of steps short.

        When a CPU device's queue is full, XLA makes one of its own threads wait for room. With no
        more cores than devices, a running step's collective needs that thread, and never ends.
        """
        self._running.append(result)
        if len(self._running) > _IN_FLIGHT and not (oldest := self._running.popleft()).is_deleted():
            oldest.block_until_ready()

    def _with_scaling(self, state: Packed, place: Callable[[Any], Any]) -> Packed:
        """The state with a loss scale if this step is in float16, and else without."""
        scales = self._has_float16 or (
            self._asked.autocast is None and autocast_dtype() is _FLOAT16
        )
        if scales == bool(state.scaling):
            return state
        fresh = {"scale": np.float32(_FIRST_SCALE), "streak": np.int32(0)}
        scaling = jax.tree.map(place, fresh) if scales else {}
        return dataclasses.replace(state, scaling=scaling, placed_for=None)

    def _program(
        self, state: Packed, rows: Rows, batch: Any, extra: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        arguments = rows, state.changing, state.constant, batch, extra
        on_cpu = not is_traced(state.step) and is_tuned_for_cpu(
            getattr(state.step, "sharding", None)
        )
        shapes = on_cpu and (rows, *[x.shape for x in jax.tree.leaves(batch)])
        key = state.structure, shapes, bool(state.scaling)
        program = self._programs.get(key)
        if program is None:
            program = self._programs[key] = self._compile(state, on_cpu, arguments)
        return program, arguments

    def _compile(self, state: Packed, on_cpu: bool, arguments: tuple[Any, ...]) -> Any:
        options: dict[str, Any] = {"static_argnums": 0, "donate_argnums": (1,) * self._donate}
        specs = []
        state.structure.warn_of_misuse()
        if self.strategy is not None:
            mesh, (changing, constant) = self.strategy.mesh, shardings(self.strategy, state)
            options["in_shardings"] = changing, constant, by_rows(mesh), None
            options["out_shardings"] = changing, replicated(mesh)
            if is_top_level():
                options["compiler_options"] = options_for(mesh.devices.flat[0])
            specs = [sharding.spec for sharding in changing[0].weights]
        step = functools.partial(self._step, state.structure, specs, on_cpu)
        step.__name__ = "train_step"  # type: ignore[attr-defined]
        if on_cpu:  # The second jit finds this trace in JAX's cache.
            jaxpr = jax.jit(step, **options).trace(*arguments).jaxpr
            options["compiler_options"] = compiler_options(jaxpr)
        return jax.jit(step, **options)

    def step_on(self, state: Packed, rows: Rows, batch: Any, extra: Any, on_cpu: bool) -> Step:
        key = jax.random.fold_in(state.rng(), state.step)
        arrays = state.fixed, extra, state.step, key, state.scaling.get("scale")
        objective = Objective(
            self._loss_fn, state.structure, self._precision, *arrays, on_cpu, total_rows=rows.total
        )
        axes = self.strategy.batch_axes if self.strategy else ()
        return Step(objective, batch, rows, self._accumulate, self.mesh, axes)

    def _step(
        self,
        structure: Structure,
        specs: list[Any],
        on_cpu: bool,
        rows: Rows,
        changing: Any,
        constant: Any,
        batch: Any,
        extra: Any,
    ) -> tuple[Any, dict[str, Array]]:
        if self._accumulate > 1 or (self.mesh is not None and self.mesh.size > 1):
            require_no_model(batch)
        self.traces.append((structure, describe_batch(rows.unpadded(batch))))
        state = Packed(structure, *changing, *constant)
        copies = self.strategy.num_devices if self.strategy and self.strategy.keeps_replicas else 0
        step = dataclasses.replace(self.step_on(state, rows, batch, extra, on_cpu), specs=specs)
        old, scaling = state.variables, state.scaling
        if self.strategy is None:
            found = step.gradients(old)
            new = step.optimize(old, found)
        else:
            new, found = self.strategy.update(step, old)
        buffers, own = choose(found.finite, (found.buffers, new.own), (old.buffers, old.own))
        metrics = {name: x.value for name, x in {"loss": found.loss, **found.metrics}.items()}
        add_reports(metrics, self._report, Update(found.grads, old.weights, new.weights, copies))
        metrics["skipped"] = ~found.finite
        if scaling:
            metrics["loss_scale"], scaling = scaling["scale"], _rescaled(scaling, found.finite)
        return (new._replace(buffers=buffers, own=own), state.step + 1, scaling), metrics
