"""A converted model's blocks, each with a graph of its own, and running the graph around them."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp

import embrax as ex
import embrax.models.converted.recurrences
import embrax.models.converted.stand_ins
from embrax import nn
from embrax.interop.runtime import program
from embrax.interop.runtime.modules import Forward, Submodule
from embrax.interop.runtime.program import Instruction, Run, Slot
from embrax.interop.runtime.sizes import Size
from embrax.interop.runtime.trees import named_leaves
from embrax.models.converted.attention import Mask
from embrax.models.converted.reading import current_reading, reading_as

_TAKING_MASKS = "embrax.attention.default", "blocks"
_TOKENWISE = (
    *(nn.Linear, nn.QuantizedLinear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout),
    *(nn.Identity, nn.GELU, nn.SiLU, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.Tanh, nn.Sigmoid),
    *(nn.Softplus, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.ELU),
)


@dataclasses.dataclass(frozen=True, repr=False)
class Graph:
    """A module's forward pass. Its text is no setting: only its digest is ever compared."""

    forward: Forward = dataclasses.field(repr=False)

    def __repr__(self) -> str:
        return "graph"


class Block(Submodule):
    """One block of a converted model. It takes and gives what it does in transformers."""

    _graph: Graph = ex.skip()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = self._graph.forward
        own = forward.program_for(self)
        return ModelRun(own, self, forward.interface.inputs(args, kwargs)).whole(own.block)

    def calls_tokenwise_layers(self) -> bool:
        own = self._graph.forward.program_for(self)
        return are_tokenwise(self, own.block.instructions)


def are_tokenwise(owner: ex.Module, steps: Iterable[Instruction]) -> bool:
    """Whether the layers that these steps call, as they are now, are known to mix no tokens."""
    run = Run(program.Program(program.Block((), None), None, ()), owner, ())  # type: ignore[arg-type]
    paths = {step.args[0] for step in steps if step.operator in ("layer", "blocks")}
    return all(_is_tokenwise(run.module(path)) for path in paths)


def _is_tokenwise(layer: Any) -> bool:
    if isinstance(layer, Block):
        return layer.calls_tokenwise_layers()
    if type(layer) in (nn.Stack, nn.Sequential):
        return all(map(_is_tokenwise, layer))
    return type(layer.base_layer if type(layer) is nn.LoRA else layer) in _TOKENWISE


class ModelRun(Run):
    """A run that also has blocks, masks by their parts, and perhaps a cache."""

    _takes_masks = False

    def whole(self, block: program.Block) -> Any:
        """As `block`, where a mask in the result stays as it is."""
        self.block(block._replace(result=None))
        self._takes_masks = True
        return self.resolve(block.result)

    def execute(self, step: Instruction, first: Any = None) -> Any:
        if step.operator == "pairwise":
            return self._pairwise(*step.args)
        self._takes_masks = step.operator in _TAKING_MASKS
        result = super().execute(step, first)
        self._takes_masks = False
        return result

    def resolve(self, value: Any, keeps_wide: bool = False) -> Any:
        result = super().resolve(value, keeps_wide)
        is_written_out = isinstance(value, Slot) and not self._takes_masks
        return result.written_out() if is_written_out and isinstance(result, Mask) else result

    def _blocks(
        self, path: str, span: tuple[int, int] | None, is_chain: bool, args: Any, kwargs: Any
    ) -> Any:
        """One block, or a chain that hands on its first results. No `span` means all there are."""
        stack, reading, (x, *others) = self.module(path), current_reading(), args
        if not isinstance(stack, nn.Stack) or (span and span[1] > len(stack)):
            raise ex.ConfigError(
                f"{path} must stay an nn.Stack, and this model needs each of its blocks in its "
                "place. Replace them one by one."
            )
        part = slice(*span or (None,))
        count = len(range(len(stack))[part])
        is_chain |= count != 1

        def call(block: Any, x: Any, held: Any) -> Any:
            with reading_as(reading if reading.kept is None else reading.of_block(held)) as inner:
                results = tuple(named_leaves((block(x, *others, **kwargs),)).values())
            return results[0] if is_chain else results, inner.kept

        items = None if reading.kept is None else [reading.take() for _ in range(count)]
        x, kept = stack.fold(call, x, (others, kwargs), items=items, part=part)
        for item in kept or ():
            reading.keep(tuple(item))
        return (x,) if is_chain else x

    def _pairwise(self, block: program.Block, tokens: Size) -> Any:
        """What depends on a query's and a key's place alone, as relative positions do."""
        run, seen = Run(self.program, self.modules[""], self.inputs), current_reading().seen
        if seen is None:
            return run.block(block)
        shape = list(run.shapes[tokens.input])
        count, shape[tokens.axis] = shape[tokens.axis], seen.ids.shape[1]
        run.shapes[tokens.input] = tuple(shape)
        rows = jnp.take(run.block(block), seen.last_places(count), -2, mode="clip")
        return jnp.take(rows, seen.places, -1, mode="clip")
