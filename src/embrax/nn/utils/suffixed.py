"""The norms whose tensors are named after the parameter, as in `weight_g`."""

from embrax.core.node import N
from embrax.nn.utils.convert import add_spectral_norm, add_weight_norm, remove


def weight_norm(module: N, name: str = "weight", dim: int | None = 0) -> N:
    """A copy that learns the parameter's magnitude `<name>_g` apart from its direction `<name>_v`.

    Each slice along `dim` has a magnitude. With `None` or -1, the whole array has one.

    >>> import embrax as ex
    >>> list(ex.params(weight_norm(ex.nn.Linear(3, 2))))
    ['bias', 'weight_g', 'weight_v']
    """
    return add_weight_norm(module, name, dim, is_nested=False)


def spectral_norm(
    module: N,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> N:
    """A copy that divides the parameter, kept as `<name>_orig`, by its largest singular value.

    Each call in training mode refines the buffers `<name>_u` and `<name>_v` that estimate it, so
    it runs under `ex.apply`. `dim` is the axis of the outputs: 1 for a transposed convolution, and
    else 0.
    """
    return add_spectral_norm(module, name, n_power_iterations, eps, dim, is_nested=False)


def remove_weight_norm(module: N, name: str = "weight") -> N:
    """Undoes `weight_norm`. The plain parameter has the value that the layer computed."""
    return remove("remove_weight_norm", module, name)


def remove_spectral_norm(module: N, name: str = "weight") -> N:
    """Undoes `spectral_norm`. The plain parameter has the value that the layer computed."""
    return remove("remove_spectral_norm", module, name)
