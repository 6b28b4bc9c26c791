"""`ex.jit`: `jax.jit` with the CPU's passes and options, and with errors that leave the program."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np
from jax.tree_util import Partial

from embrax.core.forward.faults import error_of, is_error, with_faults
from embrax.core.notice import compiling
from embrax.core.numerics.precision import autocast_dtype
from embrax.core.tracing import is_top_level, primitives_in
from embrax.kernels.rewrite.channels_last import CONVOLUTION
from embrax.kernels.rewrite.options import compiler_options, is_tuned_for_cpu
from embrax.kernels.rewrite.prepared import weights_among, with_prepared_kernels
from embrax.kernels.rewrite.replay import run_rewritten

P = ParamSpec("P")
T = TypeVar("T")


def jit(fn: Callable[P, T], **options: Any) -> Callable[P, T]:
    """As `jax.jit`, with its options, for a function that calls models.

    An index, label or mask out of range raises, with the layer and the value, where `jax.jit` gives
    NaN. So a call waits for its result if it holds such a check. On a CPU the program also gets the
    passes and compiler options of a train step. Without `options`, BatchNorm in eval mode is also
    folded into the convolution before it, once for all calls with one model. Under another
    transform this is `jax.jit`.

    >>> from embrax import nn
    >>> jit(lambda model, ids: model(ids))(nn.Embedding(3, 2).init(jax.random.key(0)), 7)
    Traceback (most recent call last):
    embrax.core.errors.IndexRangeError: Embedding: input holds the index 7, ...
    """
    plain, programs, is_bare = jax.jit(fn, **options), dict[Any, Any](), not options
    if "out_shardings" in options:
        options = options | {"out_shardings": (options["out_shardings"], None)}

    def compiled_for(on_cpu: bool, *args: Any, **kwargs: Any) -> Any:
        @functools.wraps(fn)
        def checked(*args: Any, **kwargs: Any) -> Any:
            run = functools.partial(with_faults, lambda: fn(*args, **kwargs))
            return run_rewritten(run, folds=is_bare) if on_cpu else run()

        program = jax.jit(checked, **options)
        if not on_cpu:
            return program
        traced = program.trace(*args, **kwargs).jaxpr
        tuned = compiler_options(traced) | (options.get("compiler_options") or {})
        settings: Any = options | {"compiler_options": tuned}
        program = jax.jit(checked, **settings)  # It is traced already.
        is_prepared = is_bare and CONVOLUTION in primitives_in(traced)
        return _preparing(program, tuned) if is_prepared else program

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> Any:
        if not is_top_level():
            return plain(*args, **kwargs)
        arrays = [x for x in jax.tree.leaves((args, kwargs)) if hasattr(x, "shape")]
        placed = (x.sharding for x in arrays if getattr(x, "committed", False))
        on_cpu = is_tuned_for_cpu(next(placed, None))
        # The CPU's options follow the sizes and the precision.
        key = on_cpu, autocast_dtype(), tuple((x.shape, x.dtype) for x in arrays)
        with compiling(getattr(fn, "__name__", "a function"), key not in programs):
            if key not in programs:
                programs[key] = compiled_for(on_cpu, *args, **kwargs)
            result, fault = programs[key](*args, **kwargs)
        if fault is not None and is_error(fault := np.asarray(fault)):
            raise error_of(fault)
        return result

    return call


def _preparing(program: Any, options: dict[str, Any]) -> Callable[..., Any]:
    """The jitted function, with its kernels prepared ahead."""

    @jax.jit  # It computes nothing. JAX's cache knows for which calls the form holds.
    def form_for(*args: Any, **kwargs: Any) -> Any:
        traced, is_weight = program.trace(*args, **kwargs), weights_among((args, kwargs))
        run = with_prepared_kernels(traced.jaxpr, is_weight, options)
        if run is None:
            return Partial(program)
        structure = traced.out_tree
        return Partial(lambda *x, **y: structure.unflatten(run(*jax.tree.leaves((x, y)))))

    return lambda *args, **kwargs: form_for(*args, **kwargs)(*args, **kwargs)
