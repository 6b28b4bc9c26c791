"""Tells type checkers what a call returns, where that depends on a setting.

A class takes the setting as a type parameter, and a function is decorated. A setting that is not
known to be `"weighted"` or `True` counts as the usual one, which gives an array.
"""

from collections.abc import Callable
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, TypeAlias, cast, overload

from jax import Array

from embrax.core.numerics.mean import Mean

Unweighted: TypeAlias = Literal["none", "mean", "sum"]
Weighted: TypeAlias = Literal["weighted"]

if TYPE_CHECKING:  # typing.TypeVar takes a default only from Python 3.13.
    from typing import Generic as Generic

    from typing_extensions import TypeVar

    Reduction = TypeVar("Reduction", Weighted, str, default=str)
    Indices = TypeVar("Indices", Literal[True], bool, default=bool)
    Output = TypeVar("Output", default=Array)
else:
    from typing import TypeVar

    Reduction = TypeVar("Reduction", Weighted, str)
    Indices = TypeVar("Indices", Literal[True], bool)
    Output = TypeVar("Output")

    class Generic:
        """Lets a layer take a type argument."""

        # With typing's as a base, `class Mine(typing.Generic[T], nn.Sequential)` has no valid MRO.
        __class_getitem__ = classmethod(GenericAlias)


P = ParamSpec("P")


class LossFunction(Protocol[P]):
    __name__: str

    @overload
    def __call__(self, *args: Any, reduction: Weighted, **kwargs: Any) -> Mean: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array: ...


class MaxPoolFunction(Protocol[P]):
    __name__: str

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *args: Any, return_indices: Literal[True], **kwargs: Any
    ) -> tuple[Array, Array]: ...
    @overload
    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> Array: ...


def array_or_mean(function: Callable[P, Any]) -> LossFunction[P]:
    """The same function, typed to give a `Mean` for `reduction="weighted"`."""
    return cast("LossFunction[P]", function)


def array_or_pair(function: Callable[P, Any]) -> MaxPoolFunction[P]:
    """The same function, typed to give values and indices for `return_indices=True`."""
    return cast("MaxPoolFunction[P]", function)
