"""A graph in ONNX's own format, and the second file that the weights of a large model need."""

import contextlib
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from embrax.core.checks import import_extra
from embrax.export.graph import Body, Node, Value
from embrax.records.atomic import replacing

OPSET = 20
LARGEST_FILE = 2**31 - 2**26
"""Protocol buffers end at 2 GiB, and the nodes need some of that."""

_PRODUCER = "embrax"
_SMALL, _ALIGNMENT = 1024, 2**16


def as_proto(body: Body, layer_of: Callable[[str], str]) -> Any:
    """The model, as yet without its tensors. A node's name starts with the path of its layer."""
    helper = import_extra("onnx", "onnx").helper

    def attribute(value: Any) -> Any:
        if isinstance(value, np.dtype):
            return helper.np_dtype_to_tensor_dtype(value)
        return graph(value) if isinstance(value, Body) else value

    def node(x: Node) -> Any:
        name = f"{layer_of(x.scope)}/{x.operator}/{x.outputs[0]}"
        attributes = {key: attribute(value) for key, value in x.attributes.items()}
        return helper.make_node(x.operator, x.inputs, x.outputs, name, **attributes)

    def described(x: Value) -> Any:
        shape = [size if isinstance(size, int) else str(size) for size in x.shape]
        return helper.make_tensor_value_info(x.name, attribute(np.dtype(x.dtype)), shape)

    def graph(x: Body) -> Any:
        ends = (list(map(described, values)) for values in (x.inputs, x.outputs))
        return helper.make_graph(list(map(node, x.nodes)), "graph", *ends)

    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model_gen_version(graph(body), opset_imports=opsets, producer_name=_PRODUCER)


@contextlib.contextmanager
def writing(target: Path, model: Any, tensors: Mapping[str, np.ndarray[Any, Any]]) -> Iterator[str]:
    """Yields the name of a whole new file, which replaces `target` unless the block raises.

    Each export's weights get a file name of their own, so the old model keeps its until then.
    """
    onnx = import_extra("onnx", "onnx")
    is_large = sum(x.nbytes for x in tensors.values()) > LARGEST_FILE
    apart = {name: x for name, x in tensors.items() if is_large and x.nbytes > _SMALL}
    for name, array in tensors.items():
        if name not in apart:
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    weights = target.with_name(f"{target.name}.{secrets.token_hex(4)}.data")
    old = _weights_of(onnx, target)
    with contextlib.ExitStack() as undo, replacing(target) as file:
        if apart:
            undo.callback(weights.unlink, missing_ok=True)
            _write_apart(onnx, weights, model, apart)
        file.write(model.SerializeToString())
        file.flush()
        yield file.name
        undo.pop_all()
    for path in old:
        path.unlink(missing_ok=True)


def _write_apart(onnx: Any, path: Path, model: Any, tensors: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        for name, array in tensors.items():
            file.write(bytes(-file.tell() % _ALIGNMENT))  # So that a runtime can map it to memory.
            tensor = model.graph.initializer.add(
                name=name,
                dims=array.shape,
                data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            place = {"location": path.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _weights_of(onnx: Any, target: Path) -> list[Path]:
    """The weights that an earlier export to `target` wrote beside it."""
    pattern = re.compile(re.escape(target.name) + r"\.[0-9a-f]{8}\.data")
    beside = [x for x in target.parent.glob("*.data") if pattern.fullmatch(x.name)]
    if not beside or not target.is_file():
        return []
    try:
        model = onnx.load_model_from_string(target.read_bytes())
    except Exception:  # Whatever this file is, it proves nothing.
        return []
    named = {item.value for x in model.graph.initializer for item in x.external_data}
    return [x for x in beside if x.name in named and model.producer_name == _PRODUCER]
