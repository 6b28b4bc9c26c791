"""The ONNX form of each of JAX's primitives. Importing a file registers its rules."""

from embrax.export.rules import control, indexing, pointwise, products, reductions, shapes

__all__ = ["control", "indexing", "pointwise", "products", "reductions", "shapes"]
