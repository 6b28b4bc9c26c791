"""Converted language models and encoder-decoders, with a cache where their graph allows one."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import embrax as ex
from embrax import nn
from embrax.interop.runtime.modules import require_guards
from embrax.interop.runtime.program import Block, Program
from embrax.interop.runtime.trees import Output
from embrax.models.converted.blocks import ModelRun, are_tokenwise
from embrax.models.converted.model import ConvertedModel, Decoding, ModelGraph
from embrax.models.converted.reading import Kept, Reading, Seen, reading_as
from embrax.models.generation.decoder import generate, stream
from embrax.models.language import LanguageModel, Visibility
from embrax.models.next_token import IGNORED, TokenwiseHead, loss_of_head
from embrax.models.parts import rows_of
from embrax.models.tokens import check_tokens, positions_of


class Cache(NamedTuple):
    """`kept` has an item for each operator that keeps something, and is `None` without a cache."""

    seen: Seen
    kept: Any


class Encoded(NamedTuple):
    """The encoder's `inputs`, the `values` of it that the decoder reads, and what is `kept`."""

    inputs: dict[str, Any]
    values: dict[str, Any]
    kept: Any


def _map_kept(fn: Any, *trees: Any) -> Any:
    return jax.tree.map(fn, *trees, is_leaf=lambda x: isinstance(x, Kept))


class _Decoder(ConvertedModel):
    """A graph whose result is the features of tokens, from which its head makes logits."""

    _graph: ModelGraph = ex.skip()

    generate = generate
    stream = stream

    @property
    def _decoding(self) -> Decoding:
        assert self._graph.decoding is not None
        return self._graph.decoding

    @property
    def max_positions(self) -> int:
        return self._decoding.longest

    @property
    def vocab_size(self) -> int:
        head = self.next_token_layer()
        return rows_of(getattr(head, "base_layer", head), self.config.vocab_size)

    @property
    def why_uncached(self) -> str:
        """Empty if `generate` keeps a cache. Otherwise each new token takes a pass over all."""
        if self._decoding.uncached or are_tokenwise(self.eval(), self._decoding.step.instructions):
            return self._decoding.uncached
        return "One of its layers is not known to see each token alone."

    def next_token_layer(self) -> Any:
        head = self._decoding.head
        steps = [x for x in head.block.instructions if x.operator not in ("input", "python")]
        if [x.operator for x in steps] == ["layer"]:
            return ModelRun(head, self, ()).module(steps[0].args[0])
        return TokenwiseHead(lambda x: ModelRun(head, self, [x]).block(head.block))

    def _inputs(self, ids: Array, mask: Array, positions: Array) -> dict[str, Array]:
        raise NotImplementedError

    def _run(self, block: Block, inputs: Mapping[str, Any], values: Mapping[str, Any]) -> Any:
        forward = self._graph.forward
        names = (name for name, _, _ in forward.interface.arrays)
        run = ModelRun(forward.program_for(self), self, [inputs[name] for name in names])
        run.values |= values
        return run.block(block)

    def _length_for(self, program: Program, others: Mapping[str, Any], like: Array) -> Any:
        """The fewest tokens, from those of `like` up, at which the graph holds."""
        arrays = self._graph.forward.interface.arrays

        def holds_at(length: Any) -> bool:
            own = like.shape[0], length
            shapes = [others[name].shape if name in others else own for name, _, _ in arrays]
            return program.guards.broken(shapes) is None

        if holds_at(length := like.shape[1]):
            return length
        return next(filter(holds_at, range(length, min(self.max_positions, 2**16) + 1)), length)

    def _features(self, tokens: Any, encoded: Encoded | None, reading: Reading) -> Array:
        """Of whole rows: their ids, mask and positions. A graph for longer ones gets padding."""
        forward, length = self._graph.forward, tokens[0].shape[1]
        others, program = encoded.inputs if encoded else {}, forward.program_for(self)
        if extra := self._length_for(program, others, tokens[0]) - length:
            tokens = [jnp.pad(x, ((0, 0), (0, extra))) for x in tokens]
            reading = dataclasses.replace(reading, has_padding=True)
        inputs = {**others, **self._inputs(*tokens)}
        shapes = [inputs[name].shape for name, _, _ in forward.interface.arrays]
        require_guards(program.guards, forward.interface, shapes)
        with reading_as(reading):
            block = program.block if encoded is None else self._decoding.step
            features: Array = self._run(block, inputs, encoded.values if encoded else {})
        return features[:, :length] if extra else features

    def _kept_of_one_token(self, batch_size: int, encoded: Encoded | None) -> Any:
        zeros = jnp.zeros((batch_size, 1), jnp.int32)
        inputs = {**(encoded.inputs if encoded else {}), **self._inputs(zeros, zeros + 1, zeros)}
        with reading_as(Reading(kept=[])) as reading:
            self._run(self._decoding.step, inputs, encoded.values if encoded else {})
        return tuple(reading.kept or ())

    def _empty_cache(self, batch_size: int, slots: int, encoded: Encoded | None) -> Cache:
        if self._decoding.refusal:
            raise ex.ConfigError(f"This model cannot generate. {self._decoding.refusal}")
        seen = Seen.empty(batch_size, slots)
        if self.why_uncached:
            return Cache(seen, None)

        def kept(model: _Decoder, encoded: Encoded | None) -> Any:
            rows = next(iter(encoded.inputs.values())).shape[0] if encoded else 1
            return model._kept_of_one_token(rows, encoded)

        def empty(item: Kept) -> Kept:
            if (like := item.of_tokens) is None:
                return Kept()
            if not isinstance(like, nn.KVCache):
                return Kept(jnp.zeros((batch_size, *like.shape[1:]), like.dtype))
            keys, values = (
                jnp.zeros((batch_size, x.shape[1], slots, x.shape[3]), x.dtype) for x in like[:2]
            )
            return Kept(nn.KVCache(keys, values, jnp.zeros_like(seen.used), seen.length + 0))

        return Cache(seen, _map_kept(empty, jax.eval_shape(kept, self.eval(), encoded)))

    def _continued(
        self, ids: Array, mask: Array | None, cache: Cache, encoded: Encoded | None
    ) -> tuple[Array, Cache]:
        """The features of new tokens, and the cache with them."""
        if self.training:
            raise ex.ConfigError("A converted model takes a cache in eval mode. Call .eval().")
        mask = jnp.ones(ids.shape, bool) if mask is None else mask
        positions, seen = cache.seen.positions(ids.shape[1], mask), cache.seen.extended(ids, mask)
        if cache.kept is None:
            return self._read_again(seen, ids.shape[1], encoded), Cache(seen, None)
        held = cache.kept
        if encoded is not None:
            held = _map_kept(lambda x, y: Kept(x.of_tokens, y.of_encoder), held, encoded.kept)
        inputs = {**(encoded.inputs if encoded else {}), **self._inputs(ids, mask, positions)}
        with reading_as(Reading(seen=seen, mask=mask, held=iter(held), kept=[])) as reading:
            features = self._run(self._decoding.step, inputs, encoded.values if encoded else {})
        return features, Cache(seen, tuple(reading.kept or ()))

    def _read_again(self, seen: Seen, count: int, encoded: Encoded | None) -> Array:
        """A whole pass over the batch as transformers has it, with all padding on the left."""
        is_column = seen.used.any(0)
        order = jnp.argsort(jnp.where(is_column[None], seen.used, 2), stable=True)
        length = min(order.shape[1], self.max_positions)
        ids, mask = (jnp.take_along_axis(x, order[:, :length], 1) for x in seen[:2])
        pad = getattr(self.config, "pad_token_id", None)
        # Some models count each id but the padding's, and would run out of positions.
        filler = pad if isinstance(pad, int) and 0 <= pad < self.vocab_size else 0
        ids = jnp.where(jnp.arange(length)[None] < is_column.sum(), ids, filler)
        features = self._features((ids, mask, positions_of(mask)), encoded, Reading())
        places = jax.lax.dynamic_slice_in_dim(jnp.argsort(order), seen.length - count, count, 1)
        return jnp.take_along_axis(features, places[..., None], 1, mode="clip")


class ConvertedLanguageModel(_Decoder, LanguageModel):
    """A causal language model of transformers, which is called as `Llama` is."""

    __call__ = LanguageModel.__call__

    def outputs(self, *args: Any, **kwargs: Any) -> Any:
        return Output({"logits": self(*args, **kwargs)})

    def _inputs(self, ids: Array, mask: Array, positions: Array) -> dict[str, Array]:
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        return {name: x.astype(jnp.int32) for name, x in given.items()}

    def with_readable_padding(self, input_ids: Array, mask: Array) -> Array:
        """Some models count positions by the padding's id, so one in the vocabulary stays."""
        return input_ids * (mask | ((input_ids >= 0) & (input_ids < self.vocab_size)))

    def _logits_of_own_call(self, input_ids: Array, mask: Array | None, options: Any) -> None:
        """The calls of the classes between this one and `LanguageModel` never run."""

    def empty_cache(self, batch_size: int, slots: int) -> Any:
        return self._empty_cache(batch_size, slots, None)

    def decode(
        self, input_ids: Array, positions: Array, visibility: Visibility, cache: Any
    ) -> tuple[Array, Any]:
        if cache is not None:
            return self._continued(jnp.asarray(input_ids), visibility.mask, cache, None)
        mask, documents = visibility
        if documents is not None and (reason := self._decoding.unpacked or self.why_uncached):
            raise ex.ConfigError(
                f"This model takes no segment_ids, since documents would see each other. {reason} "
                "Give each document a row, with an attention_mask."
            )

        def as_rows(x: Any) -> Array:
            return jnp.broadcast_to(x, input_ids.shape).reshape(-1, input_ids.shape[-1])

        tokens = [as_rows(x) for x in (input_ids, True if mask is None else mask, positions)]
        reading = Reading(mask is not None, None if documents is None else as_rows(documents))
        features = self._features(tokens, None, reading)
        return features.reshape(*input_ids.shape, features.shape[-1]), None


class ConvertedEncoderDecoder(_Decoder):
    """`model(inputs, attention_mask=None, decoder_input_ids=...)` gives the decoder's logits."""

    @property
    def omits_prompt(self) -> bool:
        """Whisper's `generate` leaves out the tokens that name the language and the task."""
        return bool(self.config.model_type == "whisper")

    def _inputs(self, ids: Array, mask: Array, positions: Array) -> dict[str, Array]:
        given = {"decoder_input_ids": ids, "decoder_attention_mask": mask}
        return {name: x.astype(jnp.int32) for name, x in given.items()}

    def features(self, *args: Any, **kwargs: Any) -> Array:
        """What the head sees. Shapes: `(batch, decoder's tokens, width)`."""
        return super().outputs(*args, **kwargs)  # type: ignore[no-any-return]

    def outputs(self, *args: Any, **kwargs: Any) -> Any:
        return Output({"logits": self.next_token_layer()(self.features(*args, **kwargs))})

    def loss(self, *args: Any, labels: Array, reduction: str = "mean", **kwargs: Any) -> Any:
        """The cross-entropy of `labels`, of which those of -100 do not count.

        The other arguments are the call's. `decoder_input_ids` default to the labels, one later.
        """
        labels = check_tokens(labels, None)[0]
        if kwargs.get("decoder_input_ids") is None:
            if (start := getattr(self.config, "first_decoder_token", None)) is None:
                raise ex.ConfigError(
                    "This model has a rule of its own for its decoder's inputs. Pass "
                    "decoder_input_ids beside the labels."
                )
            later = jnp.pad(labels[:, :-1], ((0, 0), (1, 0)), constant_values=start)
            pad = getattr(self.config, "pad_token_id", None) or 0
            kwargs["decoder_input_ids"] = jnp.where(later == IGNORED, pad, later)
        features = self.features(*args, **kwargs)
        return loss_of_head(self.next_token_layer(), features, labels, reduction)

    def encode(self, inputs: Array, attention_mask: Array | None = None) -> Encoded:
        """All that the decoder needs of the encoder, for `empty_cache` and `decode`."""
        if self.training:
            raise ex.ConfigError("A converted model encodes alone in eval mode. Call .eval().")
        forward = self._graph.forward
        names = [name for name, _, _ in forward.interface.arrays]
        own = self._inputs(*[jnp.ones((inputs.shape[0], 2), jnp.int32)] * 3)
        mask = {"attention_mask": attention_mask} if "attention_mask" in names else {}
        given, reading = self.completed((inputs,), mask)
        given |= {name: x for name, x in own.items() if name in names}
        given = dict(zip(names, forward.interface.inputs((), given), strict=True))
        shapes = [x.shape for x in given.values()]
        require_guards(forward.program_for(self).guards, forward.interface, shapes)
        with reading_as(reading):
            values = self._run(self._decoding.encoder, given, {})
        encoded = Encoded({k: x for k, x in given.items() if k not in own}, values, None)
        if self.why_uncached:
            return encoded
        kept = self._kept_of_one_token(inputs.shape[0], encoded)
        return encoded._replace(kept=_map_kept(lambda x: Kept(None, x.of_encoder), kept))

    def empty_cache(self, batch_size: int, slots: int, *, encoded: Encoded) -> Cache:
        return self._empty_cache(batch_size, slots, encoded)

    def decode(
        self, input_ids: Array, attention_mask: Array | None, *, cache: Cache, encoded: Encoded
    ) -> tuple[Array, Cache]:
        """The logits of the decoder's new tokens, and the cache with them."""
        features, cache = self._continued(jnp.asarray(input_ids), attention_mask, cache, encoded)
        return self.next_token_layer()(features), cache
