import collections

import jax

import embrax as ex
from tests.support import KEY, assert_close, batchnorm_net, classify, examples, new_state


def test_an_uneven_batch_may_hold_a_key_for_each_example():
    def noisy(model, batch):
        noise = jax.vmap(lambda key: jax.random.normal(key, (3,)))(batch["key"])
        return classify(model, batch | {"x": batch["x"] + noise})

    state, batch = new_state(batchnorm_net()), examples(6) | {"key": jax.random.split(KEY, 6)}
    together = ex.make_train_step(noisy, ex.Synchronous())(state, batch)
    assert_close(together, ex.make_train_step(noisy)(state, batch))


def test_any_mapping_is_a_batch():
    step, state = ex.make_train_step(classify), new_state(batchnorm_net())
    assert_close(step(state, collections.UserDict(examples(4))), step(state, examples(4)), 0)
