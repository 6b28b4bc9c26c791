import functools

import pytest

import embrax as ex
from benchmarks.census.tiny import tiny_module


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Gives a tiny module of transformers, and its folder."""

    @functools.cache
    def save(kind, head="causal_lm", **settings):
        module, folder = tiny_module(kind, head, **settings), tmp_path_factory.mktemp(kind)
        module.save_pretrained(folder)
        return module, folder

    return save


@pytest.fixture(scope="session")
def olmo(saved):
    return ex.models.from_pretrained(saved("olmo2")[1], progress=False)
