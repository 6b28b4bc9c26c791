"""The settings of one generation: the call's, then the model's `generation_config`."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import embrax as ex
from embrax.core.errors import warn
from embrax.models.generation.choice import Choice
from embrax.models.hub.source import Pretrained, fits

HONOURED = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("eos_token_id", "pad_token_id", "max_new_tokens", "max_length", "min_new_tokens"),
)
_IDLE: dict[str, Any] = {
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
    **dict.fromkeys(
        ("max_new_tokens", "min_new_tokens", "max_length"),
        ("a whole number from 0 up", lambda x: x >= 0 and isinstance(x, numbers.Integral)),
    ),
}


def unsupported(config: Mapping[str, Any]) -> dict[str, Any]:
    return {k: x for k, x in config.items() if k in _IDLE and x not in (None, [], (), _IDLE[k])}


def read_generation_config(source: Pretrained, eos: int | None) -> dict[str, Any]:
    """As transformers reads it: a `generation_config.json` overrules the model's own file."""
    config = source.generation_config()
    if config is None:
        wanted = *HONOURED, *_IDLE, "bos_token_id"
        config = {"eos_token_id": eos} | {k: x for k, x in source.config.items() if k in wanted}
    tokens = config.get("eos_token_id")
    if not fits(tokens, int | tuple[int, ...] | None):
        raise ex.ConfigError(
            f"{source.name} gives 'eos_token_id' as {tokens!r}, but it must be int, or a list."
        )
    stale = "_from_model_config", "transformers_version"
    return {k: x for k, x in config.items() if k not in stale and x not in (None, [])}


def settle(model: Any, given: Mapping[str, Any], has_key: bool) -> dict[str, Any]:
    """Every honoured setting that has a value, checked."""
    config = dict(getattr(model, "generation_config", None) or {})
    if lacking := unsupported(config):
        raise ex.ConfigError(
            f"The model's generation_config sets {lacking}, which generate does not support. To go "
            "without, give the model one that lacks them: "
            "ex.replace(model, {'generation_config': {...}})."
        )
    given = {name: x for name, x in given.items() if x is not None}
    sampling = [x for x in ("temperature", "top_k", "top_p", "min_p", "do_sample") if given.get(x)]
    if config.get("do_sample"):
        config.setdefault("top_k", 50)  # transformers' default.
    config.setdefault("eos_token_id", getattr(model, "eos_token_id", None))
    settings = {name: x for name, x in (config | given).items() if x is not None}
    if settings.get("top_k") == 0:  # That turns it off.
        del settings["top_k"]
    for name, (meaning, is_valid) in _RANGES.items():
        if name in settings:
            value = settings[name]
            is_number = isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()
            if not is_number or not is_valid(value):
                raise ex.ConfigError(f"{name} must be {meaning}, but got {value!r}.")
    is_greedy = given.get("do_sample") is False or settings.get("temperature") == 0
    if not has_key and sampling and given.get("do_sample") is not False:
        raise ex.ConfigError(
            f"{sampling[0]} is for sampling, which needs a key: pass rng=jax.random.key(0)."
        )
    if not has_key and not is_greedy and config.get("do_sample"):
        warn(
            "The model's generation_config asks for sampling, but without a key generate takes the "
            "likeliest tokens. Pass rng=jax.random.key(0) to sample, or else do_sample=False."
        )
    return settings | {"do_sample": has_key and not is_greedy}


def choice_of(settings: Mapping[str, Any]) -> Choice:
    def number(name: str, idle: float) -> float | None:
        value = float(settings.get(name, idle))
        return None if value == idle else value

    penalty = number("repetition_penalty", 1)
    if not settings["do_sample"]:
        return Choice(penalty)
    temperature = float(settings.get("temperature", 1))
    return Choice(penalty, temperature, number("top_p", 1), number("min_p", 0))
