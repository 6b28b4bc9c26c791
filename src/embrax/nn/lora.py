"""Low-rank adapters for fine-tuning."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import Placement, available_dtype, is_half, widen
from embrax.core.checks import require_module, require_positive
from embrax.core.edit.edit import freeze, replace, set_frozen, unfreeze
from embrax.core.edit.query import require_initialized
from embrax.core.edit.submodules import map_modules
from embrax.core.errors import ConfigError
from embrax.core.lazy import Placeholder, lazy
from embrax.core.module.base import Module, WritesInit
from embrax.core.module.fields import param
from embrax.core.module.tie import retie
from embrax.core.node import (
    Leaf,
    N,
    Node,
    layout_of,
    leaves,
    map_members,
    modules,
    rebuild,
    ties,
    with_layout,
)
from embrax.core.paths import is_under, join, select
from embrax.nn import init
from embrax.nn.dropout import Dropout
from embrax.nn.functional.affine import linear
from embrax.nn.linear import Linear
from embrax.nn.quantized import QuantizedLinear, dequantize, require_plain_linear

__all__ = ["LoRA", "add_lora", "merge_lora", "without_lora"]


class LoRA(Module, metaclass=WritesInit):
    """A frozen `Linear`, quantised or not, whose weight gains `alpha / rank * lora_B @ lora_A`.

    `lora_B` starts at zero, so a new adapter changes nothing. `alpha` defaults to `rank`. The
    adapter is at least float32 by default, since small updates vanish in half precision. Only the
    adapter's input passes through `dropout`.

    Shapes: `(..., in_features) -> (..., out_features)`.

    >>> LoRA(Linear(64, 32), rank=4).lora_A
    lazy float32[4,64]
    """

    _saved_settings: ClassVar[tuple[str, ...]] = ("alpha",)

    base_layer: Linear | QuantizedLinear
    lora_A: Array = param()
    lora_B: Array = param()
    dropout: Dropout
    rank: int
    alpha: float
    _notes: str | None = None
    """What `load_adapter` read and has no use for, which `save_adapter` writes back."""

    def __init__(
        self,
        base_layer: Linear | QuantizedLinear,
        rank: int = 8,
        alpha: float | None = None,
        dropout: float = 0.0,
        device: Placement = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        weight: Any
        if isinstance(base_layer, QuantizedLinear):
            shape = base_layer.out_features, base_layer.in_features
            weight = jax.ShapeDtypeStruct(shape, base_layer.scale.dtype)
        else:
            require_plain_linear("LoRA", base_layer)
            weight = base_layer.weight
        if alpha is not None and not (isinstance(alpha, numbers.Real) and 0 < alpha < math.inf):
            raise ConfigError(f"alpha must be a positive number, but got {alpha!r}.")
        self.rank = require_positive("rank", rank)
        self.alpha = float(rank if alpha is None else alpha)
        self.dropout = Dropout(dropout)
        self.base_layer = freeze(base_layer)
        outputs, inputs = weight.shape
        dtype = jnp.promote_types(weight.dtype, jnp.float32) if dtype is None else dtype
        bound = 1 / math.sqrt(max(inputs, 1))
        self.lora_A = lazy((rank, inputs), init.uniform(-bound, bound), dtype, device=device)
        self.lora_B = lazy((outputs, rank), init.zeros(), dtype, device=device)

    def __call__(self, input: Array) -> Array:
        output = self.base_layer(input)
        update = linear(linear(self.dropout(input), self.lora_A), self.lora_B)
        return output + (self.alpha / self.rank * update).astype(output.dtype)

    @property
    def weight(self) -> Array:
        """The adapted weight, so that code which reads a layer's weight sees the adapter too."""
        base = self.base_layer.weight
        return (base + _update(self)).astype(base.dtype)

    @property
    def bias(self) -> Array | None:
        return self.base_layer.bias

    @property
    def in_features(self) -> int:
        return self.base_layer.in_features

    @property
    def out_features(self) -> int:
        return self.base_layer.out_features


def _update(layer: LoRA) -> Array:
    product = jnp.matmul(widen(layer.lora_B), widen(layer.lora_A), precision="highest")
    return layer.alpha / layer.rank * product


def add_lora(
    model: N,
    *patterns: str,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    dtype: DTypeLike | None = None,
) -> N:
    """A copy with a `LoRA` around each matching `Linear`, and the rest of the model frozen.

    No pattern means every `Linear`. The adapters are lazy, so call `init` next. A pretrained
    model's classifier, and any layer that is still lazy beside loaded ones, train in full instead.

    >>> import embrax as ex
    >>> model = ex.nn.Sequential(Linear(4, 4), Linear(4, 2))
    >>> list(ex.trainable(add_lora(model, "0", rank=2)))
    ['0.lora_A', '0.lora_B']
    """
    require_module("nn.add_lora", model)
    adapted = {join(path, "base_layer") for path in _paths_of(model, LoRA)}
    free = [path for path in _paths_of(model, Linear | QuantizedLinear) if path not in adapted]
    what = f"Linear of {type(model).__name__} that has no adapter"
    matched = select(free, patterns, what) if patterns else free
    if not matched:
        raise ConfigError(f"There is no {what}.")

    model, new = with_new_layers(model)
    in_full = {x.path.rpartition(".")[0] for x in leaves(model) if x.path in new}
    named = (x for x in matched if x not in in_full or any(is_under(x, p) for p in patterns))
    chosen = set(named) or set(matched)
    # After an earlier call, whatever trains beside its adapters is meant to.
    if not (adapted and _are_frozen(model, chosen)):
        model = set_frozen(model, {x.path for x in _base_leaves(model)} - new, True)
    settings = {"rank": rank, "alpha": alpha, "dropout": dropout, "dtype": dtype}
    return with_adapters(model, dict.fromkeys(chosen, settings))


def _base_leaves(model: Node) -> list[Leaf]:
    return [x for x in leaves(model) if x.kind != "constant" and not isinstance(x.owner, LoRA)]


def _are_frozen(model: Node, layers: Collection[str]) -> bool:
    """A quantised layer may have no parameter, so the nearest module with some speaks for it."""

    def upwards(path: str) -> list[str]:
        parts = path.split(".")
        return [".".join(parts[:end]) for end in range(len(parts), -1, -1)]

    has_frozen: dict[str, bool] = {}
    for leaf in (x for x in _base_leaves(model) if x.kind == "param"):
        has_frozen |= {x: has_frozen.get(x, False) or leaf.frozen for x in upwards(leaf.path)}
    return all(next((has_frozen[x] for x in upwards(k) if x in has_frozen), True) for k in layers)


def classifiers_of(model: Node) -> tuple[str, ...]:
    """The paths of the pretrained models' classifiers, each with a dot at its end."""
    found = ((path, getattr(type(node), "classifiers", ())) for path, node in modules(model))
    return tuple(
        f"{join(path, x)}." for path, names in found if type(names) is tuple for x in names
    )


def with_new_layers(model: N, known: Collection[str] = ()) -> tuple[N, set[str]]:
    """The arrays that may be random, and so must train, and the model with those not quantised."""

    def find(model: Node) -> list[Leaf]:
        rest, heads = _base_leaves(model), classifiers_of(model)
        lazy = {x.path for x in rest if isinstance(x.value, Placeholder)}
        lazy = lazy if len(lazy) < len(rest) else set()  # A wholly lazy model is yet to be loaded.
        new = (x for x in rest if x.path in lazy or x.path.startswith(heads))
        return [x for x in new if x.path not in known]

    if not any(x.trainable for x in _base_leaves(model)):
        return model, set()
    small = {x.path.rpartition(".")[0] for x in find(model) if isinstance(x.owner, QuantizedLinear)}
    if small:
        model = map_modules(model, lambda path, x: unfreeze(dequantize(x)) if path in small else x)
    return model, {x.path for x in find(model) if not x.frozen}


def with_adapters(
    model: N, settings: Mapping[str, Mapping[str, Any]], notes: str | None = None
) -> N:
    """A copy with a `LoRA` of these arguments at each path. Frozen flags stay as they are."""

    def wrap(path: str, node: Any) -> Node:
        if path not in settings:
            return node  # type: ignore[no-any-return]
        try:
            layer = LoRA(node, **settings[path])
        except ConfigError as error:
            raise ConfigError(f"Cannot adapt {path or 'the model'}: {error}") from None
        return replace(layer, {"base_layer": node, "_notes": notes}).train(node.training)

    return _swap(model, wrap, _moves_into_adapters(settings), ())


def notes_of(layer: LoRA) -> str | None:
    return layer._notes


def without_lora(model: N) -> N:
    """The base model, which shares its arrays with `model`."""
    require_module("nn.without_lora", model)
    moves = {new: old for old, new in _moves_into_adapters(_paths_of(model, LoRA)).items()}
    own = {x.path for x in leaves(model) if isinstance(x.owner, LoRA)}
    gone = own | {alias for alias, source in ties(model).items() if source in own}
    return _swap(model, lambda _, x: x.base_layer if isinstance(x, LoRA) else x, moves, gone)


def _moves_into_adapters(paths: Collection[str]) -> dict[str, str]:
    names = "weight", "bias"
    return {join(path, x): join(path, "base_layer", x) for path in paths for x in names}


def merge_lora(model: N, *, dtype: DTypeLike | None = None) -> N:
    """A copy with each `LoRA` folded into a plain `Linear`, with the same outputs up to rounding.

    Half precision would round most of a small adapter away. So the merged weights are float32, or
    `dtype`, and the model's other half-precision arrays follow them. Frozen flags stay as they
    are. A tied weight that has an adapter leaves its tie, since the other layers must not change.
    """
    require_initialized("nn.merge_lora", model)
    adapted = _paths_of(model, LoRA)
    if not adapted:
        raise ConfigError(f"{type(model).__name__} has no LoRA to merge. See nn.add_lora.")
    target = available_dtype(jnp.float32 if dtype is None else dtype)
    if not jnp.issubdtype(target, jnp.floating):
        raise ConfigError(f"dtype must be floating, such as jnp.float32, but got {dtype!r}.")

    def merge(path: str, node: Node) -> Node:
        if not isinstance(node, LoRA):
            return node
        layer = dequantize(node.base_layer)
        base = widen(layer.weight)
        weight = (base + _update(node)).astype(base.dtype if dtype is None else target)
        # XLA's CPU backend deadlocks when many products of sharded arrays are queued.
        return replace(layer, {"weight": jax.block_until_ready(weight)})

    def follow(leaf: Leaf) -> Any:
        return leaf.value.astype(target) if is_half(leaf.value) else leaf.value

    moves = {join(path, "base_layer.bias"): join(path, "bias") for path in adapted}
    changed = ("base_layer.weight", "lora_A", "lora_B")
    merged = _swap(model, merge, moves, {join(path, name) for path in adapted for name in changed})
    return rebuild(merged, follow)


def _paths_of(model: Node, kind: Any) -> list[str]:
    return [path for path, node in modules(model) if isinstance(node, kind)]


def _swap(
    model: N, fn: Callable[[str, Node], Node], moves: Mapping[str, str], untied: Collection[str]
) -> N:
    """Maps the modules, each made whole first. Ties follow `moves`, and let go of `untied`."""
    links, held = ties(model), {leaf.path: leaf for leaf in leaves(model)}

    def visit(path: str, node: Node) -> Node:
        frozen = set(layout_of(node).frozen)

        def fill(name: str, value: Any) -> Any:
            if join(path, name) not in links:
                return value
            source = held[links[join(path, name)]]
            frozen.update([name] if source.frozen else [])
            return source.value

        node = map_members(node, fill)
        return fn(path, with_layout(node, frozen=frozenset(frozen), ties=()))

    kept: dict[str, str] = {}
    for source in set(links.values()):
        group = [source, *(alias for alias in links if links[alias] == source)]
        group = [moves.get(path, path) for path in group if path not in untied]
        kept.update((alias, group[0]) for alias in group[1:])
    return retie(rebuild(model, on_module=visit), kept)
