import jax.numpy as jnp
import pytest

import embrax as ex
from embrax import nn
from tests.support import Weight


def weight(value):
    return Weight(jnp.array(value))


def test_sequential_calls_in_order_and_can_be_indexed_and_sliced():
    model = nn.Sequential(weight(2.0), lambda x: x + 1, weight(10.0))
    assert (model(1.0), model[1:](1.0), model[-1](1.0), len(model)) == (30, 20, 10, 3)
    assert list(ex.params(model)) == ["0.w", "2.w"]


def test_named_layers_keep_their_order_and_are_attributes():
    model = nn.Sequential({"z": weight(2.0), "a": jnp.square})
    assert (model(3.0), model.z.w, model["z"].w) == (36, 2, 2)
    assert list(ex.params(nn.ModuleDict({"z": weight(1.0), "a": weight(1.0)}))) == ["z.w", "a.w"]


def test_a_class_or_a_list_in_place_of_a_layer_is_refused():
    for item in (nn.ReLU, [nn.ReLU()]):
        with pytest.raises(ex.ConfigError, match="item 0"):
            nn.Sequential(item)


def test_a_slice_that_would_undo_a_tie_is_refused():
    model = ex.tie(nn.Sequential(weight(2.0), weight(3.0), weight(5.0)), "1.w", to="0.w")
    assert model[1:](1.0) == 10
    with pytest.raises(ex.ConfigError, match="undo the tie"):
        model[:2]
