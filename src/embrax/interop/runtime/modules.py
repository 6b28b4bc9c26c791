"""The modules that `from_torch` returns. They need no torch, and pickles name these classes."""

import functools
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.arrays import as_array, is_array, is_floating
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.forward.scope import update_buffer
from embrax.core.module.base import Module
from embrax.core.module.fields import buffer, param, skip
from embrax.core.node import leaves, modules, open_binding
from embrax.interop.runtime.program import Program, Run, describe
from embrax.interop.runtime.sizes import Guards, Shapes, evaluate, sizes_in, spelled
from embrax.interop.runtime.trees import named_leaves

ANY_KIND = "any"
"""For an argument that is passed on as it is."""


class Submodule(Module):
    """Holds the weights and children of a torch module. The whole model's graph does its work.

    Whole numbers and flags are held as floats, since `jax.grad` refuses other leaves.
    """

    _inline: ClassVar[tuple[str, ...]] = "_weights", "_buffers", "_integers", "_flags", "_parts"

    _weights: Mapping[str, Any] = param()
    _buffers: Mapping[str, Any] = buffer()
    _integers: Mapping[str, Any] = buffer(saved_as=np.int64)
    _flags: Mapping[str, Any] = buffer(saved_as=np.bool_)
    _parts: Mapping[str, Any]
    _torch_class: str

    def _class_name(self) -> str:
        return self._torch_class

    def __getitem__(self, key: str | int) -> Any:
        for field in reversed(self._inline):
            if str(key) in (held := getattr(self, field)):
                return held[str(key)]
        if isinstance(key, int):
            return tuple(self)[key]
        raise KeyError(key)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and name not in self._roles and "_layout" in self.__dict__:
            try:
                return self[name]
            except KeyError:
                raise AttributeError(
                    f"{self._torch_class} has no weight or layer {name!r}."
                ) from None
        raise AttributeError(name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._parts.values())

    def __len__(self) -> int:
        return len(self._parts)

    def __bool__(self) -> bool:
        return True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ConfigError(
            f"this {self._torch_class} was converted as a part of a larger model, and runs only "
            "within it. To call it alone, give it to ex.from_torch on its own."
        )


class Interface(NamedTuple):
    """How a forward pass is called: its positional names, and what the example gave."""

    positional: tuple[str, ...]
    arrays: tuple[tuple[str, int, str], ...]
    """The name, rank and kind of dtype of each."""
    settings: tuple[tuple[str, Any], ...]
    defaults: tuple[tuple[str, Any], ...]

    def flattened(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The values of a call by name. An argument of `None` stays: it may not be the default."""
        names = [*self.positional, *(f"args[{i}]" for i in range(len(args)))]
        given = dict(zip(names, args, strict=False))
        if twice := given.keys() & kwargs.keys():
            raise TypeError(f"The model got two values for {min(twice)}.")
        given |= kwargs
        return named_leaves(given) | {name: x for name, x in given.items() if x is None}

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The arrays of a call, in the example's order."""
        given, defaults = self.flattened(args, kwargs), dict(self.defaults)
        arrays, settings = [name for name, _, _ in self.arrays], dict(self.settings)
        if missing := [name for name in arrays if given.get(name) is None]:
            raise ConfigError(
                f"it was converted with the arrays {', '.join(arrays)}, but this call lacks "
                f"{missing[0]}. Pass it, or convert again with an example that lacks it too."
            )
        for name in (given.keys() | settings.keys()) - set(arrays):
            now, then = (x.get(name, defaults.get(name)) for x in (given, settings))
            now = then if name == "use_cache" and now is None else now
            if hasattr(now, "shape") or now != then:
                raise ConfigError(
                    f"it was converted with {name}={then!r}, which is fixed in its graph, but got "
                    f"{'an array' if hasattr(now, 'shape') else repr(now)}. Convert it again with "
                    f"an example that has this {name}. Only tensors of the example may vary."
                )
        return [_checked(given[name], name, rank, kind) for name, rank, kind in self.arrays]


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """A torch tensor's values. NumPy has no bfloat16 of its own, so that goes through float32."""
    tensor = tensor.detach().cpu().resolve_conj()
    wide = tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
    return np.asarray(wide.numpy(), jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def kind_of(dtype: Any) -> str:
    kinds = ("bool", "integer", "floating", "complexfloating")
    return next(name for name in kinds if jnp.issubdtype(dtype, getattr(jnp, name)))


def _checked(value: Any, name: str, rank: int, kind: str) -> Any:
    if kind == ANY_KIND:
        return value
    array = as_array(to_numpy(value) if hasattr(value, "detach") else value, name)
    array = array.astype(int) if array.dtype == bool and kind == "integer" else array
    if (array.ndim, kind_of(array.dtype)) != (rank, kind):
        raise ShapeError(
            f"{name} must be {kind} with {rank} axes, as in the example that it was converted "
            f"with, but got {array.dtype} of shape {array.shape}."
        )
    return array


class Variant(NamedTuple):
    """The program for one choice of modes, or why there is none. `training` lists submodules."""

    training: tuple[str, ...]
    program: Program | str


class Forward:
    """`copies` pairs each further path of a shared buffer with its first, and `aliases` of a layer.

    `inlined` has the submodules whose code is in the programs.
    """

    def __init__(
        self,
        interface: Interface,
        variants: tuple[Variant, ...] = (),
        copies: tuple[tuple[str, str], ...] = (),
        aliases: tuple[tuple[str, str], ...] = (),
        inlined: tuple[str, ...] = (),
    ) -> None:
        self.interface, self.variants, self.copies = interface, variants, copies
        self.aliases, self.inlined = aliases, inlined

    @functools.cached_property
    def digest(self) -> str:
        programs = [(x, y if isinstance(y, str) else describe(y)) for x, y in self.variants]
        return hashlib.sha256(
            repr((self.interface, programs, self.copies, self.aliases)).encode()
        ).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Forward) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def _require_no_idle_edit(self, parts: Mapping[str, Any]) -> None:
        for path in (x for x in self.inlined if not isinstance(parts.get(x), Submodule)):
            raise ConfigError(
                f"{path} was replaced, but its code is part of the converted graph. Replace the "
                "layers in it one by one, or make the change in PyTorch and convert again."
            )
        for alias, first in (pair for pair in self.aliases if pair[0] in parts):
            # Its weights are tied to the first's. Any of its own would have no effect.
            copied = {path.removeprefix(f"{alias}.") for path, _ in self.copies}
            own = {x.path: x.value.shape for x in leaves(parts[alias]) if x.path not in copied}
            theirs = {x.path: x.value.shape for x in leaves(parts[first])}
            if not own.items() <= theirs.items():
                raise ConfigError(
                    f"{alias} was changed, but it is another name for {first}, which is the one "
                    f"that runs. Make the change at {first} too."
                )

    def program_for(self, model: Module) -> Program:
        parts: dict[str, Any] = dict(modules(model))
        known = {path for variant in self.variants for path in variant.training}
        modes = {k: x.training for k, x in parts.items() if k in known and isinstance(x, Submodule)}
        self._require_no_idle_edit(parts)
        is_one = all(x.program is self.variants[0].program for x in self.variants)
        for training, program in self.variants:
            if is_one or {path for path in modes if modes[path]} == modes.keys() & training:
                if isinstance(program, str):
                    mode = "training" if model.training else "eval"
                    raise ConfigError(f"it has no {mode} mode. {program}")
                return program
        raise ConfigError(
            "its submodules are in a mixture of modes that it was not converted in. Call .train() "
            "or .eval() on the whole model, or set the modes in PyTorch and convert again."
        )


class Converted(Submodule):
    """A torch module as an embrax one. It takes the same arguments, and gives the same outputs."""

    _forward: Forward = skip()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return run_forward(self, self._forward, args, kwargs)


def run_forward(
    model: Module,
    forward: Forward,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    runner: type[Run] = Run,
) -> Any:
    program, inputs = forward.program_for(model), forward.interface.inputs(args, kwargs)
    shapes = [x.shape for x in inputs]
    require_guards(program.guards, forward.interface, shapes)
    run = runner(program, model, inputs)
    result = run.block(program.block)
    for copy, first in forward.copies if open_binding(model) else ():
        owner, _, name = copy.rpartition(".")
        update_buffer(run.module(owner), name, run.module(first))
    if holds := program.guards.later(shapes):  # An exported program cannot raise.
        is_sound = jnp.array(holds).all()
        result = jax.tree.map(lambda x: _or_nan(is_sound, x), result)
    return result


def require_guards(guards: Guards, interface: Interface, shapes: Shapes) -> None:
    if (broken := guards.broken(shapes)) is not None:
        names = [name for name, _, _ in interface.arrays]
        now = (f"{spelled(x, names)} is {evaluate(x, shapes)}" for x in sorted(sizes_in(broken)))
        raise ShapeError(
            f"its graph holds only where {spelled(broken, names)[1:-1]}, but "
            f"{' and '.join(now)}. Pad or resize the input to fit, or convert again with an "
            "example of this shape. To let a size vary, the module must not pass it to int, "
            "float or range, or branch on it."
        )


def _or_nan(is_sound: Any, x: Any) -> Any:
    return jnp.where(is_sound, x, jnp.nan) if is_array(x) and is_floating(x) else x
