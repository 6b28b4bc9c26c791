import re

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


@pytest.mark.parametrize("under_apply", [False, True])
def test_a_stack_s_loop_is_named_for_all_the_blocks_that_share_it(under_apply):
    blocks = nn.Stack(nn.Sequential({"fc": nn.Linear(3, 3)}) for _ in range(4))
    model = ex.freeze(nn.Sequential({"h": blocks}).init(KEY), "h.0")
    call = (lambda m: ex.apply(m, X)[0]) if under_apply else (lambda m: m(X))
    text = jax.jit(call).lower(model).as_text(debug_info=True)
    assert set(re.findall(r"h\.[\d-]+\.fc", text)) == {"h.0.fc", "h.1-3.fc"}
