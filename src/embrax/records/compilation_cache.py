"""Keeping compiled programs between runs."""

import jax
from jax.experimental.compilation_cache import compilation_cache

from embrax.records.atomic import PathLike, as_path, require_writable


def use_compilation_cache(path: PathLike) -> None:
    """Turns on JAX's persistent compilation cache for this process, in the given folder.

    Whoever can write to the folder can make this process run their code, so keep it private.
    """
    folder = as_path(path).absolute()
    require_writable(folder, "The compilation cache")
    if jax.config.values["jax_compilation_cache_dir"] != str(folder):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether to cache.
