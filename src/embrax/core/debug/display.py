"""A model as a tree with shapes: in text for `repr`, and through treescope for a notebook."""

import importlib.util
from collections.abc import Iterator
from typing import Any

from embrax.core.lazy import Placeholder
from embrax.core.node import Node, class_name, layout_of, leaves, members
from embrax.core.static import Static


def _short(value: Any) -> str:
    if isinstance(value, Static):
        return _short(value.value)
    if isinstance(value, Placeholder | type):
        return getattr(value, "__name__", None) or repr(value)
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}[{','.join(map(str, value.shape))}]"
    return getattr(value, "__name__", None) or repr(value)


def _fields(node: Node) -> Iterator[tuple[str, Node | str]]:
    """Each name, with its submodule or with a short text."""
    layout = layout_of(node)
    yield from ((key, _short(held)) for key, held in layout.statics.items() if key[0] != "_")
    for key, value, _ in members(node):
        frozen = "frozen " if key in layout.frozen else ""
        yield key, value if isinstance(value, Node) else frozen + _short(value)
    if not layout.training:
        yield "training", "False"


def render(node: Node) -> str:
    """A compact tree, with one line for each layer."""
    name, parts, nested = type(node).__name__, [], False
    for key, value in _fields(node):
        nested |= isinstance(value, Node)
        text = render(value) if isinstance(value, Node) else value
        parts.append(f"{key}={text}" if key else text)
    if not nested:
        return f"{name}({', '.join(parts)})"
    return f"{name}(\n" + "".join("  " + part.replace("\n", "\n  ") + ",\n" for part in parts) + ")"


def render_for_notebook(node: Node) -> dict[str, str]:
    """A tree that folds, or nothing without treescope. It reads no array's values."""
    if importlib.util.find_spec("treescope") is None:
        return {}
    import treescope

    return {"text/html": treescope.render_to_html(node)}


def render_for_treescope(node: Node, path: str | None) -> Any:
    from treescope import formatting_util, rendering_parts as parts

    lines = []
    for key, value in _fields(node):
        if isinstance(value, Node):
            shown = render_for_treescope(value, None)
        else:
            shown = parts.build_one_line_tree_node(value)
        lines.append(parts.siblings_with_annotations(f"{key}=" if key else "", shown))
    sizes = [x.value.size for x in leaves(node) if x.kind == "param" and None not in x.value.shape]
    return parts.build_foldable_tree_node_from_children(
        prefix=f"{class_name(node)}(",
        children=lines,
        suffix=")",
        comma_separated=True,
        path=path,
        background_color=formatting_util.color_from_string(class_name(node)),
        first_line_annotation=parts.comment_color(parts.text(f"  # {sum(sizes):,} parameters"))
        if sizes
        else None,
    )
