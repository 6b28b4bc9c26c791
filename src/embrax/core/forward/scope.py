"""What a layer's forward pass may ask of the `apply` that runs it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from embrax.core.arrays import as_array, counted
from embrax.core.errors import ConfigError
from embrax.core.foreign import dotted
from embrax.core.forward.blame import blame
from embrax.core.forward.cell import Binding, running_step
from embrax.core.node import Node, layout_of, members, open_binding
from embrax.core.paths import is_under, join
from embrax.core.static import Static


def _binding(module: Node, need: str) -> Binding:
    binding = open_binding(module)
    if binding is None:
        raise blame(
            module,
            ConfigError,
            f"{need}, which works only under ex.apply. For inference call model.eval() first. "
            "For training use output, model = ex.apply(model, x, rng=key), or ex.make_train_step, "
            "and hold the layer in a field of the model. A model that a loss gets as an extra "
            "argument needs .eval(), or an ex.apply of its own.",
        )
    return binding


def next_key(module: Node) -> Array:
    """A fresh random key for a layer's forward pass, under `apply`."""
    binding = _binding(module, "draws random numbers")
    return binding.cell.draw(binding.path)


def current_step(model: Node) -> Array:
    """Inside a loss, how many steps the state has taken: an int32 that is 0 in the first step.

    `model` is the one that the loss was handed, or a layer of it.
    """
    if (
        not isinstance(model, Node)
        or open_binding(model) is None
        or (step := running_step()) is None
    ):
        raise ConfigError(
            "ex.current_step takes the model that a train step, or the validation of ex.fit, "
            "hands to the loss. Elsewhere there is no step: pass state.step as an extra argument."
        )
    return step


def is_frozen(module: Node, name: str) -> bool:
    """Whether one of the module's own parameters or buffers is frozen."""
    return name in layout_of(module).frozen


def update_buffer(module: Node, name: str, value: Any) -> None:
    """Gives one of the layer's buffers a new value in the model that `apply` returns.

    Later reads in the same pass see the new value. A frozen buffer keeps its old one.
    """
    write_buffer(module, name, value, synced=False)


def write_buffer(module: Node, name: str, value: Any, *, synced: bool) -> None:
    """`update_buffer`, where `synced` says that all replicas write the whole batch's value."""
    buffers = {key: (old, role) for key, old, role in members(module) if role.kind == "buffer"}
    held = {key: old for key, (old, _) in buffers.items() if not isinstance(old, Static)}
    wanted = [key for key in held if is_under(key, name)]
    if not wanted:
        raise blame(
            module,
            ConfigError,
            f"has no buffer {name!r}; its buffers are {list(held)}. "
            "Declare the field with ex.buffer() and give it an array.",
        )
    given = {name: value}
    if wanted != [name]:
        given = {join(name, dotted(path)): x for path, x in jax.tree.leaves_with_path(value)}
        given = {key: x for key, x in given.items() if key in held or key not in buffers}
        if set(given) != set(wanted):
            raise blame(module, ConfigError, f"holds {wanted}, but was given {list(given)}.")
    for key, item in given.items():
        if is_frozen(module, key):
            continue
        binding = _binding(module, f"updates its buffer {key}")
        new, dtype = as_array(item, key), held[key].dtype
        if jnp.issubdtype(new.dtype, jnp.inexact) and not jnp.issubdtype(dtype, jnp.inexact):
            raise blame(
                module,
                ConfigError,
                f"holds {key} as {dtype}, but was given {new.dtype}. Round and convert it first.",
            )
        if buffers[key][1].saved_as is not None:
            new = counted(new, key)
        binding.cell.write(join(binding.path, key), jax.lax.stop_gradient(new))
        binding.cell.shard_dependent |= not synced
