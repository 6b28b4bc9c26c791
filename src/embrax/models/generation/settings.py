"""The settings of one generation: the call's, then the model's `generation_config`."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import embrax as ex
from embrax.models.generation.choice import Choice

SPECIAL_TOKENS = "eos_token_id", "pad_token_id"
HONOURED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("eos_token_id", "pad_token_id", "max_new_tokens", "max_length", "min_new_tokens"),
)
IDLE: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "token_healing"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "top_h"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids"), None),
    **dict.fromkeys(("sequence_bias", "constraints", "stop_strings", "dola_layers"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time"), None),
}
"""The other settings that change transformers' tokens, with the values at which they do not."""

_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("a number from 0 up", lambda x: 0 <= x < float("inf")),
    "top_k": ("a whole number from 1 up", lambda x: x > 0 and isinstance(x, numbers.Integral)),
    "top_p": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "min_p": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "repetition_penalty": ("a number above 0", lambda x: 0 < x < float("inf")),
    "pad_token_id": ("a token id", lambda x: np.asarray(x).dtype.kind in "iu"),
    **dict.fromkeys(
        ("max_new_tokens", "min_new_tokens", "max_length"),
        ("a whole number from 0 up", lambda x: x >= 0 and isinstance(x, numbers.Integral)),
    ),
}


def _defaults_of(model: Any) -> dict[str, Any]:
    """A model that no folder gave a `generation_config` has the special tokens of its config."""
    config = getattr(model, "generation_config", None)
    if config is None:
        config = {x: getattr(getattr(model, "config", None), x, None) for x in SPECIAL_TOKENS}
    return {name: x for name, x in config.items() if x is not None}


def settle(model: Any, given: Mapping[str, Any], has_key: bool) -> dict[str, Any]:
    """Every honoured setting that has a value, checked."""
    config = _defaults_of(model)
    if lacking := {k: x for k, x in config.items() if k in IDLE and x not in ([], (), IDLE[k])}:
        raise ex.ConfigError(
            f"The model's generation_config sets {lacking}, which generate does not support. To go "
            "without, give the model one that lacks them: "
            "ex.replace(model, {'generation_config': {...}})."
        )
    given = {name: x for name, x in given.items() if x is not None}
    if config.get("do_sample") or given.get("do_sample"):
        config.setdefault("top_k", 50)  # transformers' default.
    settings = config | given
    if settings.get("top_k") == 0:  # That turns it off.
        del settings["top_k"]
    for name, (meaning, is_valid) in _RANGES.items():
        if name in settings:
            value = settings[name]
            is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
            if not is_number or not is_valid(value):
                raise ex.ConfigError(f"{name} must be {meaning}, but got {value!r}.")
    is_cold = float(settings.get("temperature", 1)) < np.finfo(np.float32).tiny.item()
    if is_cold or not given.get("do_sample", True):
        return settings | {"do_sample": False}
    sampling = [x for x in ("temperature", "top_k", "top_p", "min_p", "do_sample") if given.get(x)]
    if not has_key and sampling:
        raise ex.ConfigError(
            f"{sampling[0]} is for sampling, which needs a key: pass rng=jax.random.key(0)."
        )
    if not has_key and config.get("do_sample"):
        raise ex.ConfigError(
            "The model's generation_config asks for sampling, which needs a key. Pass "
            "rng=jax.random.key(0), or do_sample=False for the likeliest tokens."
        )
    return settings | {"do_sample": has_key}


def _within_float32(value: float) -> float:
    """Beyond these bounds a setting has no more effect, but scores overflow."""
    return min(max(value, 1e-30), 1e30)


def choice_of(settings: Mapping[str, Any]) -> Choice:
    def number(name: str, idle: float) -> float | None:
        value = float(settings.get(name, idle))
        return None if value == idle else _within_float32(value)

    penalty = number("repetition_penalty", 1)
    if not settings["do_sample"]:
        return Choice(penalty)
    temperature = _within_float32(float(settings.get("temperature", 1)))
    return Choice(penalty, temperature, number("top_p", 1), number("min_p", 0))
