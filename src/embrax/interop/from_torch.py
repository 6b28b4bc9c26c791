"""`from_torch`. PyTorch is imported only when it is called."""

import importlib
from typing import Any

from embrax.core.errors import ConfigError


def from_torch(module: Any, /, *example_args: Any, **example_kwargs: Any) -> Any:
    """A PyTorch module as an `ex.Module`, with its keys, weights, ties, frozen flags and mode.

    The result takes the example's arguments, at other batch sizes and lengths too, and needs no
    PyTorch. It is compared with the module before it is returned: what cannot be converted, or
    gives other numbers, is an `ex.ConfigError` that names the submodule. The module is not changed.
    """
    try:
        importlib.import_module("torch")
    except ImportError:
        raise ConfigError("ex.from_torch needs PyTorch. Run pip install 'embrax[torch]'.") from None
    from embrax.interop.convert.steps import convert

    return convert(module, example_args, example_kwargs)
