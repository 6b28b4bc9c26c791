"""Finding out, by value, whether a user's scalar is the average of its values on parts of a batch.

That holds for a mean over the examples. It fails for a sum, a masked mean or a contrastive loss.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh

from embrax.core.arrays import is_key
from embrax.core.errors import ConfigError
from embrax.core.forward.marks import counted_means_in
from embrax.core.numerics.precision import autocast
from embrax.core.processes import to_host
from embrax.core.tracing import equations_in, primitives_in
from embrax.parallel.batch import Rows
from embrax.parallel.devices import replicated
from embrax.train.state import TrainState

ROWS = 4
"""The size of a trial batch, which is compared with its two halves."""

Combines: TypeAlias = Literal["averaged", "added", "neither", "unknown"]
_FEWEST_TRIALS, _MOST_TRIALS = 8, 64


def halves(rows: Any) -> Any:
    return jax.tree.map(lambda x: x.reshape(2, ROWS // 2, *x.shape[1:]), rows)


def on_host(batch: Any, rows: Rows) -> Any:
    """The real rows of a placed batch. Every process gets them all."""
    real = np.concatenate([np.arange(start, start + count) for start, count in rows.spans])
    return jax.tree.map(lambda x: x[real] if is_key(x) else to_host(x)[real], batch)


class Trials:
    """`compare(arguments, rows, seed)` gives, by name, a scalar and the average of its halves.

    A third number says whether agreement on these rows leaves doubt about others.
    """

    def __init__(self, compare: Callable[..., Mapping[str, Any]], mesh: Mesh | None) -> None:
        self._program = jax.jit(compare, out_shardings=mesh and replicated(mesh))

    def run(self, arguments: Any, pool: Any) -> dict[str, Combines]:
        """Tries batches that are drawn from the rows in `pool`."""
        count, rng = len(jax.tree.leaves(pool)[0]), np.random.default_rng(0)
        passes = -(-_MOST_TRIALS * ROWS // count)
        draws = np.concatenate([rng.permutation(count) for _ in range(passes)])

        def trial(number: int, seed: int) -> Any:
            rows = jax.tree.map(lambda x: x[draws[number * ROWS :][:ROWS]], pool)
            return arguments, rows, np.uint32(seed)

        with autocast(None), jax.default_matmul_precision("highest"):
            try:
                traced = self._program.trace(*trial(0, 0)).jaxpr
            except (TypeError, ValueError, IndexError, AssertionError):  # It takes only some sizes.
                return {}
            if not traced.out_avals:
                return {}
            first, again = (jax.device_get(self._program(*trial(0, seed))) for seed in (0, 1))
            draws_numbers = "random_bits" in primitives_in(traced)
            is_random = {
                k: draws_numbers or not np.array_equal(x, again[k], True) for k, x in first.items()
            }
            wanted = (
                _MOST_TRIALS if any(is_random.values()) else max(-(-count // ROWS), _FEWEST_TRIALS)
            )
            found = [
                first,
                *(
                    jax.device_get(self._program(*trial(i, i)))
                    for i in range(1, min(wanted, _MOST_TRIALS))
                ),
            ]
        dtypes = {
            x.aval.dtype.name
            for eqn in equations_in(traced)
            for x in eqn.outvars
            if hasattr(x.aval, "dtype")
        }
        rounding = 3e-2 if dtypes & {"bfloat16", "float16"} else 1e-4
        return {
            k: _judge(np.array([x[k] for x in found], float), is_random[k], rounding) for k in first
        }


def _judge(trials: Any, is_random: bool, rounding: float) -> Combines:
    whole, parts, leaves_doubt = trials[np.isfinite(trials[:, 0])].T
    if not whole.any() and not parts.any():
        return "unknown"

    def agrees(other: Any, floor: float) -> bool:
        gaps, scale = whole - other, np.maximum(abs(whole), abs(other))
        if is_random:  # Only a bias that stands far out of the noise counts.
            noise = 6 * gaps.std() / np.sqrt(len(gaps))
            return bool(abs(gaps.mean()) <= noise + max(rounding, 0.02) * scale.mean())
        return bool((abs(gaps) <= rounding * (np.maximum(scale, scale.mean()) + floor)).all())

    averaged: Combines = "unknown" if leaves_doubt.any() else "averaged"
    if agrees(parts, 0):
        return averaged
    if agrees(2 * parts, 0):
        return "added"
    return averaged if agrees(parts, 0.1) else "neither"  # A small difference of large numbers.


class StepCheck:
    """Checks a train step that cuts its batch, in its first call.

    Where those rows could not settle it, the check comes again in calls 2, 4, 8 and so on.
    """

    def __init__(self, compare: Callable[..., Any], mesh: Mesh | None, slices: int) -> None:
        self._compare, self._mesh, self._slices = compare, mesh, slices
        self._is_cut, self._allows_shards = slices > 1, True
        self._calls, self._next_check = 0, 1.0
        self.forget_program()

    def forget_program(self) -> None:
        self._trials = Trials(lambda given, *rest: self._compare(*given, *rest), self._mesh)

    def may_use_shards(self) -> bool:
        self._is_cut |= self._mesh is not None and self._mesh.size > 1
        return self._allows_shards

    def is_due(self) -> bool:
        self._calls += self._is_cut
        return self._calls >= self._next_check

    def rules_out_shards(self, state: TrainState, batch: Any, rows: Rows, extra: Any) -> bool:
        """Whether the loss must see the whole batch from now on. With slices that is an error."""
        found = self._trials.run((state.with_variables(), extra), on_host(batch, rows))
        wrong = [name for name, x in found.items() if x in ("added", "neither")]
        if wrong and self._slices > 1:
            raise not_an_average(wrong[0], found[wrong[0]], f"accumulate={self._slices}")
        is_open = not wrong and "unknown" in found.values()
        self._next_check, self._allows_shards = 2 * self._calls if is_open else math.inf, not wrong
        return bool(wrong)


def may_hide_a_masked_mean(traced: Any) -> bool:
    """Whether a scalar is divided by a value, which on other rows may differ between the parts."""
    divisions = (x for x in equations_in(traced) if x.primitive.name == "div")
    scalar = (
        x for x in divisions if not x.outvars[0].aval.shape and not hasattr(x.invars[1], "val")
    )
    return sum(1 for _ in scalar) > counted_means_in(traced)


def not_an_average(name: str, combines: Combines, parts: str) -> ConfigError:
    what = "The loss" if name == "loss" else f"The metric {name!r}"
    return ConfigError(
        f"{what} is {'the sum, and ' * (combines == 'added')}not the average of "
        f"its values on parts of a batch, so {parts} would give a wrong result. Return "
        "ex.Mean(total, count) for a masked mean, and ex.Sum(values) for a sum or a count. For a "
        "loss that compares rows with each other, use one batch, and save memory with ex.chunked."
    )
