"""The compiled program that evaluates one batch."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.forward.closed_over import ClosedOver, code_of
from embrax.core.forward.faults import with_faults
from embrax.core.forward.marks import (
    Mark,
    counted_means_in,
    has_batch_statistics,
    marking,
    run_marked,
)
from embrax.core.notice import compiling
from embrax.core.numerics.mean import Mean, PerExample
from embrax.kernels.rewrite.options import compiler_options, is_tuned_for_cpu
from embrax.kernels.rewrite.prepared import weights_among, with_prepared_kernels
from embrax.kernels.rewrite.replay import run_rewritten
from embrax.kernels.switch import for_cpu
from embrax.parallel.batch import Rows, require_no_model
from embrax.parallel.devices import replicated
from embrax.train import parts
from embrax.train.results import as_result, call_loss
from embrax.train.strategies.engines import constrain_rows
from embrax.train.strategies.protocol import Strategy, require_strategy

_KEPT_PROGRAMS = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Blend(Mean):
    """A scalar as a sum of means: one for each built-in loss in it, and one for the rest.

    So `cross_entropy + 0.1 * penalty` is averaged over the labels that count in its first part, and
    over the rows in its second. `added` is the plain sum of the scalar, should it prove to be one.
    """

    added: Any = 0.0

    def merge(self, other: Mean) -> "Blend":
        return jax.tree.map(np.add, self, other)  # type: ignore[no-any-return]

    def _finish(self, mean: Any) -> Any:
        return mean.sum()


def _combinable(results: Callable[[], Any], rows: int) -> tuple[dict[str, Any], Any, Any]:
    """The results in forms that batches can be merged in, their fault, and their jaxpr."""
    with marking():
        traced, shapes = jax.make_jaxpr(results, return_shape=True)()
    means: list[Mark] = []

    def run(nudges: Any) -> Any:
        def nudged(mark: Mark) -> Any:
            if mark.divisor is None or mark.value.ndim:
                return mark.value
            means.append(mark)
            # A mean over no labels is NaN, and counts for nothing.
            return jnp.where(mark.divisor == 0, 0, mark.value) + nudges[len(means) - 1].astype(
                mark.value.dtype
            )

        values, fault = jax.tree.unflatten(
            jax.tree.structure(shapes), run_marked(traced, nudged, enters=False)
        )
        scalars = {
            k: jnp.float32(1) * x
            for k, x in values.items()
            if not isinstance(x, Mean | PerExample) and not jnp.ndim(x)
        }
        return scalars, (values, fault, [(x.total, x.divisor) for x in means])

    slopes, (values, fault, counted) = jax.jacfwd(run, has_aux=True)(
        jnp.zeros(counted_means_in(traced) + 1)
    )
    totals, counts = jnp.reshape(jnp.array(counted, jnp.float32), (-1, 2)).T

    def combinable(name: str, value: Any) -> Any:
        if name not in slopes:
            return as_result(name, value, rows)
        slope, weight = slopes[name][: len(counts)], max(rows, 1)
        terms = jnp.where(slope == 0, 0, slope * totals)
        rest = value - jnp.where(counts == 0, 0, terms / counts).sum()
        # A value that is not finite stays what it is.
        rest = jnp.where(jnp.isfinite(value), rest, value)
        shares = jnp.where(slope == 0, weight, counts)
        return Blend(jnp.append(terms, rest * weight), jnp.append(shares, weight), value + 0.0)

    return {k: combinable(k, x) for k, x in values.items()}, fault, traced


class _Program(NamedTuple):
    run: Any
    combines: dict[str, parts.Combines]
    """What is known of the bare scalars among its results."""


_by_text: dict[Any, _Program] = {}


class Measurer:
    """Runs a function on batches. `read` names the parts of its result.

    Each new one traces the function anew, since what that closes over may have changed. Only a
    program that comes out the same to the letter is not compiled again.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        strategy: Strategy | None,
        read: Callable[[Any], dict[str, Any]],
        calls: tuple[Any, ...] = (),
    ) -> None:
        """If `fn` is embrax's own, `calls` has the user's functions inside it."""
        require_strategy(strategy)
        self.strategy, self._read, self._fn, self._calls = strategy, read, fn, calls
        self._mesh = None if strategy is None else strategy.mesh
        self._programs: dict[Any, Any] = {}
        self._closed_over = ClosedOver([])
        self._trials: parts.Trials | None = None

    def __call__(self, rows: Rows, *arguments: Any) -> tuple[dict[str, Any], Any]:
        """The results for `(model, batch, extra, index of the batch, step)`, and their fault."""
        if self._closed_over.changed():
            self._programs, self._trials = {}, None
        arrays, structure = jax.tree.flatten(arguments)
        places = tuple(getattr(x, "sharding", None) for x in arrays)
        key = rows, structure, places, tuple(map(jax.typeof, arrays))
        with compiling("the evaluation", key not in self._programs):
            if key not in self._programs:
                self._programs[key] = self._compile(rows, arguments, places)
                self._closed_over = ClosedOver([self._fn, *self._calls, *code_of(arguments[0])])
            program, constants, results = self._programs[key]
            return results.unflatten(program.run(*constants, *arrays))  # type: ignore[no-any-return]

    def _results(self, rows: int, model: Any, batch: Any, extra: Any, index: Any, step: Any) -> Any:
        def named() -> Any:
            key = jax.random.fold_in(jax.random.key(0), index)
            return self._read(call_loss(model, self._fn, (batch, *extra), key, step).output)

        return _combinable(functools.partial(with_faults, named), rows)

    def _compile(self, rows: Rows, arguments: Any, places: Any) -> Any:
        mesh = self._mesh
        on_cpu = is_tuned_for_cpu(replicated(mesh) if mesh else next(filter(None, places), None))

        def results(model: Any, batch: Any, *rest: Any) -> Any:
            if self.strategy is not None and mesh is not None and mesh.size > 1:
                require_no_model(batch)
                batch = constrain_rows(mesh, self.strategy.batch_axes, rows.unpadded(batch))
            return self._results(rows.total, model, batch, *rest)[:2]

        with for_cpu(on_cpu):
            traced, shapes = jax.make_jaxpr(results, return_shape=True)(*arguments)
        constants, options = list(traced.consts), compiler_options(traced) if on_cpu else {}
        inputs, prepares = [*constants, *jax.tree.leaves(arguments)], on_cpu and mesh is None

        def evaluate_batch(*arrays: Any) -> Any:
            count = len(traced.consts)
            run = functools.partial(
                jax.core.eval_jaxpr, traced.jaxpr, arrays[:count], *arrays[count:]
            )
            return run_rewritten(run, folds=prepares) if on_cpu else run()

        jitted = jax.jit(
            evaluate_batch, out_shardings=mesh and replicated(mesh), compiler_options=options
        )
        staged, prepared = jitted.trace(*inputs), None
        if prepares:
            prepared = with_prepared_kernels(
                staged.jaxpr, weights_among((constants, arguments)), options
            )
        program = _Program(prepared or jitted, {})
        if not traced.effects:  # A callback's Python code is no part of the text.
            text = staged.lower().as_text()
            key = (
                hashlib.blake2b(text.encode()).digest(),
                mesh,
                places,
                on_cpu,
                jax.tree.structure(shapes),
            )
            program = program if "callback" in text else _by_text.pop(key, program)
            _by_text[key] = program
            for oldest in list(_by_text)[:-_KEPT_PROGRAMS]:
                del _by_text[oldest]
        return program, constants, jax.tree.structure(shapes)

    def _whole_and_halves(self, given: Any, rows: Any, seed: Any) -> dict[str, Any]:
        model, extra, step = given

        def of_half(item: Any) -> Any:
            return self._results(parts.ROWS // 2, model, item[0], extra, item[1], step)[0]

        whole, _, traced = self._results(parts.ROWS, model, rows, extra, 3 * seed, step)
        scalars = {name: x for name, x in whole.items() if isinstance(x, Blend)}
        if has_batch_statistics(traced):  # Those are meant to be each batch's own.
            return {}
        each = jax.lax.map(
            of_half, (parts.halves(rows), 3 * seed + jnp.arange(1, 3, dtype=seed.dtype))
        )
        merged = jax.tree.map(lambda x: x.sum(0), {name: each[name] for name in scalars})
        is_doubtful = parts.may_hide_a_masked_mean(traced)
        return {k: [x.value, merged[k].value, is_doubtful] for k, x in scalars.items()}

    def sums_among_scalars(self, given: Any, pools: Callable[[], list[Any]]) -> set[str]:
        """The bare scalars that are sums over the rows. One that is no mean either is an error."""
        known = next(iter(self._programs.values()))[0].combines
        if not known or "unknown" in known.values():
            self._trials = self._trials or parts.Trials(
                lambda *x: self._whole_and_halves(*x), self._mesh
            )
            for pool in pools():
                for name, combines in self._trials.run(given, pool).items():
                    if combines == "neither":
                        raise parts.not_an_average(name, combines, "evaluating batch by batch")
                    known[name] = (
                        combines if known.get(name, "unknown") == "unknown" else known[name]
                    )
                if "unknown" not in known.values():
                    break
        return {name for name, combines in known.items() if combines == "added"}
