"""From transformers' module to the lazy converted model."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

import embrax as ex
from embrax import nn
from embrax.core.paths import is_under
from embrax.core.static import FrozenDict
from embrax.interop.convert.export import Refusal
from embrax.interop.convert.layers import Tree
from embrax.interop.convert.schema import numpy_dtype
from embrax.interop.runtime.modules import Forward, Interface, Submodule, Variant, kind_of
from embrax.interop.runtime.program import Program, describe
from embrax.interop.runtime.sizes import Formula, Size
from embrax.models.converted.blocks import Block, Graph
from embrax.models.converted.decoders import ConvertedEncoderDecoder, ConvertedLanguageModel
from embrax.models.converted.model import ConvertedConfig, ConvertedModel, Decoding, ModelGraph
from embrax.models.from_transformers import examples
from embrax.models.from_transformers.locality import split_at_tokens
from embrax.models.from_transformers.marking import NoBlocks, lists_of_blocks
from embrax.models.from_transformers.skeleton import ADAPTIVE_ROTARY, head_of, placeholder_of
from embrax.models.from_transformers.tracing import Trace, trace

_CLASSES = {"causal_lm": ConvertedLanguageModel, "seq2seq": ConvertedEncoderDecoder}
_CONTEXTS = "max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len"
_ORDER = "attention_mask", "token_type_ids", "decoder_input_ids", "decoder_attention_mask"
_UNLIMITED = 2**31 - 1
PADDED_LENGTH = 64


class Conversion:
    """Traces a module in both modes. `tell` hears what is being done."""

    def __init__(
        self, module: Any, given: Any, padded_length: int, tell: Callable[[str], None]
    ) -> None:
        self.module, self.head, self._tell = module, head_of(module), tell
        std = getattr(module.config.get_text_config(), "initializer_range", None) or 0.02
        self.tree = Tree(module, functools.partial(placeholder_of, std))
        self.lists = lists_of_blocks(module, self.tree.layers)
        self.choice = 0
        """Which of the examples that the config allows is the one that the module takes."""
        self.is_given = given is not None
        if self.is_given:
            self.example = examples.given_example(module, given)
            self._trace_both_modes()
            return
        self._trace_first_that_fits(examples.TRACED)
        length, sizes = min(padded_length, _context(module.config)), examples.TRACED
        if self.example.tokens and self._longest() < length:
            sizes = sizes._replace(tokens=length)
        if "input_ids" in self.example.tensors and self._takes_one_length_of_text():
            field = "source_tokens" if module.config.is_encoder_decoder else "tokens"
            sizes = sizes._replace(**{field: length})
        if sizes != examples.TRACED:
            self._trace_first_that_fits(sizes)

    def _takes_one_length_of_text(self) -> bool:
        defaults, ids = self.example.defaults, self.example.tensors["input_ids"]
        own = {"input_ids", *(name for name, x in defaults.items() if x.like == "input_ids")}
        is_encoder = "input_ids" not in self.example.tokens
        return is_encoder and not self._holds_at(ids.shape[-1] + 1, own)

    def _trace_first_that_fits(self, sizes: examples.Sizes) -> None:
        failure = ex.ConfigError(f"Its config does not say what {self.module.main_input_name} is.")
        options = examples.examples_for(self.module, self.head, sizes)
        for self.choice, self.example in enumerate(options):
            try:
                return self._trace_both_modes()
            except Refusal:
                raise
            except ex.ConfigError as error:
                failure = failure if self.choice else error
        failure.add_note("If it takes other inputs, pass a dict of them as example=.")
        raise failure

    def _trace_both_modes(self) -> None:
        while True:
            try:
                self._tell("tracing it for inference")
                self.inference = trace(self.tree, self.example, self.lists, False)
                self.training: Trace | str = self._in_training()
                return
            except NoBlocks as error:
                self.lists.remove(error.path)

    def _in_training(self) -> Trace | str:
        self._tell("tracing it for training")
        try:
            found = trace(self.tree, self.example, self.lists, True)
        except NoBlocks:
            raise
        except ex.ConfigError as error:
            return f"{error} Load it with that part off, as with layerdrop=0.0."
        for path in found.blocks.keys() ^ self.inference.blocks.keys():
            raise NoBlocks(path.rpartition(".")[0])
        for path, (interface, _) in found.blocks.items():
            if interface != self.inference.blocks[path][0]:
                raise NoBlocks(path.rpartition(".")[0])
        heads = [x.head and describe(x.head) for x in (found, self.inference)]
        return found if heads[0] == heads[1] else "Its head is another one in training."

    def _holds_at(self, length: int, inputs: Collection[str] = ()) -> bool:
        """Whether the graph takes so many tokens in these inputs, or else in the decoder's."""
        changed = inputs or self.example.tokens
        shapes = [
            (*x.shape[:-1], length) if name in changed else tuple(x.shape)
            for name, x in self.example.tensors.items()
        ]
        return self.inference.program.guards.broken(shapes) is None

    def _lengths(self) -> list[int]:
        """Enough to meet the graph's bounds, and its conditions on multiples."""
        limit = min(_context(self.module.config), 2**20)
        round_ones = (2**power + more for power in range(8, 21) for more in (-1, 0, 1))
        return sorted({x for x in (*range(1, 300), *round_ones, limit) if x <= limit})

    def _longest(self) -> int:
        longest = max(filter(self._holds_at, self._lengths()), default=1)
        return _context(self.module.config) if longest == self._lengths()[-1] else longest

    def _decoding(self) -> Decoding:
        found, tokens = self.inference, self.example.tokens
        assert found.head is not None
        assert found.verdict is not None
        longest, (_, uncached, unpacked) = self._longest(), found.verdict
        if not uncached and not all(self._holds_at(x) for x in self._lengths() if x <= longest):
            uncached = "Its graph holds for some numbers of tokens only."
        own = [i for i, name in enumerate(self.example.tensors) if name in tokens]
        encoder, step = split_at_tokens(found.program.block, own)
        step = found.program.block if self.head == "causal_lm" else step
        return Decoding(encoder, step, found.head, longest, uncached, unpacked, "")

    def _forward(self, path: str, interface: Interface, programs: list[Any]) -> Forward:
        """`programs` are those for inference and for training, of the module at `path`."""
        if isinstance(programs[1], Program) and describe(programs[0]) == describe(programs[1]):
            programs[1] = programs[0]
        steps = (x.block.instructions for x in programs if isinstance(x, Program))
        scopes = {step.scope for step in itertools.chain(*steps)}
        apart = (*self.tree.layers, *([] if path else self.lists))
        parts = (name for name, _ in self.module.get_submodule(path).named_modules())
        inlined = tuple(
            name
            for name in parts
            if any(is_under(scope, name) for scope in scopes)
            and not any(is_under(f"{path}.{name}".strip("."), x) for x in apart)
        )
        variants = Variant((), programs[0]), Variant(("", *inlined), programs[1])
        if path:
            return Forward(interface, variants, inlined=inlined)
        copies = tuple((k, x) for k, x in self.tree.shared.items() if not self.tree.is_weight(k))
        return Forward(interface, variants, copies, tuple(self.tree.aliases.items()), inlined)

    def _within_context(self, program: Program | str) -> Program | str:
        """Adaptive rotary positions are traced as they are within the context, and hold only there.

        A causal language model checks its positions itself, since a row may hold several texts.
        """
        config = self.module.config
        adapts = any(x.get("rope_type") in ADAPTIVE_ROTARY for x in _rotary_settings(config))
        if isinstance(program, str) or not adapts or "input_ids" in self.example.tokens:
            return program
        bounds = tuple(
            Formula("<=", (Size(index, x.ndim - 1), _context(config)))
            for index, (name, x) in enumerate(self.example.tensors.items())
            if name.endswith("input_ids")
        )
        guards = program.guards._replace(conditions=(*program.guards.conditions, *bounds))
        return dataclasses.replace(program, guards=guards)

    def _graphs_of_blocks(self) -> dict[str, Graph]:
        """Like blocks share theirs."""
        graphs, by_programs = {}, dict[Any, Graph]()
        for path, (interface, program) in self.inference.blocks.items():
            other = (
                self.training if isinstance(self.training, str) else self.training.blocks[path][1]
            )
            if (key := (id(program), id(other))) not in by_programs:
                by_programs[key] = Graph(self._forward(path, interface, [program, other]))
            graphs[path] = by_programs[key]
        return graphs

    @functools.cached_property
    def graph(self) -> Any:
        tensors = self.example.tensors
        arrays = tuple((k, x.ndim, kind_of(numpy_dtype(x.dtype))) for k, x in tensors.items())
        names = sorted(tensors, key=lambda x: _ORDER.index(x) if x in _ORDER else -1)
        if self.head == "seq2seq" and "attention_mask" not in names:
            names.insert(1, "attention_mask")
        training = self.training if isinstance(self.training, str) else self.training.program
        interface = Interface(tuple(names), arrays, (), ())
        programs = [self._within_context(x) for x in (self.inference.program, training)]
        forward = self._forward("", interface, programs)
        defaults = FrozenDict(self.example.defaults)
        ignored = examples.ignored_by(self.module)
        if not self.example.tokens:
            return ModelGraph(forward, defaults, ignored, _shown(self.inference.program, self.head))
        decoding = self._decoding()
        notes = repr((describe(decoding.head), decoding[3:]))
        return ModelGraph(forward, defaults, ignored, ("logits",), decoding, notes)

    def model(self, config: ConvertedConfig, remat: bool) -> Any:
        graphs, own = self._graphs_of_blocks(), self.graph

        def build(path: str, fields: list[Any]) -> ex.Module:
            if path in graphs:
                fields = [*fields, graphs[path]]
                return Block(*fields)
            if path in self.lists:
                return nn.Stack(fields[4].values(), remat=remat)
            if path:
                return Submodule(*fields)
            cls: Any = _CLASSES[str(self.head)] if self.example.tokens else ConvertedModel
            return cls(*fields, own, config, None)  # type: ignore[no-any-return]

        if remat and not graphs:
            raise ex.ConfigError(
                f"remat=True recomputes blocks, but those of {type(self.module).__name__} share "
                "values that its graph cannot be cut at. Put ex.remat around its call instead."
            )
        return self.tree.built_by(build)


def _shown(program: Program, head: str | None) -> tuple[str, ...]:
    """The outputs that are the model's answer. With several of another kind, there are none."""
    result = program.block.result
    pairs = zip(result.keys, result.items, strict=True) if hasattr(result, "keys") else ()
    fields = [name for name, x in pairs if x is not None]
    if "start_logits" in fields:
        return "start_logits", "end_logits"
    if any(str(name).startswith("pred_") for name in fields):
        return ()
    wanted = ["logits"] if head or "logits" in fields else ["last_hidden_state"]
    return tuple(x for x in wanted if x in fields) or (tuple(fields) if len(fields) == 1 else ())


def _rotary_settings(config: Any) -> list[Mapping[str, Any]]:
    """The text model's, followed by any for each kind of layer."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return [rope, *(x for x in rope.values() if isinstance(x, dict))]


def _context(config: Any) -> int:
    """The most tokens that the decoder takes."""
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _CONTEXTS)
    limit = next((x for x in limits if isinstance(x, int) and x > 0), _UNLIMITED)
    rope, *by_layer = _rotary_settings(config)
    for kind in (rope, *by_layer):
        if kind.get("rope_type") == "longrope":  # Past that, all earlier tokens would change.
            return int(kind["original_max_position_embeddings"])
    original = rope.get("original_max_position_embeddings") or limit
    is_stretched = rope.get("rope_type") in ("yarn", "linear")
    return max(limit, int(original * (rope.get("factor") or 1))) if is_stretched else limit


def resolved_settings(module: Any) -> dict[str, Any]:
    """All of the config's, under each name that it answers to, and its text model's beneath."""
    config, found = module.config, dict[str, Any]()
    for part in (config.get_text_config(decoder=True), config):
        own = json.loads(part.to_json_string(use_diff=False))
        own |= {alias: own[name] for alias, name in part.attribute_map.items() if name in own}
        found |= {name: x for name, x in own.items() if x is not None or name not in found}
    if config.is_encoder_decoder:
        found["first_decoder_token"] = _first_decoder_token(module, found)
    return found | {"num_labels": config.num_labels}


def _first_decoder_token(module: Any, settings: Mapping[str, Any]) -> int | None:
    """If the decoder's inputs are that token and then the labels, as they usually are."""
    start, labels = settings.get("decoder_start_token_id"), torch.tensor([[1001, 1002, 1003]])
    if start is None or not hasattr(module, "prepare_decoder_input_ids_from_labels"):
        return start
    try:
        found = module.prepare_decoder_input_ids_from_labels(labels).tolist()
    except (AttributeError, ValueError):  # Its config lacks a token that this needs.
        return None
    return start if found == [[start, 1001, 1002]] else None
