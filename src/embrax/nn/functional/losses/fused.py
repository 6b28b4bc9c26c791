"""An output layer and its cross-entropy, without ever holding all the logits."""

import dataclasses
import functools
import math
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from embrax.core.arrays import as_array, as_dtype, available_dtype, is_floating
from embrax.core.checks import require_choice, require_positive, require_probability
from embrax.core.errors import ConfigError, ShapeError
from embrax.core.numerics.precision import product_dtype
from embrax.core.symbolic import is_symbolic
from embrax.kernels import select
from embrax.kernels.portable.chunks import ChunkSizes, map_rows, sum_rows
from embrax.nn.functional.losses.categorical import count_of, cross_entropies
from embrax.nn.functional.losses.operands import (
    Labels,
    as_target,
    class_weights,
    common_dtype,
    optional,
    read_labels,
    require_index,
    result_dtype,
    wide_dtype,
)
from embrax.nn.functional.losses.reduction import Loss, choose_reduction, reduce_total
from embrax.nn.results import array_or_mean


@dataclasses.dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """How `linear_cross_entropy` trades memory and precision. The defaults suit the platform.

    A chunk has at most `batch_chunk_size` rows. Or give a `chunking_method`: `"aspect_ratio"`
    makes a chunk's logits about as large as the input, `"aspect_ratio:N"` N times smaller, and
    `None` takes all rows at once.

    The softmax and all sums are in at least float32. The matrix products are in the inputs' dtype,
    unless `acc_dtype` is wider or `acc_policy="accurate"` asks for float32. A function can always
    be differentiated again, whatever `allow_retain_graph` is.
    """

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        require_choice("acc_policy", self.acc_policy, ("auto", "accurate", "balanced", "compact"))
        if self.acc_dtype is not None and not jnp.issubdtype(
            as_dtype(self.acc_dtype), jnp.floating
        ):
            raise ConfigError(f"acc_dtype must be floating, but got {self.acc_dtype!r}.")
        method = self.chunking_method
        is_rule = method not in ("auto", None)
        if is_rule and not re.fullmatch(r"aspect_ratio(:[1-9]\d*)?", str(method)):
            raise ConfigError(
                "chunking_method must be 'auto', 'aspect_ratio', 'aspect_ratio:N' or None, "
                f"but got {method!r}."
            )
        if self.batch_chunk_size is not None:
            require_positive("batch_chunk_size", self.batch_chunk_size)
            if is_rule:
                raise ConfigError(
                    f"batch_chunk_size={self.batch_chunk_size} and chunking_method={method!r} "
                    "both set the chunk size. Give one of them."
                )


def as_options(options: Any) -> LinearCrossEntropyOptions:
    """Takes our options, PyTorch's class of the same name, or `None` for the defaults."""
    if options is None or isinstance(options, LinearCrossEntropyOptions):
        return options or LinearCrossEntropyOptions()
    names = [field.name for field in dataclasses.fields(LinearCrossEntropyOptions)]
    if not all(hasattr(options, name) for name in names):
        raise ConfigError(f"options must be an nn.LinearCrossEntropyOptions, but got {options!r}.")
    values = {name: getattr(options, name) for name in names}
    if options.acc_dtype is not None:
        values["acc_dtype"] = str(options.acc_dtype).removeprefix("torch.")
    return LinearCrossEntropyOptions(**values)


@array_or_mean
def linear_cross_entropy(
    input: Array,
    linear_weight: Array,
    target: Array,
    *,
    linear_bias: Array | None = None,
    weight: Array | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Loss:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, some rows at a time.

    Shapes: `input` is `(*batch, in)`, `linear_weight` `(C, *out, in)` and `linear_bias`
    `(C, *out)`. `target` holds labels `(*batch, *out)` or probabilities `(*batch, C, *out)`.
    `ignore_index=None` means -100 for labels.

    >>> loss = linear_cross_entropy(jnp.ones((2, 5, 3)), jnp.ones((4, 3)), jnp.zeros((2, 5), int))
    >>> round(float(loss), 4)  # log(4)
    1.3863
    """
    reduction = choose_reduction(reduction)
    smoothing = require_probability("label_smoothing", label_smoothing)
    options = as_options(options)
    input, matrix = as_array(input), as_array(linear_weight, "linear_weight")
    if matrix.ndim < 2 or input.shape[-1:] != matrix.shape[-1:]:
        raise ShapeError(
            "linear_cross_entropy takes an input (..., in) and a linear_weight (C, ..., in), "
            f"but got {input.shape} and {matrix.shape}."
        )
    batch, outputs = input.shape[:-1], matrix.shape[:-1]
    bias = optional(linear_bias, "linear_bias")
    if bias is not None and bias.shape != outputs:
        raise ShapeError(f"linear_bias must have shape {outputs}, but got {bias.shape}.")
    weight = class_weights(weight, outputs[0])
    goal = _read_rows(target, batch, outputs, ignore_index)
    dtype = result_dtype(input, matrix, bias, weight, None if isinstance(goal, Labels) else goal)

    product = product_dtype(common_dtype(input, matrix))
    if options.acc_policy == "accurate":
        product = wide_dtype(product)
    if options.acc_dtype is not None:
        product = jnp.promote_types(product, available_dtype(options.acc_dtype))
    wide = jnp.promote_types(wide_dtype(dtype), product)
    rows = input.astype(product).reshape(math.prod(batch), input.shape[-1])
    sizes = _chunk_sizes(options, rows.shape[0], rows.shape[1], math.prod(outputs))
    layer = matrix.astype(product), None if bias is None else bias.astype(wide), weight
    result = _run((rows, goal), layer, sizes, smoothing, wide, reduction != "none")
    if reduction == "none":
        return result.reshape(batch + outputs[1:]).astype(dtype)
    return reduce_total(result, rows.shape[0], reduction, dtype, count_of(goal, weight, wide))


def _read_rows(
    target: Any, batch: tuple[int, ...], outputs: tuple[int, ...], ignore_index: int | None
) -> Labels | Array:
    """The labels or probabilities, with the batch's axes joined into one."""
    given, wanted = as_target(target), batch + outputs[1:]
    if is_floating(given) and given.shape == batch + outputs:
        if ignore_index is not None:
            raise ConfigError(
                f"ignore_index={ignore_index} needs integer labels, but target holds probabilities."
            )
        return given.reshape(math.prod(batch), *outputs)
    if given.shape != wanted and (wanted, given.shape) != ((), (1,)):
        raise ShapeError(
            f"target must hold integer labels of shape {wanted} or floating probabilities of "
            f"shape {batch + outputs}, but got {given.dtype} of shape {given.shape}."
        )
    ignored = -100 if ignore_index is None else require_index("ignore_index", ignore_index)
    labels = read_labels(target, outputs[0], ignored)
    return Labels(*(part.reshape(math.prod(batch), *outputs[1:]) for part in labels))


def _chunk_sizes(
    options: LinearCrossEntropyOptions, rows: int, features: int, logits: int
) -> ChunkSizes:
    if is_symbolic(rows):  # Such rows are not cut into chunks.
        size = 1
    elif options.batch_chunk_size is not None:
        size = options.batch_chunk_size
    elif options.chunking_method == "auto":
        return select.loss_chunks(rows, features, logits)
    elif options.chunking_method is None:
        size = rows
    else:
        even = math.ceil(rows / max(math.ceil(logits / max(features, 1)), 1))
        size = 2 ** (even - 1).bit_length() // int(options.chunking_method.partition(":")[2] or 1)
    return ChunkSizes(max(size, 1), max(size, 1))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _run(
    rows: Any, layer: Any, sizes: ChunkSizes, smoothing: float, wide: Any, summed: bool
) -> Array:
    matrix, bias, weight = layer
    outputs, count = matrix.shape[:-1], math.prod(matrix.shape[:-1])
    spare = select.aligned_classes(count, matrix.dtype) - count
    matrix = jnp.pad(matrix.reshape(count, matrix.shape[-1]), ((0, spare), (0, 0)))
    # Against labels, a spare class with a logit of -inf changes nothing, and rows stay aligned.
    is_masked = bool(spare) and isinstance(rows[1], Labels) and not smoothing and len(outputs) == 1
    if is_masked and bias is not None:
        bias = jnp.pad(bias, (0, spare))

    def losses(rows: Any, layer: Any) -> Array:
        (input, goal), (matrix, bias, weight) = rows, layer
        logits = select.logits(input, matrix).astype(wide)
        if is_masked:
            logits = jnp.where(jnp.arange(count + spare)[None] < count, logits, -jnp.inf)
        else:
            logits = logits[:, :count].reshape(input.shape[0], *outputs)
        if bias is not None:
            logits = logits + bias[None]
        return cross_entropies(logits, goal, weight, smoothing)

    return (sum_rows if summed else map_rows)(losses, sizes, rows, (matrix, bias, weight))
