import jax
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from embrax.nn import functional as F
from tests.support import KEY, assert_close, new_state

IMAGES = np.random.default_rng(0).normal(size=(2, 4, 8, 8)).astype(np.float32)


def is_tuned(pool):
    return "reduce_window" not in pool.lower(IMAGES).as_text()


def test_reference_kernels_turn_tuned_forms_off_in_code_that_is_already_jitted():
    pool = jax.jit(lambda x: F.max_pool2d(x, 3))
    seen = [is_tuned(pool)]
    with ex.reference_kernels():
        seen.append(is_tuned(pool))
    assert [*seen, is_tuned(pool)] == [True, False, True]


def test_the_environment_turns_them_off_too(monkeypatch):
    monkeypatch.setenv("EMBRAX_KERNELS", "reference")
    assert not is_tuned(jax.jit(lambda x: F.max_pool2d(x, 4)))
    monkeypatch.setenv("EMBRAX_KERNELS", "plain")
    with pytest.raises(ex.ConfigError, match=r"EMBRAX_KERNELS.*'reference'"):
        F.max_pool2d(IMAGES, 5)


def test_the_step_is_not_rewritten_and_gives_the_same_update():
    layers = nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=4)
    state = new_state(nn.Sequential(*layers).init(KEY))
    step = ex.make_train_step(lambda model, x: model(x) ** 2)
    tuned, text = step(state, IMAGES)[0], step.lower(state, IMAGES).as_text()
    with ex.reference_kernels():
        plain, plain_text = step(state, IMAGES)[0], step.lower(state, IMAGES).as_text()
    assert ["feature_group_count = 4" in x for x in (text, plain_text)] == [False, True]
    assert_close(tuned.model, plain.model)
