"""The train step."""

import collections
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import as_dtype, available_dtype
from embrax.core.checks import require_positive
from embrax.core.errors import ConfigError
from embrax.core.precision import as_autocast_dtype, autocast_dtype
from embrax.core.tracing import is_top_level, is_traced
from embrax.kernels.rewrite.options import compiler_options, is_on_cpu
from embrax.kernels.switch import uses_reference
from embrax.parallel.batch import Rows, describe_batch, describe_placed, place_batch
from embrax.parallel.devices import by_rows, described, replicated
from embrax.parallel.strategies import Asynchronous, LocalSGD, Strategy, require_strategy
from embrax.train import rules
from embrax.train.engines import Work
from embrax.train.objective import Objective, Precision
from embrax.train.placement import describe_state, place_state, shardings
from embrax.train.plan import Plan
from embrax.train.rounding import TargetWatch
from embrax.train.state import Moving, Still, TrainState

_FIRST_SCALE, _LARGEST_SCALE, _GROWTH_INTERVAL = 2.0**15, 2.0**24, 2000
_IN_FLIGHT = 4
_FLOAT16 = np.dtype(np.float16)

Arguments: TypeAlias = tuple[Rows, Moving, Still, Any]


def _rescaled(scaling: dict[str, Array], finite: Array) -> dict[str, Array]:
    """Halves the loss scale after an overflow, and doubles it after a long run without one."""
    streak = jnp.where(finite, scaling["streak"] + 1, 0)
    factor = jnp.where(finite, jnp.where(streak >= _GROWTH_INTERVAL, 2.0, 1.0), 0.5)
    scale = jnp.clip(scaling["scale"] * factor, 1.0, _LARGEST_SCALE)
    return {"scale": scale, "streak": streak % _GROWTH_INTERVAL}


def _is_split_cpu(mesh: Any) -> bool:
    return len(mesh.local_devices) > 1 and mesh.local_devices[0].platform == "cpu"


class TrainStep:
    """A compiled `(state, batch) -> (state, metrics)`. `make_train_step` makes one."""

    def __init__(
        self,
        loss_fn: Callable[..., Any],
        strategy: Strategy | None,
        accumulate: int,
        compute_dtype: Any,
        donate: bool,
        autocast: Any,
    ) -> None:
        self._loss_fn, self._strategy, self._accumulate = loss_fn, strategy, accumulate
        self._asked, self._donate = (
            Precision(compute_dtype, autocast, TargetWatch(compute_dtype)),
            donate,
        )
        self._mesh = None if strategy is None else strategy._mesh
        self._settings = (
            f"{strategy}, accumulate={accumulate}, compute_dtype={compute_dtype}, "
            f"autocast={autocast}"
        )
        self._programs: dict[tuple[Plan, Any, bool], Any] = {}
        self._traces: list[tuple[Plan, str]] = []
        self._splits_cpu = self._mesh is not None and _is_split_cpu(self._mesh)
        self._running: collections.deque[Array] = collections.deque()

    def __call__(self, state: TrainState, batch: Any) -> tuple[TrainState, dict[str, Array]]:
        return self._run(state, batch, None)[:2]

    def lower(self, state: TrainState, batch: Any) -> Any:
        """As `jax.jit(...).lower`, to inspect the program or its memory use.

        The state and the batch may come from `jax.eval_shape`. Nothing is allocated or moved.
        """
        program, arguments = self._describe(state, batch)
        return program.lower(*arguments)

    @property
    def _precision(self) -> Precision:
        """A step that has no `autocast` of its own follows the block that it is called in."""
        is_own = self._asked.autocast is not None
        return self._asked if is_own else self._asked._replace(autocast=autocast_dtype())

    def _run(
        self, state: TrainState, batch: Any, shares: tuple[int, ...] | None
    ) -> tuple[TrainState, dict[str, Array], int]:
        """Also gives the rows of the global batch."""
        program, arguments = self._prepare(state, batch, shares)
        moving, metrics = program(*arguments)
        traced = is_traced(moving.step)
        state._donated = self._donate and not traced
        if self._splits_cpu and not traced:
            self._pace(metrics["skipped"])
        rows, _, still, batch = arguments
        self._asked.watch.check(batch)
        return TrainState(state._plan, moving, still, None if traced else self), metrics, rows.total

    def _pace(self, result: Array) -> None:
        """Keeps the queue of steps short.

        When a CPU device's queue is full, XLA makes one of its own threads wait for room. With no
        more cores than devices, a running step's collective needs that thread, and never ends.
        """
        self._running.append(result)
        if len(self._running) > _IN_FLIGHT and not (oldest := self._running.popleft()).is_deleted():
            oldest.block_until_ready()

    def _with_scaling(self, state: TrainState, place: Callable[[Any], Any]) -> TrainState:
        """The state with a loss scale if this step is in float16, and else without."""
        if not isinstance(state, TrainState):
            raise ConfigError(
                f"A train step takes (state, batch), but its state is a {type(state).__name__}. "
                "Make one with ex.TrainState.create(model, optimizer, rng)."
            )
        moving, scales = (
            state._alive(),
            any(x is not None and x == _FLOAT16 for x in self._precision[:2]),
        )
        if scales == bool(moving.scaling):
            return state
        fresh = {"scale": np.float32(_FIRST_SCALE), "streak": np.int32(0)}
        scaling = jax.tree.map(place, fresh) if scales else {}
        return TrainState(state._plan, moving._replace(scaling=scaling), state._still)

    def _prepare(
        self, state: TrainState, batch: Any, shares: tuple[int, ...] | None
    ) -> tuple[Any, Arguments]:
        state = self._with_scaling(state, jax.device_put)
        model = state._plan.description
        batch, rows = place_batch(
            batch, self._mesh, "taking a step", shares, model=model, step=self._settings
        )
        if state._home is not self:
            state = place_state(state, self._strategy)
        return self._program(state, rows, batch)

    def _describe(self, state: TrainState, batch: Any) -> tuple[Any, Arguments]:
        """As `_prepare`, with shapes in place of the arrays."""
        state = describe_state(self._with_scaling(state, described), self._strategy)
        batch, rows = describe_placed(batch, self._mesh)
        return self._program(state, rows, batch)

    def _program(self, state: TrainState, rows: Rows, batch: Any) -> tuple[Any, Arguments]:
        arguments = rows, state._moving, state._still, batch
        # Under a transform, the platform and the compiler's options are the caller's to choose.
        on_cpu = is_top_level() and is_on_cpu(arguments[1].step) and not uses_reference()
        shapes = on_cpu and (rows, *((x.shape, x.dtype) for x in jax.tree.leaves(batch)))
        key = state._plan, shapes, bool(state._moving.scaling)
        program = self._programs.get(key)
        if program is None:
            program = self._programs[key] = self._compile(state, on_cpu, arguments)
        return program, arguments

    def _compile(self, state: TrainState, on_cpu: bool, arguments: tuple[Any, ...]) -> Any:
        options: dict[str, Any] = {"static_argnums": 0, "donate_argnums": (1,) * self._donate}
        layout = None
        if self._strategy is not None:
            mesh = self._strategy._mesh
            layout, still = shardings(self._strategy, state._plan, state._moving, state._still)
            options["in_shardings"] = layout, still, by_rows(mesh)
            options["out_shardings"] = layout, replicated(mesh)
        step = functools.partial(self._step, state._plan, layout, on_cpu)
        step.__name__ = "train_step"  # type: ignore[attr-defined]
        if on_cpu:  # The second jit finds this trace in JAX's cache.
            jaxpr = jax.jit(step, **options).trace(*arguments).jaxpr
            options["compiler_options"] = compiler_options(jaxpr)
        return jax.jit(step, **options)

    def _work(
        self, plan: Plan, rows: Rows, moving: Moving, still: Still, batch: Any, on_cpu: bool = False
    ) -> Work:
        key = jax.random.fold_in(
            jax.random.wrap_key_data(still.key, impl=plan.key_impl), moving.step
        )
        scale = moving.scaling.get("scale")
        objective = Objective(self._loss_fn, plan, self._precision, still.fixed, key, scale, on_cpu)
        return Work(objective, batch, rows, self._accumulate, self._mesh)

    def _step(
        self,
        plan: Plan,
        layout: Any,
        on_cpu: bool,
        rows: Rows,
        moving: Moving,
        still: Still,
        batch: Any,
    ) -> tuple[Moving, dict[str, Array]]:
        self._traces.append((plan, describe_batch(rows.unpadded(batch))))
        strategy, work = self._strategy, self._work(plan, rows, moving, still, batch, on_cpu)
        if isinstance(strategy, LocalSGD):
            moving, means, finite = rules.local_sgd(strategy, work, moving)
        elif isinstance(strategy, Asynchronous) and strategy.staleness:
            moving, means, finite = rules.asynchronous(strategy, work, moving)
        else:
            moving, means, finite = rules.synchronous(strategy, work, moving, layout)
        metrics = {name: mean.value for name, mean in means.items()} | {"skipped": ~finite}
        if moving.scaling:
            metrics["loss_scale"] = moving.scaling["scale"]
            moving = moving._replace(scaling=_rescaled(moving.scaling, finite))
        return moving._replace(step=moving.step + 1), metrics


def make_train_step(
    loss_fn: Callable[..., Any],
    strategy: Strategy | None = None,
    accumulate: int = 1,
    compute_dtype: DTypeLike | None = None,
    donate: bool = False,
    *,
    autocast: DTypeLike | None = None,
) -> TrainStep:
    """A jitted `(state, batch) -> (state, metrics)` that places the state and the batch itself.

    `loss_fn(model, batch)` runs under `apply`. It returns a scalar mean, per-example losses or a
    `Mean`, alone or as `(loss, {name: metric})`. `metrics` always has `"loss"` and `"skipped"`: a
    step whose loss or gradient is not finite only advances `state.step`.

    `accumulate=k` runs the batch as k slices in turn, for one update. `autocast=jnp.bfloat16`
    runs the loss under `ex.autocast`. `compute_dtype` instead casts every parameter and floating
    input, targets too. With either, float16 brings dynamic loss scaling.
    `donate=True` reuses the old state's memory, after which that state cannot be used.
    """
    if not callable(loss_fn):
        raise ConfigError(f"loss_fn must be a function of (model, batch), but got {loss_fn!r}.")
    require_strategy(strategy)
    require_positive("accumulate", accumulate)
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
    half = as_autocast_dtype(autocast)
    return TrainStep(loss_fn, strategy, int(accumulate), compute_dtype, bool(donate), half)
