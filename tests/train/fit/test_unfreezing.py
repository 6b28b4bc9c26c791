"""A run whose callback changes what is frozen."""

import optax
import pytest

import embrax as ex
from tests.support import assert_close, batchnorm_net, classify, examples, new_state

pytestmark = pytest.mark.slow


class TrainOtherLayers(ex.callbacks.Callback):
    def on_step(self, run):
        if run.step == 2:
            run.state = run.state.replace(model=ex.freeze(ex.unfreeze(run.state.model), "3.bias"))


def train(state, steps, **options):
    callbacks, loader = [TrainOtherLayers()], [examples(8)]
    return ex.fit(
        state, classify, loader, steps=steps, callbacks=callbacks, progress=False, **options
    )


@pytest.mark.parametrize(
    "options",
    [{}, {"checkpoint_format": "orbax", "strategy": ex.Sharded(4)}],
    ids=["safetensors", "orbax"],
)
def test_it_resumes_to_the_same_bits(options, tmp_path):
    state = new_state(ex.freeze(batchnorm_net(), "0", "1"), optax.adam(0.1))
    whole = train(state, 6, **options).state
    options = options | {"checkpoint_dir": tmp_path}
    train(state, 2, **options)
    train(state, 4, **options)
    resumed = train(state, 6, **options).state
    assert list(ex.trainable(resumed.model)) == ["0.weight", "1.weight", "1.bias", "3.weight"]
    assert_close((resumed.model, resumed.opt_state), (whole.model, whole.opt_state), 0)

    assert train(resumed, 7, **options).steps == 7

    other = new_state(ex.freeze(batchnorm_net(), "0"), optax.adam(0.1))
    with pytest.raises(ex.RecordError, match=r"mu/0\.weight is absent here"):
        train(other, 8, **options)
