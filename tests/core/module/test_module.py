import copy
import dataclasses
import enum
import functools
import pickle
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, Weight, assert_close

T = TypeVar("T")


class Basic(ex.Module):
    weight: jax.Array = ex.param(default_factory=lambda: ex.lazy((20, 20), nn.init.normal()))


class Composed(ex.Module):
    weight: jax.Array = ex.param()
    basic: Basic
    pair: tuple[Basic, Basic]

    def __init__(self):
        self.weight = ex.lazy((20, 20), nn.init.normal())
        self.basic = Basic()
        self.pair = (Basic(), Basic())


class Holder(ex.Module, Generic[T]):
    item: T


class Skipping(ex.Module):
    item: Any = ex.skip()


class Mode(enum.Enum):
    FAST = 1


def test_parameters_are_counted_and_nothing_else_is():
    class Mixed(ex.Module):
        basic: Basic
        constant: jax.Array
        running: jax.Array = ex.buffer()
        cached: jax.Array = ex.skip()

    assert ex.num_params(Basic()) == 400
    assert ex.num_params(Composed()) == 1600
    assert ex.num_params(Mixed(Basic(), jnp.arange(3), jnp.ones(5), jnp.ones(7))) == 400


def test_paths_are_dotted_names_and_key_paths_follow_the_fields():
    model = Composed().init(KEY)
    assert list(ex.params(model)) == ["weight", "basic.weight", "pair.0.weight", "pair.1.weight"]
    assert jax.tree_util.keystr(jax.tree.leaves_with_path(model)[-1][0]) == ".pair[1].weight"
    assert dataclasses.is_dataclass(model)


def test_raw_grad_works_with_integer_constants_and_leaves_float_constants_alone():
    class Gather(ex.Module):
        w: jax.Array = ex.param()
        index: jax.Array
        scale: jax.Array = ex.skip()

    model = Gather(jnp.ones(3), np.array([2, 2, 0]), np.array([10.0]))
    grads = jax.jit(jax.grad(lambda m: (m.w[m.index] * m.scale).sum()))(model)
    assert grads.w.tolist() == [10, 0, 20]
    assert grads.scale.tolist() == [0]


def test_dicts_keep_their_order_through_transforms():
    model = Holder({"z": Weight(jnp.ones(())), "a": Weight(jnp.zeros(()))})
    assert list(jax.jit(lambda m: m)(model).item) == ["z", "a"]


def test_a_list_may_mix_layers_and_functions():
    model = Holder([Weight(jnp.array(-2.0)), jnp.abs, None])
    assert jax.jit(lambda m: m.item[1](m.item[0](3.0)))(model) == 6
    assert model.item[2] is None


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (1, 1.0),
        (1, True),
        (0.0, -0.0),
        ([1], [True]),
        ({"k": 1}, {"k": 1.0}),
        (np.arange(2), np.ones(2, int)),
    ],
)
def test_static_values_that_differ_in_type_or_content_give_different_structures(a, b):
    assert jax.tree.structure(Holder(a)) != jax.tree.structure(Holder(b))


@pytest.mark.parametrize(
    "make",
    [
        lambda: float("nan"),
        lambda: [1, {"a": Mode.FAST}],
        lambda: np.arange(3),
        lambda: functools.partial(max, 1),
    ],
)
def test_equal_static_values_give_equal_structures(make):
    assert jax.tree.structure(Holder(make())) == jax.tree.structure(Holder(make()))


def test_static_containers_are_frozen_copies():
    sizes = [1, {"a": [2]}]
    model = Holder(sizes)
    sizes.append(3)
    assert model.item == (1, {"a": (2,)})
    with pytest.raises(TypeError):
        model.item[1]["a"] = 0


def test_unflatten_takes_any_leaves():
    shapes = jax.tree.map(lambda x: str(x.shape), Composed())
    assert shapes.pair[0].weight == "(20, 20)"


def test_pickle_and_deepcopy_keep_the_output():
    lazy = nn.Sequential(nn.Linear(2, 2), jax.nn.relu, nn.Linear(2, 2))
    model, x = ex.tie(lazy, "2.weight", to="0.weight").init(KEY), jnp.ones(2)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(clone(x), model(x), 0)
        assert jax.tree.structure(clone) == jax.tree.structure(model)
    assert_close(pickle.loads(pickle.dumps(lazy)).init(KEY), lazy.init(KEY), 0)


def test_a_subclass_inherits_a_written_init_and_generics_can_be_subscripted():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    x = jnp.ones(2)
    assert_close(Doubled(2, 3).init(KEY)(x), 2 * nn.Linear(2, 3).init(KEY)(x))
    assert Holder[int](3).item == 3


def test_train_and_eval_reach_every_submodule_and_leave_the_original():
    model = Composed()
    assert not model.eval().pair[1].training
    assert model.pair[1].training
    assert model.eval().train().basic.training


def test_assigning_names_the_field_and_the_fix():
    with pytest.raises(dataclasses.FrozenInstanceError, match=r"Basic\.weight.*ex\.replace"):
        Basic().weight = 0
    with pytest.raises(ex.ConfigError, match=r"model\.eval\(\)"):
        Basic().training = False


def test_undeclared_unset_and_reserved_fields_are_refused():
    class Sloppy(ex.Module):
        size: int

        def __init__(self, extra):
            if extra:
                self.other = 1

    with pytest.raises(ex.ConfigError, match=r"Sloppy\.other is not a declared field"):
        Sloppy(True)
    with pytest.raises(ex.ConfigError, match="did not set size"):
        Sloppy(False)
    with pytest.raises(ex.ConfigError, match="Choose another name"):
        type("Bad", (ex.Module,), {"__annotations__": {"train": bool}})


@dataclasses.dataclass
class MutableConfig:
    size: int = 1


@dataclasses.dataclass(frozen=True)
class Box:
    inside: Any


def closure_over(layer):
    return lambda x: layer(x)


def list_holding_itself():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Holder(MutableConfig()), r"Holder\.item.*hashable.*frozen=True"),
        (lambda: Holder(Basic().init), "bound method"),
        (lambda: Skipping([Basic()]), r"Skipping\.item\.0.*ex\.freeze"),
        (lambda: Skipping(Box(Basic())), "hides a Basic"),
        (lambda: Holder(closure_over(Basic())), "hides a Basic"),
        (lambda: Holder(ex.lazy((1,), nn.init.ones())), r"ex\.param\(\)"),
        (lambda: Holder(list_holding_itself()), "contains itself"),
        (lambda: Holder([Basic()] * 2), r"item\.0 and item\.1.*ex\.tie"),
        (lambda: Holder([shared := Basic().init(KEY), Holder(shared)]), r"item\.1\.item.*ex\.tie"),
        (lambda: Holder([Weight(p := ex.lazy((), nn.init.ones())), Weight(p)]), r"ex\.tie"),
        (lambda: Holder({"a.b": Basic()}), "free of dots"),
        (lambda: Weight(jnp.arange(2)), "must be floating"),
        (lambda: Weight(1.0), "holds arrays"),
        (lambda: Holder(np.array([2**40])), "does not fit int32"),
    ],
)
def test_traps_are_refused_at_construction(make, message):
    with pytest.raises(ex.EmbraxError, match=message):
        make()


def test_a_layer_without_parameters_and_an_initialised_array_may_be_used_twice():
    relu, w = nn.ReLU(), jnp.ones(2)
    assert ex.num_params(Holder([relu, relu, Weight(w), Weight(w)])) == 4


def test_a_module_cannot_contain_itself():
    class Ouroboros(ex.Module):
        inner: Any

        def __init__(self):
            self.inner = [self]

    with pytest.raises(ex.ConfigError, match=r"Ouroboros\.inner\.0.*contain itself"):
        Ouroboros()


def test_two_hundred_levels_work_and_more_are_refused():
    model = nn.Linear(1, 1)
    for _ in range(200):
        model = nn.Sequential(model)
    ready = model.init(KEY)
    (weight, bias), (output, _) = ex.params(ready).values(), ex.apply(ready, jnp.ones(1))
    assert_close(output, weight[0] + bias)
    assert "Linear" in repr(ready)
    with pytest.raises(ex.ConfigError, match="over 200 deep"):
        nn.Sequential(model)


def test_summary_lists_paths_kinds_shapes_counts_and_bytes():
    model = ex.freeze(nn.Sequential(nn.Linear(30, 40), nn.BatchNorm1d(40)), "0.bias")
    rows = [line.split() for line in ex.summary(model).splitlines()]
    assert ["0.weight", "param", "(40,", "30)", "float32", "1,200", "4,800"] in rows
    assert ["0.bias", "frozen", "param", "(40,)", "float32", "40", "160"] in rows
    assert ["1.running_var", "buffer", "(40,)", "float32", "40", "160"] in rows
    assert rows[-1][:4] == ["Sequential:", "1,320", "parameters", "(1,280"]


def test_a_property_of_a_container_keeps_its_own_error():
    class Tower(nn.Sequential):
        @property
        def width(self):
            return self[0].width

    with pytest.raises(AttributeError, match=r"Linear.* has no attribute 'width'"):
        _ = Tower(nn.Linear(2, 2)).width


def test_sequential_says_to_unpack_a_list():
    with pytest.raises(ex.ConfigError, match=r"Unpack it with \*"):
        nn.Sequential([nn.ReLU()])
