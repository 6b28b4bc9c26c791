"""A call that JAX's transforms do not look into, whose code is settled when it is lowered.

It serves kernels that exist on one platform and have one derivative or none. Such a kernel runs
where the call reaches the compiler as it is, and a portable function stands in under `jvp` and
`vmap`. A kernel is not even traced for another platform.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, AxisType

from embrax.core.settings import WithSettings
from embrax.core.tracing import Primitive

_opaque: Any = Primitive("opaque")
_opaque.multiple_results = True


class Target(NamedTuple):
    """What a program is being lowered for."""

    platform: str
    mesh: AbstractMesh


def lowered_as(
    special: Callable[..., Any | None], portable: Callable[..., Any], like: Any, *args: Any
) -> Any:
    """`special(target, *args)` once the target is known, or `portable(*args)` if that is `None`.

    `like` has the types of the result, as from `jax.typeof`.
    """
    return _bind(portable, like, args, special=special, transposed=None)


def transposed_as(
    transposed: Callable[..., Any], linear: Callable[..., Any], like: Any, fixed: Any, x: Any
) -> Any:
    """`linear(fixed, x)`, which is linear in `x` and has the transpose `transposed(fixed, y)`."""
    count, structure = len(jax.tree.leaves(fixed)), jax.tree.structure(fixed)

    @WithSettings.current
    def pull(operands: Any, cotangents: Any) -> list[Any]:
        result = jax.tree.unflatten(jax.tree.structure(like), cotangents)
        pulled = transposed(jax.tree.unflatten(structure, operands[:count]), result)
        return [None] * count + jax.tree.leaves(pulled)

    return _bind(linear, like, (fixed, x), special=None, transposed=pull)


def labelled(label: Hashable, function: Callable[..., Any], like: Any, *args: Any) -> Any:
    """`function(*args)` as one equation, with a `label` for whoever reads the jaxpr."""
    return _bind(function, like, args, special=None, transposed=None, label=label)


def hidden_program(eqn: Any) -> Any:
    """The jaxpr of the portable function, if the equation is such a call, and else `None`."""
    if eqn.primitive is not _opaque:
        return None
    with eqn.ctx.manager:
        return jax.make_jaxpr(eqn.params["run"])(*(var.aval for var in eqn.invars))


def _bind(
    portable: Any, like: Any, args: Any, special: Any, transposed: Any, label: Hashable = None
) -> Any:
    operands, structure = jax.tree.flatten(args)
    types, results = jax.tree.flatten(like)

    @WithSettings.current
    def run(*operands: Any, target: Target | None = None) -> list[Any]:
        args = jax.tree.unflatten(structure, operands)
        result = special(target, *args) if special and target else None
        return jax.tree.leaves(portable(*args) if result is None else result)

    outputs = _opaque.bind(
        *operands, run=run, types=tuple(types), transposed=transposed, label=label
    )
    return jax.tree.unflatten(results, outputs)


def _target(ctx: Any) -> Target | None:
    """`None` for an export, which must outlive this JAX, and for devices on an unknown mesh."""
    module = ctx.module_context
    if module.lowering_parameters.for_export or len(module.platforms) > 1:
        return None
    mesh = next((x.sharding.mesh for x in ctx.avals_in if not x.sharding.mesh.empty), None)
    if mesh is None and getattr(module.axis_context, "num_devices", None) == 1:
        mesh = AbstractMesh((1,), ("device",), (AxisType.Auto,))
    return None if mesh is None else Target(module.platforms[0], mesh)


def _lower(ctx: Any, *operands: Any, run: Any, **_: Any) -> Any:
    target = _target(ctx)
    return mlir.lower_fun(lambda *x: run(*x, target=target), multiple_results=True)(ctx, *operands)


def _jvp(primals: Any, tangents: Any, *, run: Any, **_: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: Any) -> Any:
        given = dict(zip(moving, values, strict=True))
        return run(*(given.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def _transpose(cotangents: Any, *operands: Any, transposed: Any, **_: Any) -> list[Any]:
    pulled = transposed(operands, list(map(ad.instantiate_zeros, cotangents)))
    return [x if ad.is_undefined_primal(y) else None for x, y in zip(pulled, operands, strict=True)]


def _batch(axis: Any, operands: Any, axes: Any, **params: Any) -> Any:
    if all(x is None for x in axes):
        results = _opaque.bind(*operands, **params)
        return results, [None] * len(results)
    results = jax.vmap(params["run"], tuple(axes))(*operands)
    return results, [0] * len(results)


_opaque.def_impl(lambda *operands, run, **_: run(*operands))
_opaque.def_abstract_eval(lambda *operands, types, **_: types)
mlir.register_lowering(_opaque, _lower)
ad.primitive_jvps[_opaque] = _jvp
ad.primitive_transposes[_opaque] = _transpose
batching.fancy_primitive_batchers[_opaque] = _batch
