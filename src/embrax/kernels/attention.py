"""Attention in linear memory: an accelerator's kernel where one fits, and else the blockwise form.

A kernel has a forward and a backward pass. The blockwise form also serves `vmap`, forward mode,
higher derivatives and the gradient of a bias.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec

from embrax.core.forward.replicas import TENSOR_AXIS
from embrax.core.opaque import Target, lowered_as, transposed_as
from embrax.core.settings import WithSettings
from embrax.core.tracing import vary, varying_axes
from embrax.kernels.pattern import Attended, Operands, Pattern, Plain
from embrax.kernels.portable.attention import blockwise, blockwise_backward

Choose: TypeAlias = Callable[[Plain, Target, Operands, Pattern], Any]
"""Gives a platform's kernel for these operands, with `forward` and `backward`, or `None`."""


def fused(plain: Plain, choose: Choose, operands: Operands, pattern: Pattern) -> Array:
    """The output of `plain`, except at queries that see no key, where it is any finite value."""
    plain = WithSettings.current(plain)
    return _fused(plain, choose, *vary((operands, pattern), varying_axes(operands, pattern)))


def _on_each_device(function: Callable[..., Any], target: Target, *args: Any) -> Any:
    """Runs a kernel on each device's examples and heads, since XLA cannot split one.

    Gives `None` if the mesh divides neither.
    """
    mesh, sizes = target.mesh, list(args[0].key.shape[:2])
    names: list[list[Any]] = [[], []]
    for name in (name for name in mesh.axis_names if name not in mesh.manual_axes):
        order = (1, 0) if name == TENSOR_AXIS else (0, 1)
        axis = next((i for i in order if sizes[i] % mesh.shape[name] == 0), None)
        if axis is None or name in mesh.explicit_axes:
            return None
        sizes[axis] //= mesh.shape[name]
        names[axis].append(name)
    free = {*names[0], *names[1]}
    if not free:
        return function(*args)
    whole = PartitionSpec(*map(tuple, names))

    def spec(x: Array) -> PartitionSpec:
        return PartitionSpec(*(p if n > 1 else None for p, n in zip(whole, x.shape, strict=False)))

    specs = jax.tree.map(spec, args)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            function, in_specs=specs, out_specs=whole, axis_names=free, check_vma=False
        )(*args)


def _pass(plain: Plain, choose: Choose, name: str, target: Target, *args: Any) -> Any:
    kernel = None if varying_axes(args) else choose(plain, target, *args[:2])
    return None if kernel is None else _on_each_device(getattr(kernel, name), target, *args)


def _types(tree: Any) -> Any:
    return jax.tree.map(jax.typeof, tree)


def _forward(plain: Plain, choose: Choose, operands: Operands, pattern: Pattern) -> Attended:
    query, _, value, _ = operands
    row = query[..., 0].astype(jnp.promote_types(query.dtype, jnp.float32))
    output = jnp.broadcast_to(query[..., :1], (*row.shape, value.shape[3]))
    special = functools.partial(_pass, plain, choose, "forward")
    like = _types(Attended(output, row, row))
    return lowered_as(special, functools.partial(blockwise, plain), like, operands, pattern)  # type: ignore[no-any-return]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(plain: Plain, choose: Choose, operands: Operands, pattern: Pattern) -> Array:
    return _forward(plain, choose, operands, pattern).output


@functools.partial(_fused.defjvp, symbolic_zeros=True)
def _fused_jvp(
    plain: WithSettings, choose: Choose, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    operands, pattern = primals
    moving = {
        name: tangent
        for name, tangent in tangents[0]._asdict().items()
        if tangent is not None and not isinstance(tangent, SymbolicZero)
    }
    names = list(moving)

    def portable(operands: Operands, pattern: Pattern) -> tuple[Any, dict[str, Array]]:
        def output(given: dict[str, Array]) -> Array:
            return blockwise(plain, operands._replace(**given), pattern).output

        return output, {name: getattr(operands, name) for name in names}

    def push(fixed: Any, moving: dict[str, Array]) -> Any:
        output, at = portable(*fixed[:2])
        return jax.jvp(output, (at,), (moving,))[1]

    def portable_pull(operands: Operands, pattern: Pattern, _: Attended, cotangent: Array) -> Any:
        return jax.vjp(*portable(operands, pattern))[1](cotangent)[0]

    def special_pull(target: Target, *args: Any) -> Any:
        if "bias" in names:
            return None
        pulled = _pass(plain, choose, "backward", target, *args)
        if pulled is None and target.platform != "cpu" and not varying_axes(args):
            pulled = plain.but_for(blockwise_backward)(*args)
        return pulled and {name: getattr(Operands(*pulled), name) for name in names}

    def pull(fixed: Any, cotangent: Array) -> Any:
        like = _types(portable(*fixed[:2])[1])
        return lowered_as(special_pull, portable_pull, like, *fixed, cotangent)

    result = _forward(plain, choose, operands, pattern)
    fixed = operands, pattern, result
    return result.output, transposed_as(pull, push, _types(result.output), fixed, moving)
