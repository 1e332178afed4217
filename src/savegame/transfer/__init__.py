"""Weights in and out: warm starts, other tools' files and ONNX."""
