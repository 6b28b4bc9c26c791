"""A torch module's forward pass as plain data, and running it. Pickles name these classes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import embrax.interop.rules  # noqa: F401
from embrax.core.errors import ConfigError, EmbraxError
from embrax.core.forward.lift import cond
from embrax.core.forward.naming import is_following, note_shapes, part_scope
from embrax.core.forward.scope import next_key, update_buffer
from embrax.core.forward.taps import has_tap, tapped
from embrax.core.node import Node, modules, rebuild, with_layout
from embrax.core.numerics.precision import autocast
from embrax.core.paths import join
from embrax.core.symbolic import is_symbolic
from embrax.core.tracing import is_traced
from embrax.interop.runtime import sizes
from embrax.interop.runtime.integers import broadcast_wide, call_exactly, is_wide, narrowed
from embrax.interop.runtime.sizes import Formula, Guards, Size
from embrax.interop.runtime.table import Mutated, find_rule
from embrax.interop.runtime.trees import Nest, from_nest, named_leaves


class Slot(NamedTuple):
    """The result of the instruction with this name."""

    name: str


class Instruction(NamedTuple):
    """`operator` is PyTorch's, such as `aten.add.Tensor`, or one of `Run`'s methods.

    `scope` is the path of the submodule that ran it. `autocast` is `None` where the caller's
    setting holds, and else a dtype's name, or empty for off.
    """

    name: str
    operator: str
    args: tuple[Any, ...]
    named: tuple[tuple[str, Any], ...] = ()
    scope: str = ""
    autocast: str | None = None
    is_int32: bool = False
    """Whether PyTorch's result is int32 too, and not an int64 that JAX holds as one."""


class Block(NamedTuple):
    instructions: tuple[Instruction, ...]
    result: Any


@dataclasses.dataclass(frozen=True)
class Program:
    """`modes` holds the layers that the module's own `train` method puts in the other mode."""

    block: Block
    guards: Guards
    constants: tuple[np.ndarray[Any, Any], ...]
    modes: tuple[tuple[str, bool], ...] = ()


def slots_in(value: Any) -> Iterator[str]:
    if isinstance(value, Slot):
        yield value.name
    elif isinstance(value, Block):
        yield from set(slots_in(tuple(value))) - {x.name for x in value.instructions}
    elif isinstance(value, tuple):
        for item in value:
            yield from slots_in(item)


def sizes_within(value: Any) -> Iterator[Size]:
    if isinstance(value, Size):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from sizes_within(item)


def needed(instructions: Sequence[Instruction], result: Any, has_effects: bool = True) -> Block:
    """The block without the instructions that nothing depends on."""
    wanted, kept = set(slots_in(result)), []
    for instruction in reversed(instructions):
        if instruction.name in wanted or (
            has_effects and instruction.operator in ("store", "layer")
        ):
            wanted.update(slots_in((instruction.args, instruction.named)))
            kept.append(instruction)
        elif has_effects and instruction.operator == "output":  # It makes nothing else needed.
            kept.append(instruction)
    return Block(tuple(reversed(kept)), result)


@jax.custom_jvp
def _unseen(old: Any, new: Any) -> Any:
    """A write that autograd does not see leaves the old value's gradient."""
    return new


_unseen.defjvp(lambda primals, tangents: (primals[1], tangents[0]))


class Run:
    """One call of a program. `watch(instruction, result)` may put another result in its place."""

    def __init__(
        self,
        program: Program,
        model: Any,
        inputs: Sequence[Any],
        watch: Callable[[Instruction, Any], Any] = lambda _, result: result,
    ) -> None:
        self.program, self.inputs, self.watch = program, inputs, watch
        self.shapes = [x.shape for x in inputs]
        self.values: dict[str, Any] = {}
        self.modules, self.modes = {"": model}, dict(program.modes)

    def block(self, block: Block) -> Any:
        for step in block.instructions:
            setting = (
                contextlib.nullcontext()
                if step.autocast is None
                else autocast(step.autocast or None)
            )
            try:
                with setting:
                    self.values[step.name] = self.watch(step, self.execute(step))
            except (TypeError, ValueError, IndexError) as error:
                if step.operator != "layer" and "_culprit" not in error.__dict__:
                    place = f"{step.operator} in {step.scope or 'the model'}"
                    if isinstance(error, EmbraxError):
                        error.args = (f"{place}: {error}",)
                    else:
                        error.add_note(f"That was {place}.")
                raise
        return self.resolve(block.result)

    def resolve(self, value: Any, keeps_wide: bool = False) -> Any:
        if isinstance(value, Slot):
            return self.values[value.name] if keeps_wide else narrowed(self.values[value.name])
        if isinstance(value, Size | Formula):
            return sizes.evaluate(value, self.shapes)
        if isinstance(value, Nest):
            return from_nest(value, self.resolve)
        return tuple(self.resolve(x, keeps_wide) for x in value) if type(value) is tuple else value

    def execute(self, step: Instruction, first: Any = None) -> Any:
        """`first` stands in for the first argument."""
        if step.operator == "output":
            return self._output(*step.args)
        keeps_wide = "." in step.operator or step.operator in ("stop", "write", "python")
        given = () if first is None else (first,)
        args = *given, *self.resolve(step.args[len(given) :], keeps_wide)
        named = {key: self.resolve(value) for key, value in step.named}
        if "." not in step.operator:
            return getattr(self, f"_{step.operator}")(*args, **named)
        if (rule := find_rule(step.operator)) is None:
            raise ConfigError("there is no rule for it. Run its ex.torch_rule in this process too.")
        if rule.is_random:
            named["rng"] = lambda: next_key(self.modules[""])
        with part_scope(step.scope, "graph"):
            return call_exactly(step.operator, rule.function, args, named, step.is_int32)

    def module(self, path: str) -> Any:
        if path not in self.modules:
            parent, _, name = path.rpartition(".")
            self.modules[path] = self.member(self.module(parent), name, path)
        return self.modules[path]

    @staticmethod
    def member(module: Any, name: str, path: str) -> Any:
        found = None
        with contextlib.suppress(KeyError, IndexError, TypeError):
            found = module[int(name) if name.isdigit() else name]
        if (found := getattr(module, name, None) if found is None else found) is None:
            raise ConfigError(
                f"the converted graph uses {path}, which the model no longer has. Replace single "
                "layers only, or make the change in PyTorch and convert again."
            )
        return found

    def _input(self, index: int) -> Any:
        return self.inputs[index]

    def _constant(self, index: int) -> Any:
        return jnp.asarray(self.program.constants[index])

    def _read(self, path: str, dtype: Any) -> Any:
        """A parameter or buffer. Whole numbers are held as floats, and `dtype` turns them back."""
        owner, _, name = path.rpartition(".")
        value = self.member(self.module(owner), name, path)
        return value if dtype is None else value.astype(jax.dtypes.canonicalize_dtype(dtype))

    def _store(self, path: str, value: Any) -> None:
        owner, _, name = path.rpartition(".")
        update_buffer(self.module(owner), name, value)

    def _layer(self, path: str, args: Any, kwargs: Any) -> Any:
        layer = self.module(path)

        def set_mode(inner: str, node: Any) -> Any:
            return with_layout(node, training=self.modes.get(join(path, inner), node.training))

        if self.modes and isinstance(layer, Node):
            layer = rebuild(self.module(path), on_module=set_mode)
        return tuple(named_leaves((layer(*args, **kwargs),)).values())

    @functools.cached_property
    def _tapped(self) -> dict[str, Node]:
        return {path: x for path, x in modules(self.modules[""]) if has_tap(x)}

    def _output(self, path: str, slots: Nest | Slot) -> None:
        """A submodule's call ends here. What the model never uses of its output is `None`."""
        if not is_following() and path not in self._tapped:
            return
        before = {x: narrowed(self.values[x]) for x in slots_in(slots) if x in self.values}
        output = from_nest(slots, lambda slot: slot and before.get(slot.name))
        note_shapes(output, path)
        if path in self._tapped:
            names = from_nest(
                slots, lambda slot: slot.name if slot and slot.name in before else None
            )
            after = jax.tree.leaves(tapped(self._tapped[path], output))
            pairs = zip(jax.tree.leaves(names), after, strict=True)
            self.values |= {name: x for name, x in pairs if x is not before[name]}

    def _python(self, name: str, *args: Any) -> Any:
        like = {"mod": "remainder", "floordiv": "floor_divide", "truediv": "div"}.get(name, name)
        return call_exactly(f"aten.{like}.default", sizes.ON_VALUES[name], args, {}, False)

    def _item(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array).reshape(())

    def _stop(self, value: Any) -> Any:
        return jax.tree.map(lambda x: x if is_wide(x) else jax.lax.stop_gradient(x), value)

    def _result(self, value: Any) -> Any:
        return value.result if isinstance(value, Mutated) else value

    def _changed(self, value: Any, index: int, old: Any) -> Any:
        return value.changes.get(index, old) if isinstance(value, Mutated) else old

    def _write(self, base: Any, views: Block, new: Any, is_unseen: bool) -> Any:
        """`base` after `new` is written to a view of it."""

        def view(array: Any) -> Any:
            for step in views.instructions:
                is_pick = step.operator == "python"
                array = array[step.args[2]] if is_pick else self.execute(step, array)
            return array

        if is_wide(new) and not views.instructions:
            return broadcast_wide(new, base.shape)
        base, new = narrowed((base, new))
        if views.instructions:
            new = jnp.broadcast_to(new, jax.eval_shape(view, base).shape).astype(base.dtype)
            if jnp.issubdtype(base.dtype, jnp.floating):
                # A view picks elements, so its transpose puts them back, without a scatter.
                put = jax.linear_transpose(view, base)
                new = jnp.where(put(jnp.ones_like(new))[0] != 0, put(new)[0], base)
            else:
                places = view(jnp.arange(base.size).reshape(base.shape))
                new = base.ravel().at[places].set(new).reshape(base.shape)
        new = jnp.broadcast_to(new, base.shape).astype(base.dtype)
        return _unseen(base, new) if is_unseen and jnp.issubdtype(base.dtype, jnp.inexact) else new

    def _cond(self, holds: Any, if_true: Block, if_false: Block) -> Any:
        branches = (functools.partial(self.block, x) for x in (if_true, if_false))
        watch, self.watch = self.watch, lambda _, result: result
        result = cond(jnp.reshape(holds, ()), *branches)
        self.watch = watch
        return result

    def _known(self, block: Block) -> Any:
        """What depends on sizes alone, computed now, so that an operator can look at its values."""
        if is_symbolic(*(sizes.evaluate(x, self.shapes) for x in sizes_within(block))):
            return Run(self.program, None, self.inputs).block(block)
        with jax.ensure_compile_time_eval():
            return np.asarray(Run(self.program, None, self.inputs).block(block))

    def _mask(self, query: Any, key: Any, known: Any, others: Any) -> tuple[Any, bool]:
        """An attention mask from its factors, and whether one of them was the causal mask."""
        shape, is_causal, factors = (query.shape[-2], key.shape[-2]), False, list(others)
        for factor, traced in known:
            if is_traced(factor):
                factors.append(traced)
            elif factor.shape[-2:] == shape and (factor == np.tri(*shape, dtype=bool)).all():
                is_causal = True
            elif not factor.all():
                factors.append(traced)
        return functools.reduce(jnp.logical_and, factors) if factors else None, is_causal


def describe(program: Program) -> Mapping[str, Any]:
    """All that tells two programs apart."""
    constants = [(x.shape, str(x.dtype), x.tobytes()) for x in program.constants]
    guards = program.guards._replace(may_be_one=sorted(program.guards.may_be_one))  # type: ignore[arg-type]
    return {"text": repr((program.block, guards, program.modes)), "constants": constants}
