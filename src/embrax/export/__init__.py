"""Writing a model as an ONNX file: its jaxpr is translated, one primitive at a time."""
