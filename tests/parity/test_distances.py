import math

import pytest
import torch

from embrax import nn
from tests.parity.agreement import assert_agrees, normal


@pytest.mark.parametrize("p", [0, 0.5, 1, 2, 3, math.inf])
def test_pdist_matches_pytorch(p):
    rows = normal(5, 3)
    rows[3] = rows[1]
    assert_agrees(lambda x: nn.functional.pdist(x, p), lambda x: torch.pdist(x, p), rows)


@pytest.mark.parametrize(
    ("shapes", "settings"),
    [
        (((4, 3), (4, 3)), ()),
        (((2, 1, 3), (4, 3)), (1, 0.1, True)),
        (((3,), (3,)), (math.inf,)),
        (((4, 3), (1,)), (-1.5,)),
        (((), ()), (3, 0.0, True)),
    ],
)
def test_pairwise_distance_matches_pytorch(shapes, settings):
    arrays = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
    assert_agrees(
        lambda *x: nn.functional.pairwise_distance(*x, *settings),
        torch.nn.PairwiseDistance(*settings),
        *arrays,
    )
