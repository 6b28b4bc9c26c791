"""Sharing one parameter between two paths."""

from collections.abc import Mapping

from embrax.core.checks import require_module
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.module.infer import Unsized
from embrax.core.node import (
    TIED,
    N,
    Node,
    layout_of,
    leaves,
    map_members,
    members,
    modules,
    rebuild,
    ties,
    with_layout,
)
from embrax.core.paths import is_under, join, suggest


def tie(model: N, path: str, *, to: str) -> N:
    """A copy in which the parameter at `path` reads the one at `to`.

    There is then one leaf, and its gradient is the sum over both uses. Given two modules, `tie`
    ties each parameter of the first to its namesake in the second. In an `__init__`,
    `tie(self, ...)` takes effect when the module is finished.
    """
    require_module("ex.tie", model)
    if "_layout" not in model.__dict__:
        model.__dict__.setdefault("_pending_ties", []).append((path, to))
        return model
    links, held = ties(model), {leaf.path: leaf for leaf in leaves(model)}
    names = [*(name for name, leaf in held.items() if leaf.kind != "constant"), *links]
    ends = [sorted(name[len(end) :] for name in names if is_under(name, end)) for end in (path, to)]
    for end, found in zip((path, to), ends, strict=True):
        if not found or not end:
            raise ConfigError(f"ex.tie found no parameter at {end!r}. {suggest(end, names)}")
    if ends[0] != ends[1] or path == to:
        raise ConfigError(
            f"ex.tie needs two different parameters, or two modules with the same parameters, but "
            f"got {[path + x for x in ends[0]]} and {[to + x for x in ends[1]]}."
        )
    for suffix in ends[0]:
        alias, source = path + suffix, links.get(to + suffix, to + suffix)
        mine, theirs = held[links.get(alias, alias)], held[source]
        if "buffer" in (mine.kind, theirs.kind):
            raise ConfigError(
                f"Only parameters can be tied, but {alias} or {source} is a buffer. "
                "To share a whole layer, keep it in one field and call it twice."
            )
        if isinstance(mine.owner, Unsized) or isinstance(theirs.owner, Unsized):
            raise ConfigError(f"Call init with an example input before you tie {alias}.")
        if (mine.value.shape, mine.value.dtype) != (theirs.value.shape, theirs.value.dtype):
            raise ShapeError(
                f"Cannot tie {alias}, which is {mine.value.dtype} {mine.value.shape}, to {source}, "
                f"which is {theirs.value.dtype} {theirs.value.shape}. They must be alike."
            )
        if alias != source:
            links = {a: source if s == alias else s for a, s in links.items()} | {alias: source}
    return retie(model, links)


def with_borrowed_ties(model: N) -> N:
    """Ties again the layers that were taken out of a tied model, and are together in this one."""
    held = [leaf for leaf in leaves(model) if leaf.kind == "param"]
    borrowed = {x.path: id(x.value) for x in held if x.name in layout_of(x.owner).borrowed}
    if not borrowed:
        return model
    sources = {value: path for path, value in reversed(borrowed.items())}
    sources |= {id(x.value): x.path for x in reversed(held) if x.path not in borrowed}
    links = {path: sources[value] for path, value in borrowed.items() if sources[value] != path}
    return retie(model, links) if links else model


def retie(model: N, links: Mapping[str, str]) -> N:
    """A copy with these ties added to those that its parts bring along.

    Each tie is kept by the innermost module that holds both ends.
    """
    held = {leaf.path for leaf in leaves(model) if leaf.kind == "param"}
    holes = {
        join(path, name)
        for path, node in modules(model)
        for name, value, _ in members(node)
        if value is TIED
    }
    links = {a: s for a, s in ties(model).items() if a in holes} | dict(links)
    places = {path for path, _ in modules(model)}
    kept: dict[str, list[tuple[str, str]]] = {}
    for alias, source in sorted(links.items()):
        if source not in held and source not in holes:
            raise ConfigError(
                f"{alias} is tied to {source}, which would be gone. "
                f"Replace the module that holds {alias} as well."
            )
        home = alias
        while home not in places or not is_under(source, home):
            home = home.rpartition(".")[0]
        cut = len(home) + 1 if home else 0
        kept.setdefault(home, []).append((alias[cut:], source[cut:]))

    def visit(path: str, node: Node) -> Node:
        node = map_members(node, lambda name, value: TIED if join(path, name) in links else value)
        frozen = frozenset(x for x in layout_of(node).frozen if join(path, x) not in links)
        return with_layout(node, ties=tuple(kept.pop(path, ())), frozen=frozen)

    return rebuild(model, on_module=visit)
