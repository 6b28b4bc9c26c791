import jax
import jax.numpy as jnp
import numpy as np
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY, assert_close


class Counter(ex.Module):
    seen: jax.Array = ex.buffer(default=np.zeros(()))

    def __call__(self, x):
        ex.update_buffer(self, "seen", self.seen + x)
        return self.seen


def test_writes_are_read_back_and_reach_only_the_returned_model():
    model = Counter()
    output, new = ex.apply(model, 2.0, method=lambda m, x: (m(x), m(x)))
    assert (output, new.seen, model.seen) == ((2, 4), 4, 0)
    assert jax.tree.structure(new) == jax.tree.structure(model)


def test_a_frozen_buffer_does_not_change():
    assert ex.apply(ex.freeze(Counter()).train(), 2.0)[1].seen == 0


def test_each_call_and_each_layer_draws_its_own_mask_and_the_key_repeats_them():
    model, x = nn.ModuleList([nn.Dropout(), nn.Dropout()]), jnp.ones(64)

    def masks(key):
        return np.stack(ex.apply(model, rng=key, method=lambda m: [m[0](x), m[0](x), m[1](x)])[0])

    assert len(np.unique(np.concatenate([masks(KEY), masks(jax.random.key(1))]), axis=0)) == 6
    assert_close(masks(KEY), masks(KEY), 0)


def test_keywords_other_than_rng_and_method_go_to_the_model():
    assert ex.apply(Counter(), method=lambda m, model: model, model=3)[0] == 3


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.BatchNorm1d(2)])
def test_a_training_layer_outside_apply_names_both_fixes(layer):
    with pytest.raises(ex.ConfigError, match=rf"0 \({type(layer).__name__}\).*apply.*eval\(\)"):
        nn.Sequential(layer).init(KEY)(jnp.ones((3, 2)))


def test_a_missing_key_names_the_layer():
    with pytest.raises(ex.ConfigError, match=r"0 \(Dropout\).*rng="):
        ex.apply(nn.Sequential(nn.Dropout()), jnp.ones(2))


def test_a_module_that_escapes_apply_cannot_write_any_more():
    escaped = []
    returned, _ = ex.apply(Counter(), method=lambda m: escaped.append(m) or m)
    assert jax.tree.structure(returned) == jax.tree.structure(Counter())
    with pytest.raises(ex.ConfigError, match=r"only under ex\.apply"):
        escaped[0](1.0)


def test_a_nested_apply_sees_the_latest_buffers_and_is_pure():
    def outer(model):
        model(1.0)
        return ex.apply(model, 10.0)[0]

    output, new = ex.apply(Counter(), method=outer)
    assert (output, new.seen) == (11, 1)


def test_a_wrong_feature_size_names_the_layer_both_sizes_and_the_path():
    model = nn.ModuleDict({"mlp": nn.Sequential(nn.Linear(8, 2))}).init(KEY)
    with pytest.raises(ex.ShapeError, match=r"^mlp\.0 \(Linear\) takes 8 .*\(32, 7\)"):
        ex.apply(model, method=lambda m: m["mlp"](jnp.ones((32, 7))))


def test_bad_buffer_writes_are_refused():
    with pytest.raises(ex.ShapeError, match=r"seen has shape \(\).*\(2,\)"):
        ex.apply(Counter(), jnp.ones(2))
    with pytest.raises(ex.ConfigError, match="no buffer 'sen'"):
        ex.apply(Counter(), method=lambda m: ex.update_buffer(m, "sen", 1.0))
    with pytest.raises(ex.ConfigError, match="holds seen as int32"):
        ex.apply(Counter(np.array(0)), 0.5)


def test_blocks_without_buffers_can_be_stacked_inside_a_forward_pass():
    def scanned(model, x):
        stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *model)
        return jax.lax.scan(lambda x, layer: (layer(x), None), x, stacked)[0]

    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).init(KEY), jnp.ones(2)
    assert_close(ex.apply(model, x, method=scanned)[0], model(x))
