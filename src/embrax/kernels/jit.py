"""`ex.jit`: `jax.jit` with the CPU's passes and options, and with errors that leave the program."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from embrax.core.forward.faults import error_of, is_error, with_faults
from embrax.core.tracing import is_top_level
from embrax.kernels.rewrite.options import compiler_options, is_tuned_for_cpu
from embrax.kernels.rewrite.replay import run_rewritten

P = ParamSpec("P")
T = TypeVar("T")


def jit(fn: Callable[P, T], **options: Any) -> Callable[P, T]:
    """As `jax.jit`, with its options, for a function that calls models.

    An index, label or mask out of range raises, with the layer and the value, where `jax.jit` gives
    NaN. So a call waits for its result if it holds such a check. On a CPU the program also gets the
    passes and compiler options of a train step. Under another transform this is `jax.jit`.

    >>> from embrax import nn
    >>> jit(lambda model, ids: model(ids))(nn.Embedding(3, 2).init(jax.random.key(0)), 7)
    Traceback (most recent call last):
    embrax.core.errors.IndexRangeError: Embedding: input holds the index 7, ...
    """
    plain, programs = jax.jit(fn, **options), dict[Any, Any]()
    if "out_shardings" in options:
        options = options | {"out_shardings": (options["out_shardings"], None)}

    def compiled_for(on_cpu: bool, *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(fn)
        def checked(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(with_faults, lambda: fn(*args, **kwargs))
            return run_rewritten(run) if on_cpu else run()

        program = jax.jit(checked, **options)
        if not on_cpu:
            return program
        tuned = compiler_options(program.trace(*args, **kwargs).jaxpr)
        tuned |= options.get("compiler_options") or {}
        settings: Any = options | {"compiler_options": tuned}
        return jax.jit(checked, **settings)  # It is traced already.

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if not is_top_level():
            return plain(*args, **kwargs)
        arrays = [x for x in jax.tree.leaves((args, kwargs)) if hasattr(x, "shape")]
        placed = (x.sharding for x in arrays if getattr(x, "committed", False))
        on_cpu = is_tuned_for_cpu(next(placed, None))
        key = on_cpu and tuple(x.shape for x in arrays)  # The CPU's options follow the sizes.
        if key not in programs:
            programs[key] = compiled_for(on_cpu, *args, **kwargs)
        result, fault = programs[key](*args, **kwargs)
        if fault is not None and is_error(fault := np.asarray(fault)):
            raise error_of(fault)
        return result

    return call
