import pickle

import jax
import jax.numpy as jnp
import pytest

import embrax as ex
from embrax import nn
from tests.support import KEY


class Unusual(Exception):
    pass


class Faulty(ex.Module):
    linear: nn.Linear
    kind: type | None

    def __call__(self, x):
        if self.kind:
            raise self.kind
        return self.linear(x)


def network(container, kinds):
    blocks = [nn.Sequential(Faulty(nn.Linear(1, 1), kind)) for kind in kinds]
    return nn.Sequential({"blocks": container(blocks)}).init(KEY)


CONTAINERS = [lambda x: nn.Sequential(*x), nn.Stack, lambda x: nn.Stack(x, remat=True)]
CALLS = [lambda m, x: m(x), ex.apply, jax.jit(lambda m, x: m(x))]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_user_s_exception_gets_the_layer_s_path(container, call):
    with pytest.raises(TypeError) as caught:
        call(network(container, [None, None, TypeError, TypeError]), jnp.ones(1))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert [x for x in error.__notes__ if "Faulty" in x] == ["Raised in blocks.2.0 (Faulty)."]


def test_an_exception_of_any_kind_in_a_tied_layer_gets_its_path():
    model = network(CONTAINERS[0], [None, Unusual])
    with pytest.raises(Unusual) as caught:
        ex.tie(model, "blocks.1", to="blocks.0")(jnp.ones(1))
    assert caught.value.__notes__ == ["Raised in blocks.1.0 (Faulty)."]


def test_a_stack_names_the_block_whose_values_are_at_fault():
    class Bounded(ex.Module):
        def __call__(self, x):
            if x > 1:
                raise OverflowError
            return x + 1

    with pytest.raises(OverflowError) as caught:
        nn.Stack(Bounded() for _ in range(4))(jnp.zeros(()))
    assert caught.value.__notes__ == ["Raised in 2 (Bounded)."]
