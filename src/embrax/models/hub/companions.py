"""The files that come with a model and that embrax does not read, such as its tokenizer."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import embrax as ex
from embrax.models.hub.source import Pretrained, folder_at_hand

_GROUPS = {
    "tokenizer": (
        *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
        *("added_tokens.json", "vocab.json", "vocab.txt", "merges.txt", "bpe.codes"),
        *("tokenizer.model", "sentencepiece.bpe.model", "spiece.model", "tekken.json"),
    ),
    "chat": ("chat_template.jinja", "chat_template.json"),
    "processor": ("preprocessor_config.json", "processor_config.json"),
    "generation": ("generation_config.json",),
    "sentences": ("modules.json",),
}
TOKENIZER_FILES = *_GROUPS["tokenizer"], *_GROUPS["chat"]
"""What transformers reads as one tokenizer."""
_SENTENCE_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
_VOCABULARY = r"(tokenizer|vocab|tekken)\.(json|txt)|.*\.model"
_OF_ADAPTER = "adapter's "
"""Starts the name of a group that came with an adapter, and not with the base model."""
_INSIDE = r"\w[\w.-]*(/\w[\w.-]*)*"


class Companions(str):
    """Files' bytes, in `groups` that belong together.

    It is the text of their digest, so a compiled call, which compares a model's settings each
    time, never looks at the bytes.
    """

    groups: Mapping[str, Mapping[str, bytes]]

    @classmethod
    def of(cls, groups: Mapping[str, Mapping[str, bytes]]) -> Self:
        digest = hashlib.blake2b(digest_size=16)
        for name, content in (item for files in groups.values() for item in files.items()):
            digest.update(f"{name}:{len(content)}:".encode())
            digest.update(content)
        companions = cls(digest.hexdigest())
        companions.groups = groups
        return companions


def read_companions(source: Pretrained) -> Companions:
    def read(names: Iterable[str]) -> dict[str, bytes]:
        # Some names come from the folder's own files, which may not lead out of it.
        inside = (name for name in names if re.fullmatch(_INSIDE, name))
        return {name: file.read_bytes() for name in inside if (file := source.find(name))}

    groups = {group: read(names) for group, names in _GROUPS.items()}
    versions = _parsed(groups["tokenizer"], "tokenizer_config.json", {}).get("fast_tokenizer_files")
    groups["tokenizer"] |= read(re.findall(r"tokenizer\.[\d.]+json", str(versions)))
    if groups["chat"]:
        others = source.names_in("additional_chat_templates")
        groups["chat"] |= read(name for name in sorted(others) if name.endswith(".jinja"))
    if groups["sentences"]:
        groups["sentences"] |= read(_SENTENCE_SETTINGS)
    for step in _parsed(groups["sentences"], "modules.json", []):
        if isinstance(step, dict) and (folder := step.get("path")):
            settings = read([f"{folder}/config.json"])
            # The weights of a projection after the pooling are part of the embedding.
            weights = settings and (
                read([f"{folder}/model.safetensors"]) or read([f"{folder}/pytorch_model.bin"])
            )
            groups["sentences"] |= settings | weights
    return Companions.of({group: files for group, files in groups.items() if files})


def _parsed(files: Mapping[str, bytes], name: str, empty: Any) -> Any:
    """A file that cannot be understood is still carried as it is."""
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        if isinstance(content := json.loads(files[name]), type(empty)):
            return content
    return empty


def came_with_generation_file(config: Any) -> bool:
    return bool(config.companions and "generation" in config.companions.groups)


def with_companions_of_adapter(config: Any, source: Pretrained) -> Any:
    """`config`, with the files beside this adapter in place of those of any earlier one."""
    new = {_OF_ADAPTER + name: x for name, x in read_companions(source).groups.items()}
    if not new and not companions_of_adapter(config):
        return config
    return dataclasses.replace(config, companions=Companions.of(_of_base(config) | new))


def companions_of_adapter(config: Any) -> dict[str, Mapping[str, bytes]]:
    groups = config.companions.groups if config.companions else {}
    return {k.removeprefix(_OF_ADAPTER): x for k, x in groups.items() if k not in _GROUPS}


def _of_base(config: Any) -> dict[str, Mapping[str, bytes]]:
    groups = (config.companions or _left_at_source(config)).groups
    return {name: x for name, x in groups.items() if name in _GROUPS}


def companions_to_write(config: Any, written: Mapping[str, Any]) -> list[Mapping[str, bytes]]:
    """The groups that still describe the model whose `config.json` is `written`.

    An adapter's take the place of its base's, since it was trained with those.
    """
    groups, tuned = _of_base(config), companions_of_adapter(config)
    if any(re.fullmatch(_VOCABULARY, name) for name in tuned.get("tokenizer", ())):
        groups.pop("chat", None)  # It would overrule a template in tokenizer_config.json.
    else:
        tuned.pop("tokenizer", None)
    groups |= tuned
    head = getattr(config, "head", "causal_lm")
    if head == "causal_lm":  # Then the model's own generation_config is written.
        groups.pop("generation", None)
    if head and json.loads(config.others).get("architectures") != written["architectures"]:
        groups.pop("sentences", None)
    return list(groups.values())


def _left_at_source(config: Any) -> Companions:
    """A model pickled by 0.1 holds none. Its folder does, if the same model is still there."""
    folder = config.name_or_path and folder_at_hand(config.name_or_path)
    with contextlib.suppress(ex.EmbraxError, OSError):
        if folder and _describes((source := Pretrained(folder, None)).config, config):
            return read_companions(source)
    return Companions.of({})


def _describes(content: Mapping[str, Any], config: Any) -> bool:
    sizes = {k: x for k, x in vars(config).items() if k.endswith(("_size", "_layers", "_type"))}
    sizes = {key: x for key, x in json.loads(json.dumps(sizes)).items() if key in content}
    known = json.loads(config.others) | sizes
    return all(content.get(key) == value for key, value in known.items())
