"""Reading and changing a model's submodules by path."""

from collections.abc import Callable
from typing import Any

from embrax.core import node
from embrax.core.checks import require_module
from embrax.core.errors import ConfigError
from embrax.core.module.classify import check_tree
from embrax.core.module.read import with_own_ties_filled
from embrax.core.module.tie import retie
from embrax.core.node import N, Node, map_members, members, rebuild, ties, with_layout
from embrax.core.paths import join


def modules(model: Node) -> dict[str, Any]:
    """Every module by path, parents first, each whole on its own. The model is at `""`.

    >>> from embrax import nn
    >>> list(modules(nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU()))))
    ['', '0', '1', '1.0']
    """
    require_module("ex.modules", model)
    found, pending = {}, [("", model)]
    while pending:
        path, module = pending.pop()
        found[path] = module
        inside = members(with_own_ties_filled(module))
        pending += reversed([(join(path, k), x) for k, x, _ in inside if isinstance(x, Node)])
    return found


def _untied(model: N) -> N:
    """A copy in which both ends of each tie hold the array."""

    def visit(_: str, value: Any) -> Any:
        return _untied(value) if isinstance(value, Node) else value

    return with_layout(map_members(with_own_ties_filled(model), visit), ties=())


def map_modules(model: N, fn: Callable[[str, Any], Any]) -> N:
    """A copy with `fn(path, module)` in place of each module, children first and the model last.

    A tied parameter stays tied, unless `fn` gives it a new array or its source another shape.
    """
    require_module("ex.map_modules", model)
    links, whole = ties(model), _untied(model)
    before = {leaf.path: leaf.value for leaf in node.leaves(whole)}

    def visit(path: str, module: Node) -> Node:
        if not isinstance(new := fn(path, module), Node):
            raise ConfigError(
                f"fn gave {type(new).__name__} for {path or 'the model'}, but must return a "
                "module. To keep one as it is, return it."
            )
        return new

    model = rebuild(whole, on_module=visit)
    after = {leaf.path: leaf.value for leaf in node.leaves(model)}
    kept = {
        alias: source
        for alias, source in links.items()
        if after.get(alias) is before[alias]
        and getattr(after.get(source), "shape", None) == before[alias].shape
    }
    model = retie(model, kept) if kept else model
    check_tree(model)
    return model
