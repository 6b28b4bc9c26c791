"""Reading `adapter_config.json` as peft does, and writing one that peft reads as it is meant."""

import collections
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from embrax import nn
from embrax.models.hub.adapters.names import endings
from embrax.models.hub.source import Pretrained, fits

NARROWING = "exclude_modules", "layers_to_transform", "layers_pattern"
"""The settings by which a layer that `target_modules` names gets no adapter."""

_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "lora_dropout"),
    *("rank_pattern", "alpha_pattern", "use_rslora"),
    # The file's tensors show what these chose.
    *("target_modules", *NARROWING, "bias", "modules_to_save", "ensure_weight_tying"),
    *("fan_in_fan_out", "init_lora_weights"),
    # These change no result.
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size", "runtime_config", "eva_config"),
}
_PLAIN_STARTS = True, False, "gaussian", "eva", "orthogonal"
_PLAIN_NAME = re.compile(r"(\^?)((?:\w|\\?\.)+)")


def _compile(source: Pretrained, key: str, pattern: str, form: str = "{}") -> re.Pattern[str]:
    try:
        re.compile(pattern)
        return re.compile(form.format(pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise source.refusal(
            key,
            f"{pattern!r} is not a regular expression ({error}). peft takes no glob: write "
            r"'.*\.q_proj' for '*.q_proj'",
        ) from None


class _ByLayer:
    """A setting with exceptions: the first pattern that matches the end of a layer's name wins."""

    def __init__(self, source: Pretrained, default_key: str, key: str, kind: type) -> None:
        self.default, self.patterns = source.get(default_key, kind, 8), source.get(key, dict, None)
        self.patterns = self.patterns or {}
        self._values = [*self.patterns.values(), self.default]
        if not all(fits(x, kind) and x > 0 for x in self._values):
            wrong = key if self.default > 0 else default_key
            raise source.refusal(wrong, f"it takes positive numbers of the type {kind.__name__}")
        # Plain names are looked up, since there may be one for every layer.
        self._plain: dict[str, int] = {}
        self._regexes = []
        for index, pattern in enumerate(self.patterns):
            if plain := _PLAIN_NAME.fullmatch(pattern):
                self._plain.setdefault(plain[0].replace("\\", ""), index)
            else:
                self._regexes.append((index, _compile(source, key, pattern, r"(.*\.)?({})")))

    def __getitem__(self, name: str) -> Any:
        found = [self._plain[x] for x in (f"^{name}", *endings(name)) if x in self._plain]
        found += [index for index, regex in self._regexes if regex.fullmatch(name)]
        return self._values[min(found, default=-1)]


class AdapterConfig:
    """The settings of a peft folder. Making one refuses whatever embrax cannot honour."""

    def __init__(self, source: Pretrained) -> None:
        source.require("peft_type", "LORA")
        for key in sorted(source.config.keys() - _UNDERSTOOD):
            if source.config[key]:
                raise source.refusal(
                    key, "embrax lacks that option. Merge the adapter in peft, and load the result"
                )
        if source.config.get("init_lora_weights", True) not in _PLAIN_STARTS:
            raise source.refusal(
                "init_lora_weights",
                "that start changes the base's weights. Have peft convert it to a plain LoRA",
            )
        self._ranks = _ByLayer(source, "r", "rank_pattern", int)
        self._alphas = _ByLayer(source, "lora_alpha", "alpha_pattern", float)
        self._is_rslora = source.get("use_rslora", bool, False)
        self.dropout = source.get("lora_dropout", float, 0.0)

        names = str | tuple[str, ...]
        given = {x: source.get(x, names, None) for x in ("target_modules", "exclude_modules")}
        regexes = {k: _compile(source, k, x) for k, x in given.items() if isinstance(x, str)}
        self._targets = regexes.get("target_modules") or set(given["target_modules"] or ())
        self._is_narrowed = any(source.config.get(x) not in (None, [], "") for x in NARROWING)
        self._copied = set(source.get("modules_to_save", tuple[str, ...], None) or ())
        layers = source.get("layers_pattern", names, None) or ()
        for pattern in [layers] if isinstance(layers, str) else layers:
            _compile(source, "layers_pattern", pattern)
        for pattern in sorted(self._copied):
            _compile(source, "modules_to_save", pattern)

    def rank_and_alpha(self, name: str, *, by_whole_name: bool = False) -> tuple[int, float]:
        """`alpha` is that of `nn.LoRA`, which divides it by the rank, and never by its root."""
        rank, alpha = (
            x.patterns.get(name, x.default) if by_whole_name else x[name]
            for x in (self._ranks, self._alphas)
        )
        return rank, alpha * _gain(rank, self._is_rslora)

    def is_copied(self, name: str) -> bool:
        """Whether the tensor or layer is in a module of which peft trains a copy."""
        parts = name.split(".")
        above = (".".join(parts[:end]) for end in range(1, len(parts) + 1))
        return any(x in self._copied for path in above for x in endings(path))

    def surely_adapts(self, name: str) -> bool:
        if self._is_narrowed or self.is_copied(name):
            return False
        if isinstance(self._targets, re.Pattern):
            return bool(self._targets.fullmatch(name))
        return not self._targets.isdisjoint(endings(name))


def _gain(rank: int, is_rslora: bool) -> float:
    return math.sqrt(rank) if is_rslora else 1.0


def layer_settings(
    adapters: Mapping[str, nn.LoRA], everything: Collection[str], is_rslora: bool
) -> dict[str, Any]:
    """The settings that give these adapters, and no others, among the names of all modules."""

    def alpha_of(layer: nn.LoRA) -> float:
        alpha = layer.alpha
        alpha = float(f"{alpha / _gain(layer.rank, True):.14g}") if is_rslora else float(alpha)
        return int(alpha) if alpha.is_integer() else alpha

    def commonest(values: Any) -> Any:
        return collections.Counter(values).most_common(1)[0][0]

    # Without the "^", a pattern for "fc" would hold for "block.fc" too.
    pairs = {f"^{re.escape(name)}": (x.rank, alpha_of(x)) for name, x in adapters.items()}
    rank, alpha = commonest(pairs.values())
    targets: Any = "|".join(map(re.escape, adapters))
    for names in (set(adapters), {name.rpartition(".")[2] for name in adapters}):
        if adapters.keys() == {x for x in everything if not names.isdisjoint(endings(x))}:
            targets = sorted(names)
    return {
        "r": rank,
        "lora_alpha": alpha,
        "use_rslora": is_rslora,
        "lora_dropout": commonest(x.dropout.p for x in adapters.values()),
        "rank_pattern": {key: x for key, (x, _) in pairs.items() if x != rank},
        "alpha_pattern": {key: x for key, (_, x) in pairs.items() if x != alpha},
        "target_modules": targets,
    }
