"""The train step: one compiled program for each model and batch, and the arguments that it gets."""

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

from embrax.core.checks import require_at_least, require_positive
from embrax.core.errors import ConfigError, warn
from embrax.core.forward import faults
from embrax.core.forward.closed_over import ClosedOver, code_of
from embrax.core.launchers import require_joined
from embrax.core.notice import compiling
from embrax.core.numerics.mean import Sum
from embrax.core.numerics.precision import as_autocast_dtype, autocast_dtype
from embrax.core.tracing import is_in_loop, is_top_level
from embrax.kernels.rewrite.options import compiler_options, is_tuned_for_cpu
from embrax.parallel.batch import (
    Rows,
    describe_batch,
    describe_placed,
    place_batch,
    require_no_model,
)
from embrax.parallel.devices import beside, by_rows, described, replicated
from embrax.parallel.extras import ExtraPlacer
from embrax.parallel.virtual import options_for
from embrax.train import parts
from embrax.train.arrays import Packed
from embrax.train.diagnose import first_non_finite_in_step
from embrax.train.gradients import Objective
from embrax.train.health import HEALTHY, Supervision, Unread, choose, next_status, supervision
from embrax.train.loss_scale import fresh_scaling, rescaled
from embrax.train.optimizers import require_patient_plateau
from embrax.train.reports import Update, add_reports, as_reports
from embrax.train.results import BareScalar, Scattered
from embrax.train.state import M, TrainState, require_state
from embrax.train.strategies.engines import StepContext
from embrax.train.strategies.placement import describe_state, place_state, shardings
from embrax.train.strategies.protocol import Strategy, require_strategy
from embrax.train.structure import Structure

_NAME = "A train step"
_IN_FLIGHT, _MANY_RETRACES = 4, 5


def make_train_step(
    loss_fn: Callable[..., Any],
    strategy: Strategy | None = None,
    accumulate: int = 1,
    *,
    autocast: DTypeLike | None = None,
    donate: bool = False,
    report: Sequence[str] = (),
    max_skipped: int | None = 0,
) -> "TrainStep":
    """A compiled `step(state, batch, *extra) -> (state, metrics)` that places its own arguments.

    A batch is any pytree of arrays, or `None`. An extra, such as another model, is whole on every
    device and gets no gradient. `metrics` has `"loss"`, `"skipped"` and the loss's own metrics.
    No call waits for the device, so the error of a step comes from a later call, or from reading
    the state. It holds the last good state as `.state`.

    Args:
        loss_fn: `loss_fn(model, batch, *extra)` gives a scalar, per-example losses, an `ex.Mean`
            or an `ex.Sum`, alone or as `(loss, {name: metric})`. It runs under `ex.apply`.
        strategy: How to use many devices, such as `ex.Synchronous()`.
        accumulate: Runs the batch as so many slices in turn, for one update.
        autocast: Runs the loss under `ex.autocast` with this dtype. float16 also scales the loss.
        donate: Reuses the old state's memory, after which that state cannot be used.
        report: Adds any of the metrics `"grad_norm"`, `"param_norm"` and `"update_norm"`.
        max_skipped: How many steps in a row that are not finite are passed over, or `None` for any
            number. The next is a `NonFiniteError`. A float16 overflow does not count, nor does a
            batch in which no label counts.

    >>> import optax
    >>> step = make_train_step(lambda model, x: ((model["mean"] - x) ** 2).mean())
    >>> state = TrainState.create({"mean": 0.0}, optax.sgd(0.5), jax.random.key(0))
    >>> state, metrics = step(state, np.array([1.0, 3.0]))
    >>> float(metrics["loss"]), float(state.model["mean"])
    (5.0, 2.0)
    """
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn must be a function of (model, batch), but got {loss_fn!r}.")
    require_strategy(strategy)
    return TrainStep(
        loss_fn,
        strategy,
        require_positive("accumulate", accumulate),
        as_autocast_dtype(autocast),
        bool(donate),
        as_reports(report),
        max_skipped if max_skipped is None else require_at_least("max_skipped", max_skipped, 0),
    )


@dataclasses.dataclass(eq=False, repr=False)
class TrainStep:
    """What `make_train_step` returns."""

    loss_fn: Callable[..., Any]
    strategy: Strategy | None
    accumulate: int
    autocast: Any
    donate: bool
    report: tuple[str, ...]
    max_skipped: int | None

    def __post_init__(self) -> None:
        self.__name__ = "train_step"
        self.traces: list[str] = []
        """The batch of each program so far."""
        self._mesh = mesh = None if self.strategy is None else self.strategy.mesh
        self._settings = f"{self.strategy}, accumulate={self.accumulate}, autocast={self.autocast}"
        self._extras, self._programs = ExtraPlacer(mesh), dict[Any, Any]()
        self._closed_over, self._retraces = ClosedOver([]), 0
        self._parts = parts.StepCheck(self._whole_and_halves, mesh, self.accumulate)
        devices = mesh.local_devices if mesh else []
        self._splits_cpu = len(devices) > 1 and devices[0].platform == "cpu"
        self._running: collections.deque[Array] = collections.deque()

    def __call__(
        self, state: TrainState[M], batch: Any = None, *extra: Any
    ) -> tuple[TrainState[M], dict[str, Array]]:
        given, fit, is_eager = require_state(state, _NAME), supervision.get(), is_top_level()
        shares = fit.shares if fit and fit.batch is batch else None
        agreed = {"model": given.structure.description, "step": self._settings}
        batch, rows = place_batch(
            batch, self._mesh, "taking a step", shares, self.accumulate, **agreed
        )
        state = self.prepare(given)
        if not is_eager and _layout(state) != _layout(given) and is_in_loop():
            raise ConfigError(
                "This step adds a loss scale or a strategy's arrays to the state, but a loop must "
                "keep its carry's structure. Call state = step.prepare(state) before the step."
            )
        if extra and self.donate:  # As in step(state, batch, state.model).
            donated = set(map(id, jax.tree.leaves(state.packed.changing)))
            extra = jax.tree.map(lambda x: jnp.copy(x) if id(x) in donated else x, extra)
        extra = extra and self._extras.place(extra)
        if changed := self._closed_over.changed():
            self._forget_programs(changed)

        status = state.status if is_eager else None
        arguments = rows, state.packed.changing, state.packed.constant, status, batch, extra
        traces, program = len(self.traces), self._program(state, arguments, fit)
        with compiling("the train step", is_eager and len(self.traces) > traces):
            is_due = is_eager and self._parts.is_due()
            if is_due and self._parts.rules_out_shards(state, batch, rows, extra):
                self._programs.clear()
                program = self._program(state, arguments, fit)
            changing, status, metrics, means = program(*arguments)

        new = TrainState(state.structure, Packed._make((*changing, *state.packed.constant)), state)
        if not is_eager:
            faults.report(status[:2])
            return new, metrics
        given.is_donated, new.placed_for = self.donate, self
        if fit is not None:
            fit.rows = rows.total
            fit.verdicts.append((status, metrics["skipped"]))
            fit.parts |= {id(metrics[name]): (metrics[name], x) for name, x in means.items()}
        if self._splits_cpu:
            self._pace(status)
        context_for = functools.partial(self._context, rows=rows)
        explain = functools.partial(
            first_non_finite_in_step, context_for, self._mesh, (batch, extra)
        )
        return new.after_step(Unread(status, explain)), metrics

    def prepare(self, state: TrainState[M]) -> TrainState[M]:
        """The state as a step returns it: on its devices, with all the arrays that it needs.

        A step does this itself. Call it before you carry a new state through `jax.lax.scan`.
        """
        if (
            require_state(state, _NAME).placed_for is self
            and bool(state.packed.scaling) == self._scales
        ):
            return state
        require_joined()
        if state.packed.member_axes:
            raise ConfigError(
                "This state has a leading axis of members or devices. Map the step over that, as "
                "in jax.vmap(step, (0, None)), and give fit the result as train_step=."
            )
        placed = place_state(self._for_training(state, jax.device_put), self.strategy)
        placed.status = beside(placed.status, placed.packed.step)
        return placed

    def lower(self, state: TrainState, batch: Any = None, *extra: Any) -> Any:
        """As `jax.jit(...).lower`, to inspect the program or its memory use.

        The state and the batch may come from `jax.eval_shape`. Nothing is allocated or moved.
        """
        program, arguments = self.describe(state, batch, extra)
        return program.lower(*arguments)

    def describe(self, state: TrainState, batch: Any, extra: Any) -> tuple[Any, tuple[Any, ...]]:
        """The program that a call runs, and the shapes and places of its arguments."""
        state = describe_state(
            self._for_training(require_state(state, _NAME), described), self.strategy
        )
        batch, rows = describe_placed(batch, self._mesh, self.accumulate)
        packed, status = state.packed, described(HEALTHY, state.packed.step.sharding)
        arguments = (
            rows,
            packed.changing,
            packed.constant,
            status,
            batch,
            self._extras.describe(extra),
        )
        return self._program(state, arguments, None), arguments

    @property
    def _dtype(self) -> Any:
        """A step that has no `autocast` of its own follows the block that it is called in."""
        return autocast_dtype() if self.autocast is None else self.autocast

    @property
    def _scales(self) -> bool:
        return self._dtype is not None and bool(self._dtype == np.float16)

    def _for_training(self, state: TrainState, place: Callable[[Any], Any]) -> TrainState:
        """The state with a loss scale if this step is in float16, and else without."""
        scaling = (
            (state.packed.scaling or jax.tree.map(place, fresh_scaling())) if self._scales else {}
        )
        new = TrainState(
            state.structure.but(shows_average=False), state.packed._replace(scaling=scaling), state
        )
        new.placed_for = state.placed_for
        return new

    def _pace(self, status: Array) -> None:
        """Keeps the queue of steps short.

        When a CPU device's queue is full, XLA makes one of its own threads wait for room. With no
        more cores than devices, a running step's collective needs that thread, and never ends.
        """
        self._running.append(status)
        if len(self._running) > _IN_FLIGHT:
            self._running.popleft().block_until_ready()

    def _forget_programs(self, changed: str) -> None:
        """A program holds the values that the loss closed over when it was traced."""
        self._programs.clear()
        self._parts.forget_program()
        self._retraces += 1
        if self._retraces == _MANY_RETRACES:
            warn(
                f"The train step keeps recompiling, as the loss reads {changed!r}, which keeps "
                "changing. Pass it as an extra argument, or use ex.current_step(model)."
            )

    def _program(
        self, state: TrainState, arguments: tuple[Any, ...], fit: Supervision | None
    ) -> Any:
        structure, rows, batch = state.structure, arguments[0], arguments[4]
        on_cpu = is_top_level() and is_tuned_for_cpu(getattr(state.packed.step, "sharding", None))
        shapes = (rows, *[x.shape for x in jax.tree.leaves(batch)]) if on_cpu else bool(rows.total)
        limit = fit.max_skipped if fit and self.max_skipped == 0 else self.max_skipped
        key = structure, shapes, bool(state.packed.scaling), bool(fit), limit
        if (program := self._programs.get(key)) is not None:
            return program
        if not structure.weights and not structure.buffers:
            raise ConfigError(
                "The model has nothing to train: all its parameters are frozen, or it has none. "
                "Unfreeze some with ex.unfreeze(model, pattern), and make the state again."
            )
        require_patient_plateau(structure)
        options: dict[str, Any] = {"static_argnums": 0, "donate_argnums": (1,) * self.donate}
        specs: list[Any] = []
        if self.strategy is not None:
            mesh, layout = self.strategy.mesh, shardings(self.strategy, structure, state.packed)
            whole, specs = replicated(mesh), [x.spec for x in layout.variables.weights]  # type: ignore[attr-defined]
            of_batch = by_rows(mesh) if rows.total else whole
            options["in_shardings"] = layout.changing, layout.constant, whole, of_batch, None
            options["out_shardings"] = layout.changing, whole, whole, whole
            if is_top_level():
                options["compiler_options"] = options_for(mesh.devices.flat[0])
        step = functools.partial(self._step, structure, specs, on_cpu, bool(fit), limit)
        step.__name__ = self.__name__  # type: ignore[attr-defined]
        if not jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            jaxpr = jax.jit(step, **options).trace(*arguments).jaxpr
            options |= {"compiler_options": compiler_options(jaxpr)} if on_cpu else {}
        self._closed_over = ClosedOver([self.loss_fn, *code_of(structure.outline)])
        self._programs[key] = jax.jit(step, **options)  # It finds that trace in JAX's cache.
        return self._programs[key]

    def _context(
        self, structure: Structure, packed: Packed, batch: Any, extra: Any, rows: Rows, **more: Any
    ) -> StepContext:
        key = jax.random.fold_in(TrainState(structure, packed).rng, packed.step)
        arrays = packed.fixed, extra, packed.step, key, packed.scaling.get("scale")
        objective = Objective(self.loss_fn, structure, self._dtype, *arrays, rows.total, **more)
        axes = self.strategy.batch_axes if self.strategy else ()
        return StepContext(objective, batch, rows, self.accumulate, self._mesh, axes)

    def _whole_and_halves(self, state: TrainState, extra: Any, rows: Any, seed: Any) -> Any:
        """The loss on a few `rows` as `parts.StepCheck` needs it."""
        step = self._context(state.structure, state.packed, rows, extra, Rows(((0, parts.ROWS),)))
        plain: Any = {"autocast": None, "in_eval_mode": True, "key": jax.random.key(seed)}
        weights, _, buffers, _ = state.packed.variables
        return dataclasses.replace(step.objective, **plain).whole_and_halves(weights, buffers, rows)

    def _step(
        self,
        structure: Structure,
        specs: list[Any],
        on_cpu: bool,
        keeps_means: bool,
        max_skipped: int | None,
        rows: Rows,
        changing: Any,
        constant: Any,
        status: Array | None,
        batch: Any,
        extra: Any,
    ) -> tuple[Any, ...]:
        """The program. Under the user's own transform it gets no `status`, and never halts."""
        if self.accumulate > 1 or (self._mesh is not None and self._mesh.size > 1):
            require_no_model(batch)
        self.traces.append(describe_batch(rows.unpadded(batch)))
        packed = Packed(*changing, *constant)
        is_halted = status is not None and faults.is_error(status)
        step = self._context(
            structure, packed, batch, extra, rows, on_cpu=on_cpu, is_halted=is_halted
        )
        step = dataclasses.replace(step, specs=specs, may_use_shards=self._parts.may_use_shards)
        old, scaling = packed.variables, packed.scaling
        if self.strategy is None:
            found = step.gradients(old)
            new = step.optimize(old, found)
        else:
            new, found = self.strategy.update(step, old)
        buffers, own = choose(found.finite, (found.buffers, new.own), (old.buffers, old.own))

        means = {"loss": found.loss, **found.metrics}
        means = {k: x.in_order() if isinstance(x, Scattered) else x for k, x in means.items()}
        metrics = {name: x.value for name, x in means.items()}
        copies = self.strategy.num_devices if self.strategy and structure.has_replicas else 0
        add_reports(metrics, self.report, Update(found.grads, old.weights, new.weights, copies))
        metrics["skipped"] = ~found.finite

        is_excused = not isinstance(found.loss, Sum) and found.loss.count == 0
        is_excused |= found.fault is not None and found.fault[0] == faults.NO_LABEL_COUNTED
        if scaling:  # While the scale can still fall, an overflow is its normal working.
            metrics["loss_scale"] = scaling["scale"]
            scaling = choose(is_excused | is_halted, scaling, rescaled(scaling, found.finite))
            is_excused |= (metrics["loss_scale"] > 1) & jnp.isfinite(metrics["loss"])
        before = jnp.asarray(HEALTHY) if status is None else status
        after = next_status(before, found.fault, found.finite, is_excused, max_skipped)
        count = packed.step + (1 if status is None else ~faults.is_error(after))
        means = {
            k: x
            for k, x in means.items()
            if keeps_means
            and type(x) is not BareScalar
            and not jnp.ndim(jax.tree.leaves(metrics[k])[0])
        }
        return (new._replace(buffers=buffers, own=own), count, scaling), after, metrics, means


def _layout(state: TrainState) -> Any:
    return state.structure, bool(state.packed.scaling)
