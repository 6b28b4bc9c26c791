"""The norms whose tensors lie under `parametrizations.<name>`."""

from embrax.core.node import N
from embrax.nn.utils.convert import add_spectral_norm, add_weight_norm

__all__ = ["spectral_norm", "weight_norm"]


def weight_norm(module: N, name: str = "weight", dim: int | None = 0) -> N:
    """`nn.utils.weight_norm`, with the magnitude as `original0` and the direction as `original1`.

    >>> import embrax as ex
    >>> list(ex.params(weight_norm(ex.nn.Linear(3, 2, bias=False))))
    ['parametrizations.weight.original0', 'parametrizations.weight.original1']
    """
    return add_weight_norm(module, name, dim, is_nested=True)


def spectral_norm(
    module: N,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> N:
    """`nn.utils.spectral_norm`, with the parameter as `original` and buffers `0._u` and `0._v`.

    In a training pass, reading the parameter refines the buffers, as a call does. A parameter with
    one axis is divided by its length, and has no buffers.
    """
    return add_spectral_norm(module, name, n_power_iterations, eps, dim, is_nested=True)
