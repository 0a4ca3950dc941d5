"""ONNX's meaning on top of the core: types, attributes, inference, and values to build with."""
