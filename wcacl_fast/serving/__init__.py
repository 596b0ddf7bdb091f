"""Answers from an ONNX export. It takes NumPy, `tokenizers` and ONNX Runtime, and no other library."""

from wcacl_fast.errors import InputError
from wcacl_fast.serving.export import Export, load

__all__ = ["Export", "InputError", "load"]
