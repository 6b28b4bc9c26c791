"""The base class of every model and layer."""

import abc
import dataclasses
import functools
import inspect
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import jax
from jax import Array

from embrax.core.debug.display import render, render_for_notebook, render_for_treescope
from embrax.core.errors import ConfigError, EmbraxError, FrozenError
from embrax.core.forward.blame import locating
from embrax.core.lazy import Placeholder
from embrax.core.module.classify import check_tree, classify
from embrax.core.module.fields import buffer, param, role_of, skip
from embrax.core.module.infer import size_from_inputs
from embrax.core.module.read import read_field
from embrax.core.module.tie import tie, with_borrowed_ties
from embrax.core.node import (
    Leaf,
    Node,
    assemble,
    children_of,
    halves,
    layout_of,
    leaves,
    rebuild,
    with_layout,
)
from embrax.core.numerics.random import as_key, fold_in
from embrax.core.paths import stable_hash
from embrax.core.processes import exchange
from embrax.core.static import Static, make_exportable
from embrax.core.tracing import is_traced

_SETTINGS = bool, int, float, str, int | None, float | None
_RESERVED = ("init", "train", "eval", "training", "_layout", "_children", "_roles", "_inline")


class _FieldReader:
    """Serves a field of a built module. During `__init__` the instance's own dict comes first."""

    def __init__(self, field: dataclasses.Field[Any]) -> None:
        self.field = field

    def __get__(self, module: Node | None, owner: type) -> Any:
        field = self.field
        if module is not None and "_layout" in module.__dict__:
            return read_field(module, field.name)
        if field.default is not dataclasses.MISSING:
            return field.default
        if module is not None and field.default_factory is not dataclasses.MISSING:
            return module.__dict__.setdefault(field.name, field.default_factory())
        raise AttributeError(f"{owner.__name__}.{field.name} is not set yet.")


@dataclass_transform(eq_default=False, field_specifiers=(param, buffer, skip, dataclasses.field))
class _ModuleMeta(abc.ABCMeta):
    if not TYPE_CHECKING:  # Type checkers should keep reading each class's own __init__.

        def __call__(cls, /, *args, **kwargs):
            module = super().__call__(*args, **kwargs)
            if hasattr(cls, "__post_init__") and "_has_post_inited" not in module.__dict__:
                module.__post_init__()  # Only a generated __init__ calls it.
            _finish(module)
            return module

        @property
        def __signature__(cls):
            signature = inspect.signature(cls.__init__)
            return signature.replace(parameters=list(signature.parameters.values())[1:])


if TYPE_CHECKING:

    class WritesInit(_ModuleMeta):
        """The metaclass of a layer with its own `__init__`, which its subclasses then inherit.

        Type checkers make an `__init__` from the fields for each class whose metaclass is exactly
        `_ModuleMeta`, even if a base has written one.
        """

else:  # A second metaclass would conflict with those that users derive from the first.
    WritesInit = _ModuleMeta


def _finish(module: "Module") -> None:
    cls = type(module)
    unset = [name for name in cls._roles if not hasattr(module, name)]
    if unset:
        raise ConfigError(
            f"{cls.__name__}.__init__ did not set {', '.join(unset)}. "
            "Assign every declared field (None will do), or give it a default."
        )
    values = {name: getattr(module, name) for name in cls._roles}
    for field in dataclasses.fields(cls):
        value, place = values[field.name], f"{cls.__name__}.{field.name}"
        is_setting = field.type in _SETTINGS and cls.__module__.startswith("embrax.")
        has_axes = bool(getattr(value, "shape", None))
        if is_setting and has_axes and value.size > (field.type is not bool):
            raise ConfigError(
                f"{place} is a setting, but got an array of shape {value.shape}. Build the layer "
                f"and then call it, as in nn.{cls.__name__}(...)(x)."
            )
    layout, children = classify(cls, values)
    pending_ties = module.__dict__.get("_pending_ties", ())
    module.__dict__.clear()
    module.__dict__.update(_layout=layout, _children=children)
    module.__dict__.update(with_borrowed_ties(module).__dict__)
    check_tree(module)
    for path, source in pending_ties:
        module.__dict__.update(tie(module, path, to=source).__dict__)


def _noted(post_init: Any) -> Any:
    @functools.wraps(post_init)
    def wrapper(self: Any, *args: Any) -> None:
        self.__dict__["_has_post_inited"] = True
        post_init(self, *args)

    return wrapper


def _declare(cls: Any) -> None:
    """Makes `cls` a dataclass and a pytree."""
    annotated = inspect.get_annotations(cls)
    for name, value in cls.__dict__.items():
        if name not in annotated and (name in cls._roles or isinstance(value, dataclasses.Field)):
            raise ConfigError(
                f"{cls.__name__}.{name} is a field, so it needs an annotation: {name}: <type> = ..."
            )
    cls._writes_init = "__init__" in cls.__dict__ or any(
        base.__dict__.get("_writes_init") for base in cls.__mro__[1:]
    )
    if hasattr(cls, "__post_init__"):
        cls.__post_init__ = _noted(cls.__post_init__)
    dataclasses.dataclass(cls, init=not cls._writes_init, eq=False, repr=False)
    fields = dataclasses.fields(cls)
    cls._roles = {field.name: role_of(field) for field in fields}
    for field in fields:
        if field.name in _RESERVED:
            raise ConfigError(
                f"{cls.__name__} declares the field {field.name!r}, but every module has that "
                "attribute already. Choose another name."
            )
        setattr(cls, field.name, _FieldReader(field))
    if inspect.isfunction(cls.__dict__.get("__call__")):
        cls.__call__ = locating(cls.__call__)

    def with_keys(module: Node) -> tuple[list[tuple[Any, Any]], Any]:
        keys = map(jax.tree_util.GetAttrKey, layout_of(module).names)
        return list(zip(keys, children_of(module), strict=True)), layout_of(module)

    jax.tree_util.register_pytree_with_keys(
        cls,
        with_keys,
        lambda layout, children: assemble(cls, layout, children),
        halves,
    )
    make_exportable(cls)


class Module(Node, metaclass=_ModuleMeta):
    """An immutable dataclass that is also a pytree of arrays.

    Declare every field. Mark trained arrays with `param()`, saved state with `buffer()`, and
    constant arrays with `skip()`. Submodules and settings need no mark.

    >>> import jax.numpy as jnp
    >>> class Scale(Module):
    ...     weight: Array = param()
    ...     def __call__(self, x):
    ...         return x * self.weight
    >>> jax.grad(lambda model: model(3.0))(Scale(jnp.array(2.0))).weight
    Array(3., dtype=float32)
    """

    _writes_init: ClassVar[bool] = False

    def __init_subclass__(cls, init: bool = True, **kwargs: Any) -> None:
        """`init=False` only tells type checkers that the class inherits a written `__init__`."""
        super().__init_subclass__(**kwargs)
        _declare(cls)

    @property
    def training(self) -> bool:
        """Whether the module is in training mode, as new modules are."""
        return self._layout.training if "_layout" in self.__dict__ else True

    def init(self, rng: Array, *example_inputs: Any, **example_kwargs: Any) -> Self:
        """A copy with every placeholder that is left filled.

        Each array's key depends on `rng` and its path alone, so adding a layer changes no other
        layer's values. Example inputs are needed only for `nn.Lazy*` layers.
        """
        key = as_key(rng)
        places = (x.value.placement for x in leaves(self) if isinstance(x.value, Placeholder))
        if not all(getattr(x, "is_fully_addressable", True) for x in places) and not is_traced(key):
            exchange("initialising a model", random_key_or_seed=jax.random.key_data(key))

        def fill(leaf: Leaf) -> Any:
            if not isinstance(leaf.value, Placeholder):
                return leaf.value
            try:
                words = stable_hash(leaf.value.key_path(leaf.path))
                return leaf.value.materialize(fold_in(key, *words))
            except EmbraxError as error:
                raise type(error)(f"{leaf.path}: {error}") from None

        return rebuild(size_from_inputs(self, example_inputs, example_kwargs), fill)

    def train(self, mode: bool = True) -> Self:
        """A copy with `training` set throughout."""
        return rebuild(self, on_module=lambda _, node: with_layout(node, training=bool(mode)))

    def eval(self) -> Self:
        """A copy in evaluation mode: no dropout, and BatchNorm uses its running statistics."""
        return self.train(False)

    def __setstate__(self, state: Any) -> None:
        """A pickle from before the class gained a setting gets that setting's default."""
        self.__dict__.update(state)
        if (layout := state.get("_layout")) and len(self._roles) > len(
            {*layout.names, *layout.statics}
        ):
            statics = {
                x.name: layout.statics.get(x.name) or Static(x.default)
                for x in dataclasses.fields(self)
                if x.name in layout.statics
                or (x.name not in layout.names and x.default is not dataclasses.MISSING)
            }
            self.__dict__["_layout"] = dataclasses.replace(layout, statics=statics)

    def __repr__(self) -> str:
        return render(self) if "_layout" in self.__dict__ else f"{type(self).__name__}(...)"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        """What a notebook shows in place of the `repr`, if anything."""
        return render_for_notebook(self)

    def __treescope_repr__(self, path: str | None, subtree_renderer: Any) -> Any:
        return render_for_treescope(self, path)

    if not TYPE_CHECKING:  # A visible __setattr__ would let type checkers accept any name.

        def __setattr__(self, name, value):
            owner = type(self).__name__
            if name == "__orig_class__":  # typing sets this on an instance of Model[T].
                return
            if "_layout" in self.__dict__:
                fix = f"model = ex.replace(model, {{{name!r}: value}})"
                if name == "training":
                    fix = "model = model.train() or model = model.eval()"
                elif name in self._roles and self._roles[name].kind == "buffer":
                    fix += f", or ex.update_buffer(self, {name!r}, value) in a forward pass"
                raise FrozenError(f"Cannot assign {owner}.{name}: modules are frozen. Use {fix}.")
            if name not in self._roles:
                raise FrozenError(
                    f"{owner}.{name} is not a declared field. Add `{name}: <type>` to the class "
                    "body, with `= ex.param()` or `= ex.buffer()` for an array that is saved."
                )
            self.__dict__[name] = value

        def __delattr__(self, name):
            raise FrozenError(
                f"Cannot delete {type(self).__name__}.{name}: modules are frozen. "
                f"Use model = ex.replace(model, {{{name!r}: None}})."
            )
