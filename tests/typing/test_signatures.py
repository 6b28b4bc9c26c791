"""`inspect.signature` and `help()` show the arguments that were written."""

import dataclasses
import inspect
import pickle
import pydoc
import re
import typing

import jax
import jax.numpy as jnp
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.typing.program import Doubled, Leakier, Net, Scale, Sharper

LAYERS = [x for x in vars(nn).values() if inspect.isclass(x) and issubclass(x, ex.Module)]
CLASSES = [*LAYERS, ex.models.GPT2, ex.models.ResNet, Doubled, Leakier, Net, Scale, Sharper]
CALLABLE = [cls for cls in CLASSES if cls not in (nn.ModuleList, nn.ModuleDict)]
FUNCTIONS = {name: x for name, x in vars(F).items() if callable(x) and not inspect.isclass(x)}


def written_names(function):
    """The names in the compiled code, which no `__signature__` can change."""
    arguments = inspect.getargs(inspect.unwrap(function).__code__)
    return [name for name in arguments.args if name != "self"]


def names(thing):
    found = inspect.signature(thing).parameters.values()
    return [x.name for x in found if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]


def takes_any_keyword(thing):
    return any(x.kind is x.VAR_KEYWORD for x in inspect.signature(thing).parameters.values())


def help_text(thing):
    """Without white space and margins, since newer Pythons break long signatures."""
    return re.sub(r"(?m)^[ |]+|\s", "", pydoc.render_doc(thing, renderer=pydoc.plaintext))


def shows(text, name, arguments):
    return re.search(rf"{name}\((\*,)?" + ".*?".join(arguments), text) is not None


@pytest.mark.parametrize("cls", CLASSES)
def test_a_class_shows_the_arguments_of_its_constructor(cls):
    assert names(cls) == written_names(cls.__init__)
    assert takes_any_keyword(cls) == (cls in (nn.Identity, ex.models.GPT2))
    assert shows(help_text(cls), cls.__name__, names(cls))


@pytest.mark.parametrize("cls", CALLABLE)
def test_a_layer_shows_the_arguments_of_its_call(cls):
    layer, expected = object.__new__(cls), written_names(cls.__call__)
    assert expected
    assert names(cls.__call__) == ["self", *expected]
    assert names(layer) == expected
    assert takes_any_keyword(layer) == (cls is nn.Stack)
    assert inspect.signature(layer).return_annotation is not inspect.Signature.empty
    assert f"__call__(self,{expected[0]}:" in help_text(cls)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_shows_its_arguments(name):
    function = FUNCTIONS[name]
    assert inspect.isfunction(function)
    assert list(inspect.signature(function).parameters) == written_names(function)
    assert shows(help_text(function), name, names(function))


def test_built_layers_show_their_own_arguments():
    assert names(nn.Linear) == ["in_features", "out_features", "bias", "device", "dtype"]
    assert names(nn.Linear(2, 3).init(jax.random.key(0))) == ["input"]
    assert names(nn.Sequential({"first": nn.ReLU()})) == ["input"]
    assert names(nn.LSTM(2, 3)) == ["input", "hx", "lengths"]
    assert names(nn.LazyConvTranspose2d(2, 3)) == ["input", "output_size"]
    assert names(Net(3)) == ["x", "temperature"]
    assert "__call__(self,x:" in help_text(Net(3))


def test_a_generated_constructor_shows_defaults_and_not_field_specifiers():
    defaults = {name: x.default for name, x in inspect.signature(Scale).parameters.items()}
    assert defaults == {"weight": inspect.Parameter.empty, "offset": None, "label": "scale"}


def test_help_on_a_package_lists_what_it_exports():
    assert "classConv2d(" in help_text(nn)
    assert "cross_entropy(input:" in help_text(F)


def test_a_lazy_layer_s_subclass_keeps_its_own_call():
    class Halved(nn.LazyLinear):
        def __call__(self, features):
            return super().__call__(features) / 2

    assert names(Halved(2)) == ["features"]
    assert Halved(2).init(jax.random.key(0), jnp.ones(3)).weight.shape == (2, 3)


@pytest.mark.parametrize("cls", LAYERS)
def test_type_checkers_are_told_of_each_written_constructor(cls):
    owners = [base for base in cls.__mro__ if dataclasses.is_dataclass(base)]
    source = "".join(map(inspect.getsource, owners))
    assert ("metaclass=WritesInit" in source) == ("def __init__" in source)


def test_a_layer_built_with_a_type_argument_is_the_plain_layer():
    layer = nn.Sequential[int](abs)
    assert jax.tree.structure(layer) == jax.tree.structure(nn.Sequential(abs))
    assert pickle.loads(pickle.dumps(layer))(-2) == 2


def test_a_user_s_metaclass_can_be_given_to_a_layer_s_subclass():
    class Meta(type(ex.Module)):
        pass

    class Mine(nn.Linear, metaclass=Meta):
        pass

    assert Mine(2, 3).weight.shape == (3, 2)


def test_a_subclass_may_name_generic_before_or_after_the_layer():
    T = typing.TypeVar("T")

    class Before(typing.Generic[T], nn.Sequential):
        pass

    class After(nn.Sequential, typing.Generic[T]):
        pass

    assert Before[int](abs)(-2) == After[int](abs)(-2) == 2
