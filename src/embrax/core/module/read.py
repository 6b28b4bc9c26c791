"""What reading a field gives: ties filled in, buffers up to date, gradients stopped."""

from typing import Any

from embrax.core.foreign import Foreign
from embrax.core.forward.lent import lend
from embrax.core.forward.replicas import gathered
from embrax.core.module.fields import Role
from embrax.core.module.stopped import stop_gradient
from embrax.core.node import (
    Leaf,
    N,
    Node,
    children_of,
    layout_of,
    local_name,
    map_members,
    members,
    open_binding,
    role_within,
    roles_of,
    with_layout,
)
from embrax.core.paths import is_under, join
from embrax.core.static import Static, entries, refill
from embrax.core.tracing import is_traced


def read_leaf(leaf: Leaf) -> Any:
    value = leaf.value
    if leaf.kind == "buffer" and not leaf.frozen and (binding := open_binding(leaf.owner)):
        value = binding.cell.read(
            join(binding.path, leaf.name), value, layout_of(leaf.owner).training
        )
    return stop_gradient(value) if is_traced(value) and not leaf.trainable else value


def with_own_ties_filled(node: N) -> N:
    for alias, source in layout_of(node).ties:
        node = _fill(node, alias, _find(node, source))
    return node


def read_field(node: Node, field: str) -> Any:
    layout = layout_of(node)
    if field in layout.statics:
        return layout.statics[field].value
    prefix = local_name(node, field)
    for alias, source in layout.ties:
        if is_under(alias, prefix):
            node = _fill(node, alias, _find(node, source))

    def resolve(name: str, value: Any, role: Role) -> Any:
        if value is None or isinstance(value, Node):
            return value
        if isinstance(value, Static):
            return value.value
        if (pairs := entries(value)) is None:
            return gathered(read_leaf(Leaf(name, value, node, name, role)))
        items = [resolve(join(name, k), x, role_within(value, k, role)) for k, x in pairs]
        filled = refill(value, items)
        return lend(node, name, filled) if isinstance(filled, Foreign) else filled

    return resolve(prefix, children_of(node)[layout.names.index(field)], roles_of(node)[field])


def _find(node: Node, path: str) -> Leaf:
    path = dict(layout_of(node).ties).get(path, path)
    name, value, role = next(member for member in members(node) if is_under(path, member[0]))
    if isinstance(value, Node):
        return _find(value, path.removeprefix(name + "."))
    return Leaf(name, value, node, name, role)


def _fill(node: N, alias: str, source: Leaf) -> N:
    """Puts the source's leaf at `alias`, so that a submodule is whole when taken out alone."""

    def put(name: str, value: Any) -> Any:
        if name == alias:
            return source.value
        if isinstance(value, Node) and is_under(alias, name):
            return _fill(value, alias.removeprefix(name + "."), source)
        return value

    node = map_members(node, put)
    if all(name != alias for name, _, _ in members(node)):
        return node
    layout = layout_of(node)
    frozen = layout.frozen | {alias} if source.frozen else layout.frozen
    return with_layout(node, frozen=frozen, borrowed=layout.borrowed | {alias})
