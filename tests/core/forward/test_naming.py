import jax
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, new_state

X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize("in_step", [False, True])
def test_a_profile_names_each_operation_by_its_layer_s_path(in_step):
    inner = nn.Sequential({"up": nn.Linear(3, 5), "down": nn.Linear(5, 3)})
    model = nn.Sequential({"mlp": inner, "head": nn.Linear(3, 1)}).init(KEY)
    if in_step:
        lowered = ex.make_train_step(lambda m, x: m(x)).lower(new_state(model), X)
    else:
        lowered = jax.jit(lambda m: m(X)).lower(model)
    text = lowered.as_text(debug_info=True)
    assert [path for path in ("mlp.up", "mlp.down", "head") if f"{path}/" not in text] == []
