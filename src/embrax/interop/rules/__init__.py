"""What each PyTorch operator does in JAX. Importing a family fills the table."""

from embrax.interop.rules import (  # noqa: F401
    activations,
    arithmetic,
    comparisons,
    creation,
    fourier,
    gathering,
    linalg,
    losses,
    normalization,
    ordering,
    pointwise,
    products,
    rearranging,
    reductions,
    sampling,
    scattering,
    sequences,
    spatial,
    views,
)
