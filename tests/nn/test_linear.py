import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import embrax as ex
from embrax import nn

KEY = jax.random.key(0)


def test_a_wrong_feature_size_names_the_path_the_layer_and_both_sizes():
    model = nn.Sequential({"body": nn.Sequential(nn.ReLU(), nn.Linear(8, 2))}).init(KEY)
    with pytest.raises(ex.ShapeError, match=r"body\.1 \(Linear\) takes 8 .*\(3, 7\)"):
        ex.apply(model, np.ones((3, 7)))


@pytest.mark.parametrize("bias", [True, False])
def test_lazy_linear_becomes_the_linear_that_the_same_key_gives(bias):
    lazy, plain = nn.LazyLinear(2, bias).init(KEY, np.ones((5, 3))), nn.Linear(3, 2, bias).init(KEY)
    assert type(lazy) is nn.Linear
    jax.tree.map(assert_array_equal, lazy, plain)


def test_lazy_linear_takes_its_size_from_a_record():
    plain = nn.Linear(3, 2).init(KEY)
    jax.tree.map(assert_array_equal, ex.load_record(nn.LazyLinear(2), ex.to_record(plain)), plain)


@pytest.mark.parametrize("layer", [nn.Linear(16, 200), nn.Bilinear(16, 4, 200)], ids=repr)
def test_weights_start_uniform_within_the_inverse_root_of_the_first_input_size(layer):
    for values in map(np.asarray, ex.params(layer.init(KEY)).values()):
        assert 0.24 < np.abs(values).max() <= 0.25
        assert values.std() == pytest.approx(0.25 / np.sqrt(3), rel=0.1)
