import jax
import jax.numpy as jnp
import numpy as np
import pytest

from embrax import nn
from tests.kernels.forms import normal
from tests.support import assert_close

SLOTS = 700
KEYS, VALUES = np.float32(normal(2, 3, 2, SLOTS, 4))
QUERY = np.float32(3 * normal(3, 4, 1, 4))


def attended(query, held, window, padding):
    """Row 2 is all padding. Slots that need not be read hold NaN."""
    used = (np.arange(SLOTS) < held) & (np.arange(SLOTS) >= np.array([[0], [padding], [SLOTS]]))
    is_far = (np.arange(SLOTS) > held + 256) | (np.arange(SLOTS) <= held - (window or SLOTS) - 256)
    keys, values = (jnp.where(is_far[:, None], np.nan, x) for x in (KEYS, VALUES))
    cache = nn.KVCache(keys, values, jnp.asarray(used), jnp.int32(held))
    new = (x[:, :, held : held + 1] for x in (KEYS, VALUES))
    return cache.attend(query, *new, np.array([[1], [1], [0]]), window=window)[0]


def by_definition(query, held, window, padding):
    def of_row(row, first):
        seen = slice(max(first, held + 1 - (window or SLOTS)), held + 1)
        keys, values = (x[row, :, seen].repeat(2, 0) for x in (KEYS, VALUES))
        return jax.nn.softmax(query[row] @ keys.mT / 2) @ values

    return jnp.stack([of_row(0, 0), of_row(1, padding), jnp.zeros((4, 1, 4))])


@pytest.mark.parametrize("case", [(3, None, 1), (699, None, 300), (600, 40, 590), (520, 300, 0)])
def test_one_token_reads_only_the_slots_near_those_that_it_sees(case):
    assert_close(jax.jit(lambda x: attended(x, *case))(QUERY), by_definition(QUERY, *case), 1e-5)


def test_it_has_a_gradient():
    ours, theirs = (
        jax.jit(jax.grad(lambda x, form=form: jnp.sin(form(x, 699, None, 300)).sum()))(QUERY)
        for form in (attended, by_definition)
    )
    assert_close(ours, theirs, 1e-5)
