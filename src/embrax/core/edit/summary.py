"""Descriptions of a model for people: the `repr` tree and the `summary` table."""

from typing import Any

from embrax.core.checks import require_module
from embrax.core.lazy import Placeholder
from embrax.core.node import Node, layout_of, leaves, members, ties
from embrax.core.static import Static


def _short(value: Any) -> str:
    if isinstance(value, Static):
        return _short(value.value)
    if isinstance(value, Placeholder | type):
        return getattr(value, "__name__", None) or repr(value)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    return getattr(value, "__name__", None) or repr(value)


def render(node: Node) -> str:
    """A compact tree, with one line for each layer."""
    layout, name = layout_of(node), type(node).__name__
    parts = [f"{key}={_short(held)}" for key, held in layout.statics.items() if key[0] != "_"]
    nested = False
    for key, value, _ in members(node):
        nested |= isinstance(value, Node)
        text = render(value) if isinstance(value, Node) else _short(value)
        text = f"frozen {text}" if key in layout.frozen else text
        parts.append(f"{key}={text}" if key else text)
    if not layout.training:
        parts.append("training=False")
    if not nested:
        return f"{name}({', '.join(parts)})"
    return f"{name}(\n" + "".join("  " + part.replace("\n", "\n  ") + ",\n" for part in parts) + ")"


class _Table(str):
    """Text that a notebook or prompt shows as it is, without quotes and escapes."""

    def __repr__(self) -> str:
        return str(self)


def summary(model: Node) -> str:
    """A table of every array's path, kind, shape, dtype, count and bytes. Allocates nothing."""
    require_module("ex.summary", model)
    rows = [("path", "kind", "shape", "dtype", "count", "bytes")]
    parameters = trained = total_bytes = 0
    for leaf in leaves(model):
        value = leaf.value
        known = None not in value.shape
        count = int(value.size) if known else 0
        size = count * value.dtype.itemsize
        kind = f"frozen {leaf.kind}" if leaf.frozen else leaf.kind
        figures = (f"{count:,}", f"{size:,}") if known else ("?", "?")
        rows.append((leaf.path, kind, str(value.shape), str(value.dtype), *figures))
        parameters += count if leaf.kind == "param" else 0
        trained += count if leaf.trainable else 0
        total_bytes += size
    rows += [(alias, f"tied to {source}", "", "", "", "") for alias, source in ties(model).items()]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, row, "<<<<>>", widths)).rstrip() for row in rows]
    totals = f"{parameters:,} parameters ({trained:,} trainable), {total_bytes:,} bytes in all"
    return _Table("\n".join([*lines, f"{type(model).__name__}: {totals}"]))
