"""Putting a state on a strategy's devices, with the slot that the strategy needs."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import widen
from embrax.core.processes import exchange
from embrax.core.tracing import is_traced
from embrax.parallel.devices import by_rows, described, put, replicated
from embrax.parallel.strategies import Asynchronous, LocalSGD, Strategy
from embrax.train.packing import Packing
from embrax.train.plan import Plan
from embrax.train.state import Moving, Still, TrainState, slot_shape


def _wanted_slot(strategy: Strategy | None) -> tuple[str, int, int] | None:
    if isinstance(strategy, LocalSGD):
        return "LocalSGD", strategy.num_devices, 0
    if isinstance(strategy, Asynchronous) and strategy.staleness:
        return "Asynchronous", strategy.num_devices, strategy.staleness
    return None


def shardings(strategy: Strategy, plan: Plan, moving: Moving, still: Still) -> tuple[Any, Any]:
    """Where each array of the state lives."""
    mesh = strategy._mesh

    def each(arrays: Any, packing: Packing | None = None) -> Any:
        stacked = [len(group) > 1 for group in packing.groups] if packing else [False] * len(arrays)
        return tuple(strategy._sharding(x.shape, s) for x, s in zip(arrays, stacked, strict=True))

    def all_on(sharding: Any, tree: Any) -> Any:
        return jax.tree.map(lambda _: sharding, tree)

    parts = (
        each(moving.weights, plan.weight_packing),
        each(moving.moments, plan.moment_packing),
        all_on(replicated(mesh), moving.buffers),
    )
    if "since_sync" in moving.slot:
        parts = all_on(by_rows(mesh), moving[:3])
    step, scaling = all_on(replicated(mesh), (moving.step, moving.scaling))
    return Moving(*parts, step, all_on(by_rows(mesh), moving.slot), scaling), Still(
        each(still.fixed), step
    )


def _with_slot(moving: Moving, name: str, devices: int, staleness: int) -> Moving:
    def copies(x: Any) -> Any:
        return jnp.broadcast_to(x, (devices, *x.shape))

    counts = jnp.zeros(devices, jnp.int32)
    if name == "LocalSGD":
        weights, moments, buffers = jax.tree.map(copies, moving[:3])
        return Moving(
            weights, moments, buffers, moving.step, {"since_sync": counts}, moving.scaling
        )
    queue = tuple(
        tuple(copies(jnp.zeros_like(widen(x))) for x in moving.weights) for _ in range(staleness)
    )
    return moving._replace(slot={"queue": queue, "queued": counts})


def checksum(tree: Any) -> int:
    """Covers the arrays that each process made for itself."""
    total = 0
    for array in jax.tree.leaves(tree):
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            array = jax.random.key_data(array)
        if not isinstance(array, jax.Array) or array.is_fully_addressable:
            total = zlib.crc32(np.asarray(array).tobytes(), total)
    return total


def _move(array: Any, sharding: Any) -> Any:
    if not is_traced(array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = put(jax.random.key_data(array), sharding)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    return put(array, sharding)


def _require_continuable(state: TrainState, strategy: Strategy | None) -> None:
    wanted = _wanted_slot(strategy)
    if slot_shape(state._alive()) != wanted:
        name = "a step without a strategy" if strategy is None else type(strategy).__name__
        on = f" on {strategy.num_devices} devices" if strategy else ""
        state._require_plain(
            name + on + (f" with staleness {wanted[2]}" if wanted and wanted[2] else "")
        )


def describe_state(state: TrainState, strategy: Strategy | None) -> TrainState:
    """The shapes and places that `place_state` gives."""
    _require_continuable(state, strategy)
    plan, (moving, still) = state._plan, jax.tree.map(described, (state._moving, state._still))
    if strategy is None:
        return TrainState(plan, moving, still)
    if (wanted := _wanted_slot(strategy)) and not moving.slot:
        moving = jax.eval_shape(lambda x: _with_slot(x, *wanted), moving)
    layout = shardings(strategy, plan, moving, still)
    return TrainState(plan, *jax.tree.map(described, (moving, still), layout))


def place_state(state: TrainState, strategy: Strategy | None) -> TrainState:
    """The state as `strategy` needs it. The result may share memory with `state`."""
    _require_continuable(state, strategy)
    plan, moving, still = state._plan, state._moving, state._still
    wanted = _wanted_slot(strategy)
    if strategy is None:
        return state
    if strategy._mesh.is_multi_process:
        exchange(
            "starting to train",
            model=plan.description,
            step_count=int(state.step),
            weights_and_optimiser_checksum=checksum((moving, still.fixed)),
            random_key=np.asarray(jax.random.key_data(state.rng)),
        )
    moving, still = jax.tree.map(_move, (moving, still), shardings(strategy, plan, moving, still))
    if wanted and not moving.slot:
        grown = jax.eval_shape(lambda x: _with_slot(x, *wanted), moving)
        layout = shardings(strategy, plan, grown, still)[0]
        moving = jax.jit(lambda x: _with_slot(x, *wanted), out_shardings=layout)(moving)
    return TrainState(plan, moving, still)
