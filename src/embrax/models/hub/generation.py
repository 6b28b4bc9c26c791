"""A folder's settings for generation."""

from collections.abc import Mapping
from typing import Any

import embrax as ex
from embrax.models.generation.settings import HONOURED, IDLE, SPECIAL_TOKENS
from embrax.models.hub.source import Pretrained, fits, read_json


def with_generation_config(
    model: Any, source: Pretrained, settings: Mapping[str, Any], default_eos: int | None
) -> Any:
    """As transformers reads it: a `generation_config.json` overrules the model's own file."""
    if file := source.find("generation_config.json"):
        config = read_json(file)
    else:
        wanted = *HONOURED, *IDLE, "bos_token_id"
        found = {"eos_token_id": default_eos} | source.config
        config = {key: x for key, x in found.items() if key in wanted and x is not None}
    config |= {key: x for key, x in settings.items() if key in SPECIAL_TOKENS}
    tokens = config.get("eos_token_id")
    if not fits(tokens, int | tuple[int, ...] | None):
        raise ex.ConfigError(
            f"{source.name} gives 'eos_token_id' as {tokens!r}, but it must be int, or a list."
        )
    stale = "_from_model_config", "transformers_version"
    config = {key: x for key, x in config.items() if key not in stale}
    return ex.replace(model, {"generation_config": config if file or config else None})
