"""The settings of one generation: the call's, then the model's `generation_config`."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import embrax as ex
from embrax.core.forward.faults import require_valid
from embrax.core.paths import suggest
from embrax.models.tokens import is_traced

SPECIAL_TOKENS = "eos_token_id", "pad_token_id"
_SAMPLING = "temperature", "top_k", "top_p", "min_p", "do_sample"
_TOKEN_LISTS = "suppress_tokens", "begin_suppress_tokens", "forced_eos_token_id"
_RUNS = "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"
HONOURED = (
    *_SAMPLING,
    *SPECIAL_TOKENS,
    *_TOKEN_LISTS,
    *("max_new_tokens", "max_length", "min_new_tokens", "min_length", "repetition_penalty"),
    *("bad_words_ids", "forced_bos_token_id", "decoder_start_token_id"),
    *("num_beams", "num_return_sequences", "length_penalty", "early_stopping"),
    *_RUNS,
    *("forced_decoder_ids", "language", "task"),
)
IDLE: dict[str, Any] = {
    **dict.fromkeys(("num_beam_groups", "typical_p"), 1),
    **dict.fromkeys(("encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("return_timestamps", "token_healing"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), 0),
    **dict.fromkeys(("top_h", "force_words_ids", "no_speech_threshold", "logprob_threshold"), None),
    **dict.fromkeys(("sequence_bias", "constraints", "stop_strings", "dola_layers"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "max_time"), None),
}
"""The other settings that change transformers' tokens, with the values at which they do not."""


def _is_whole(value: Any) -> bool:
    return np.dtype(getattr(value, "dtype", type(value))).kind in "iu"


_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "temperature": ("a number from 0 up", lambda x: (x >= 0) & (x < np.inf)),
    "top_k": ("a whole number from 0 up", lambda x: (x >= 0) & _is_whole(x)),
    "top_p": ("above 0 and at most 1", lambda x: (x > 0) & (x <= 1)),
    "min_p": ("from 0 to 1", lambda x: (x >= 0) & (x <= 1)),
    "repetition_penalty": ("a number above 0", lambda x: (x > 0) & (x < np.inf)),
    "length_penalty": ("a finite number", lambda x: abs(x) < np.inf),
    **dict.fromkeys(
        ("pad_token_id", "forced_bos_token_id", "decoder_start_token_id"),
        ("a token id", _is_whole),
    ),
    **dict.fromkeys(
        ("max_new_tokens", "min_new_tokens", "max_length", "min_length", *_RUNS),
        ("a whole number from 0 up", lambda x: (x >= 0) & _is_whole(x)),
    ),
    **dict.fromkeys(
        ("num_beams", "num_return_sequences"),
        ("a whole number from 1 up", lambda x: (x > 0) & _is_whole(x)),
    ),
}
_MAY_BE_TRACED = *_SAMPLING[:4], "repetition_penalty", "length_penalty", "min_new_tokens"


def _defaults_of(model: Any) -> dict[str, Any]:
    """A model that no folder gave a `generation_config` has the special tokens of its config."""
    config = getattr(model, "generation_config", None)
    if config is None:
        config = {x: getattr(getattr(model, "config", None), x, None) for x in SPECIAL_TOKENS}
    return {name: x for name, x in config.items() if x is not None}


def settle(model: Any, given: Mapping[str, Any], has_key: bool) -> dict[str, Any]:
    """Every setting that has a value, checked."""
    for name in given.keys() - {*HONOURED, *IDLE}:
        nearest = suggest(name, HONOURED).replace("paths", "settings")
        raise ex.ConfigError(f"generate has no setting {name!r}. {nearest}")
    config, given = _defaults_of(model), {name: x for name, x in given.items() if x is not None}
    _require_supported(config, given)
    if config.get("do_sample") or given.get("do_sample"):
        config.setdefault("top_k", 50)  # transformers' default.
    if "max_length" in given:
        config.pop("max_new_tokens", None)
    settings = config | given
    if settings.get("renormalize_logits") and settings.get("num_beams", 1) != 1:
        raise ex.ConfigError(
            "A beam search does not support the renormalize_logits of the model's "
            "generation_config. Pass num_beams=1, or give the model a config that lacks it."
        )
    for name in _RANGES.keys() & settings.keys():
        _require_in_range(name, settings[name])
    settings["do_sample"] = _samples(settings, given, has_key)
    _require_enough_sequences(settings)
    return settings


def _require_supported(config: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    settings = {**config, **given}
    lacking = {k: x for k, x in settings.items() if k in IDLE and x not in ([], (), IDLE[k])}
    for name in lacking.keys() & given.keys():
        raise ex.ConfigError(
            f"generate does not support {name}. Leave it out, or write it as process_logits=."
        )
    if lacking:
        raise ex.ConfigError(
            f"The model's generation_config sets {lacking}, which generate does not support. To go "
            "without, give the model one that lacks them: "
            "ex.replace(model, {'generation_config': {...}})."
        )


def _require_in_range(name: str, value: Any) -> None:
    meaning, is_valid = _RANGES[name]
    is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
    if is_traced(value) and name not in _MAY_BE_TRACED:
        raise ex.ConfigError(f"{name} shapes the program, so under jax.jit it must be static.")
    if is_number and is_traced(value):
        require_valid(
            is_valid(value), value, f"{name} must be {meaning}, but got {{}}.", ex.ConfigError
        )
    elif not is_number or not is_valid(np.asarray(value)):
        raise ex.ConfigError(f"{name} must be {meaning}, but got {value!r}.")


def is_any_out_of_range(settings: Mapping[str, Any]) -> Any:
    """Of the traced settings, for a program that cannot raise."""
    result = False
    for name in (x for x in _MAY_BE_TRACED if is_traced(settings.get(x))):
        result |= ~_RANGES[name][1](settings[name])
    return result


def _samples(settings: Mapping[str, Any], given: Mapping[str, Any], has_key: bool) -> bool:
    temperature = settings.get("temperature", 1)
    is_cold = not is_traced(temperature) and float(temperature) < np.finfo(np.float32).tiny.item()
    if is_cold or not given.get("do_sample", True):
        return False
    sampling = [x for x in _SAMPLING if is_traced(given.get(x)) or given.get(x)]
    if not has_key and sampling:
        raise ex.ConfigError(
            f"{sampling[0]} is for sampling, which needs a key: pass rng=jax.random.key(0)."
        )
    if not has_key and settings.get("do_sample"):
        raise ex.ConfigError(
            "The model's generation_config asks for sampling, which needs a key. Pass "
            "rng=jax.random.key(0), or do_sample=False for the likeliest tokens."
        )
    return has_key


def _require_enough_sequences(settings: Mapping[str, Any]) -> None:
    beams, wanted = settings.get("num_beams", 1), settings.get("num_return_sequences", 1)
    if beams > 1 and settings["do_sample"]:
        raise ex.ConfigError(
            f"num_beams={beams} searches, and does not sample. Pass num_beams=1 with rng=, or "
            "do_sample=False."
        )
    if wanted > beams and not settings["do_sample"]:
        raise ex.ConfigError(
            f"num_return_sequences={wanted} needs as many num_beams, or rng= to sample."
        )
    if settings.get("early_stopping", False) not in (True, False, "never"):
        raise ex.ConfigError(
            f"early_stopping is True, False or 'never', but got {settings['early_stopping']!r}."
        )


def token_ids(name: str, value: Any) -> np.ndarray[Any, Any]:
    """One id or a list, as a vector."""
    tokens = np.array(() if value is None else value).reshape(-1)
    if tokens.size and tokens.dtype.kind not in "iu":
        raise ex.ConfigError(f"{name} must be a token id or a list, but got {tokens}.")
    return tokens.astype(np.int32)
