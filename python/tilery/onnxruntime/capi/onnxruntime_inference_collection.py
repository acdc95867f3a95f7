"""The module in which ONNX Runtime defines its Python classes."""

from .._binding import IOBinding, OrtValue, copy_tensors
from .._session import InferenceSession

Session = InferenceSession

__all__ = ["IOBinding", "InferenceSession", "OrtValue", "Session", "copy_tensors"]
