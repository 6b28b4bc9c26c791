"""Layers under `nn.utils`, against the formulas of their weights."""

from functools import partial

import jax
import numpy as np

import embrax as ex
from embrax import nn
from embrax.nn import utils
from embrax.nn.utils import parametrizations, parametrize
from embrax.testing import Case, ErrorCase

X = np.random.default_rng(0).standard_normal((2, 3))


def both_norms(device=None, dtype=None):
    layer = parametrizations.spectral_norm(nn.Linear(3, 2, device=device, dtype=dtype))
    # The gradient leaves out the iteration, so finite differences agree only without it.
    return ex.freeze(utils.weight_norm(layer, "bias", dim=None), "*._u", "*._v")


def reference(m, x):
    held = m.parametrizations.weight
    weight = held.original / (held[0]._u @ held.original @ held[0]._v)
    return x @ weight.T + m.bias_g * m.bias_v / np.linalg.norm(m.bias_v)


CASES = [Case("weight_norms", both_norms, (X,), reference)]


class Clashing(nn.Linear):
    weight_g: int = 0


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    return ex.tie(model, "1.weight", to="0.weight")


def normed(norm=utils.weight_norm):
    return norm(nn.Linear(3, 2)).init(jax.random.key(0))


def shadowed():
    layer = utils.weight_norm(nn.RNN(3, 1), "weight_hh_l0").init(jax.random.key(0))
    return ex.replace(layer, {"weight_hh_l0": np.ones((1, 1))})(X)


ERRORS = [
    ErrorCase(f"norm-{name}", run, ex.ConfigError, match)
    for name, run, match in [
        ("array", partial(utils.weight_norm, X), "takes an ex.Module"),
        ("name", lambda: utils.weight_norm(nn.Linear(3, 2, False), "bias"), r"has \['weight'\]"),
        ("inner", lambda: utils.weight_norm(nn.Sequential(nn.Linear(1, 1)), "0.weight"), "holds"),
        ("buffer", lambda: utils.weight_norm(nn.BatchNorm1d(2), "running_var"), "no parameter"),
        ("unsized", lambda: utils.spectral_norm(nn.LazyLinear(2)), "example_input"),
        ("twice", lambda: utils.spectral_norm(normed()), "normalised already"),
        ("complex", lambda: utils.weight_norm(nn.Linear(1, 1, dtype="complex64")), "a real"),
        ("clash", lambda: utils.weight_norm(Clashing(1, 1)), "has a weight_g already"),
        ("tied", lambda: utils.weight_norm(tied()[1]), "undo the tie of weight"),
        ("steps", lambda: utils.spectral_norm(nn.Linear(1, 1), n_power_iterations=0), "at least"),
        ("empty", lambda: utils.spectral_norm(nn.Linear(0, 1)), r"shape \(1, 0\)"),
        ("outside-apply", lambda: normed(utils.spectral_norm)(X), r"weight_u.*ex\.apply"),
        ("replace", lambda: ex.replace(normed(), {"weight": X}), "nearest paths are: weight_"),
        ("shadowed", shadowed, "Replace weight_hh_l0_g and weight_hh_l0_v"),
        ("constructor", lambda: type(normed())(3, 2), "Build a Linear"),
        ("remove-none", lambda: utils.remove_weight_norm(nn.Linear(1, 1)), "found no norm"),
        ("remove-kind", lambda: utils.remove_spectral_norm(normed()), "Use remove_weight_norm"),
        ("remove-lazy", lambda: utils.remove_weight_norm(both_norms(), "bias"), "no values yet"),
        (
            "remove-original",
            lambda: parametrize.remove_parametrizations(
                normed(parametrizations.weight_norm), "weight", False
            ),
            "has no original",
        ),
    ]
] + [ErrorCase("norm-dim", lambda: utils.weight_norm(nn.Linear(1, 1), dim=2), ex.ShapeError, "-2")]
