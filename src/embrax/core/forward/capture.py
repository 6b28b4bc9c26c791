"""Reading the outputs of a model's inner layers."""

import fnmatch
from collections.abc import Callable, Mapping
from typing import Any

from embrax.core.checks import require_module
from embrax.core.errors import ConfigError
from embrax.core.forward.taps import Recorder, with_tap
from embrax.core.node import Node, modules, rebuild
from embrax.core.paths import suggest


def _matching(paths: list[str], pattern: str) -> list[str]:
    """The outermost matches: `blocks.*` means the blocks, and not all that is inside them."""
    if not isinstance(pattern, str):
        raise ConfigError(
            f"A pattern is a string such as 'blocks.*', but got {pattern!r}. "
            "Pass each pattern as an argument of its own."
        )
    found = dict.fromkeys(x for x in paths if x == pattern or fnmatch.fnmatchcase(x, pattern))
    if not found:
        raise ConfigError(f"{pattern!r} matches no submodule. {suggest(pattern, paths)}")
    return [x for x in found if not any(x[:i] in found for i, c in enumerate(x) if c == ".")]


def capture(
    model: Node, *patterns: str, add: Mapping[str, Any] | None = None
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """A function with the model's arguments, which gives `(output, {path: that module's output})`.

    A pattern names the outermost modules that it matches. If a module is called again, that output
    is under `"path#2"`, and so on. `add={path: array}` adds to a module's output, which is then
    captured too. The gradient with respect to that array is the gradient of the output.

    >>> import jax, jax.numpy as jnp
    >>> from embrax import nn
    >>> model = nn.Sequential(nn.Linear(2, 5), nn.ReLU(), nn.Linear(5, 1)).init(jax.random.key(0))
    >>> output, inner = capture(model, "1")(jnp.ones(2))
    >>> inner["1"].shape
    (5,)
    >>> slope = jax.grad(lambda zeros: capture(model, add={"1": zeros})(jnp.ones(2))[0].sum())
    >>> jnp.allclose(slope(jnp.zeros(5)), model[2].weight[0]).item()
    True
    """
    require_module("ex.capture", model)
    additions = {} if add is None else add
    if not isinstance(additions, Mapping):
        raise ConfigError(f"add is a dict of path to array, but got {type(add).__name__}.")
    if not patterns and not additions:
        raise ConfigError("ex.capture needs a pattern, as in ex.capture(model, 'blocks.*').")
    paths = [path for path, _ in modules(model) if path]
    for name in additions:
        if not isinstance(name, str) or name.partition("#")[0] not in paths:
            raise ConfigError(
                f"add takes whole paths, but there is no submodule at {name!r}. "
                + suggest(str(name), paths)
            )
    patterns += tuple(name.partition("#")[0] for name in additions)
    matches = [_matching(paths, pattern) for pattern in patterns]
    chosen = {path for found in matches for path in found}

    def captured(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        recorder = Recorder(additions)
        marked: Any = rebuild(
            model, on_module=lambda path, x: with_tap(x, recorder, path) if path in chosen else x
        )
        with recorder.opened() as frame:
            output = marked(*args, **kwargs)
        for pattern, found in zip(patterns, matches, strict=True):
            if not any(path in recorder.calls for path in found):
                raise ConfigError(
                    f"{pattern!r} matches {found[0]}, but the model never calls that: it is a "
                    "container, is unused, only lends its weights, or is part of a model that an "
                    "earlier release converted. Name a layer that is called."
                )
        for name in additions.keys() - frame.written.keys():
            path = name.partition("#")[0]
            raise ConfigError(
                f"add names {name!r}, but the calls of that module are "
                f"{[x for x in frame.written if x.partition('#')[0] == path]}."
            )
        return output, frame.written

    return captured
