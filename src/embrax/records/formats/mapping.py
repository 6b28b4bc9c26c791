"""Mappings of NumPy, JAX or PyTorch arrays as a source."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from embrax.core.errors import RecordError
from embrax.core.lazy import Placeholder, not_initialized
from embrax.core.node import Node
from embrax.core.paths import join
from embrax.core.processes import to_host
from embrax.core.tracing import is_traced
from embrax.records.record import Record
from embrax.records.source import HostArray, Source, row_slices


def is_torch_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_numeric(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


class MappingSource(Source):
    """Nested mappings get dotted names. `arrays` holds the caller's arrays, not copies."""

    def __init__(self, arrays: Mapping[str, Any], label: str) -> None:
        self.label, self.classes = label, getattr(arrays, "classes", {})
        self.arrays: dict[str, Any] = {}
        self.settings: dict[str, Mapping[str, Any]] = {}
        self._add(arrays, "")
        self.shapes = {name: tuple(array.shape) for name, array in self.arrays.items()}
        self.dtypes = {name: self._dtype(name) for name in self.arrays}

    def _add(self, arrays: Mapping[str, Any], base: str) -> None:
        if isinstance(arrays, Record):
            self.settings |= {join(base, key): x for key, x in arrays.settings.items()}
        for key, value in arrays.items():
            name = join(base, key)
            if name in self.arrays or name.count(".") > 500:
                raise RecordError(f"{self.label} has the key {name[:200]} twice, or holds itself.")
            if isinstance(value, Mapping):
                self._add(value, name)
            elif isinstance(value, Placeholder):
                raise not_initialized(f"{name} in {self.label}")
            elif isinstance(value, Node):
                raise RecordError(
                    f"{name} in {self.label} is a {type(value).__name__}, not an array. "
                    "Put ex.to_record(model) in its place."
                )
            elif isinstance(value, jax.Array) or is_torch_tensor(value):
                self.arrays[name] = value
            else:
                try:
                    self.arrays[name] = np.asarray(value)
                except (ValueError, TypeError, RuntimeError):
                    raise RecordError(f"{name} in {self.label} is not an array.") from None

    def _dtype(self, name: str) -> np.dtype[Any]:
        value = self.arrays[name]
        if is_torch_tensor(value) and (value.is_meta or value.is_quantized):
            kind = "a meta tensor, which has no values" if value.is_meta else "quantised"
            raise RecordError(f"{name} in {self.label} is {kind}. Use the plain weights.")
        try:
            dtype = jnp.dtype(str(value.dtype).removeprefix("torch."))
        except TypeError:
            dtype = None
        if dtype is None or not is_numeric(dtype):
            raise RecordError(
                f"{name} in {self.label} has the dtype {value.dtype}, which embrax cannot read. "
                "A record holds arrays of numbers."
            )
        return dtype if dtype.isnative else dtype.newbyteorder()

    def host(self, name: str) -> HostArray:
        """The tensor as a NumPy array, which may share its memory."""
        value = self.arrays[name]
        if isinstance(value, jax.Array):
            return to_host(value)
        if not is_torch_tensor(value):
            return np.asarray(value, self.dtypes[name])
        value = value.detach().cpu().to_dense().resolve_conj().resolve_neg()
        # NumPy has no bfloat16 or float8 of its own, so the bits cross as integers.
        carrier = getattr(sys.modules["torch"], f"int{8 * min(value.element_size(), 8)}")
        bits = value if value.is_complex() else value.view(carrier)
        return np.asarray(bits.numpy()).view(self.dtypes[name])

    def blocks(self, name: str) -> Iterator[tuple[slice, HostArray]]:
        array = np.atleast_1d(self.host(name))
        for rows in row_slices(array.shape, array.dtype):
            yield rows, array[rows]

    def traced(self, name: str) -> Any:
        return self.arrays[name] if is_traced(self.arrays[name]) else None
