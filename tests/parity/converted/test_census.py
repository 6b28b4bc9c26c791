"""A fixed sample of the census, with one model for each way in which they differ."""

import pytest

from benchmarks.census.__main__ import try_type

SAMPLE = [
    ("gpt_oss", "causal_lm", True),  # Experts, sinks, and windows in every other block.
    ("mamba", "causal_lm", True),
    ("bloom", "causal_lm", False),
    ("t5", "seq2seq", True),
    ("distilbert", "sequence", None),
    pytest.param("gemma2", "causal_lm", True, marks=pytest.mark.slow),
    pytest.param("qwen3_next", "causal_lm", True, marks=pytest.mark.slow),
    pytest.param("bamba", "causal_lm", True, marks=pytest.mark.slow),
    pytest.param("bart", "seq2seq", True, marks=pytest.mark.slow),
    pytest.param("wav2vec2", "ctc", None, marks=pytest.mark.slow),
    pytest.param("convnext", "image", None, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("kind", "head", "has_cache"), SAMPLE)
def test_a_type_loads_matches_generates_and_saves(kind, head, has_cache, tmp_path):
    results = try_type(kind, head, tmp_path, shows_errors=True)
    if has_cache is not None:
        assert (results.pop("has a cache") == "yes") == has_cache
        assert results.pop("generates") == "yes"
    assert results == dict.fromkeys(["loads", "matches", "saves"], "yes")
