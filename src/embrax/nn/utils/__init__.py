"""Weight normalisation and spectral normalisation. Each function returns a new module."""

from embrax.nn.utils import parametrizations, parametrize
from embrax.nn.utils.suffixed import (
    remove_spectral_norm,
    remove_weight_norm,
    spectral_norm,
    weight_norm,
)

__all__ = [
    "parametrizations",
    "parametrize",
    "remove_spectral_norm",
    "remove_weight_norm",
    "spectral_norm",
    "weight_norm",
]
