"""ONNX's names and numbers for element types."""

from typing import Any

import numpy as np

from ..errors import UnsupportedError

ONNX_NAMES = {"float32": "float", "float64": "double"}
DTYPES_BY_NUMBER = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
NUMBERS_BY_DTYPE = {dtype: number for number, dtype in DTYPES_BY_NUMBER.items()}


def format_tensor_type(dtype: str) -> str:
    return f"tensor({ONNX_NAMES.get(dtype, dtype)})"


def to_dtype(element_type: Any) -> np.dtype[Any]:
    """Takes a NumPy type, or a number of `onnx.TensorProto`."""
    if not isinstance(element_type, int):
        return np.dtype(element_type)  # type: ignore[no-any-return]
    if element_type not in DTYPES_BY_NUMBER:
        raise UnsupportedError(f"ONNX's element type {element_type} is not supported")
    import ml_dtypes  # noqa: F401 (teaches NumPy the name "bfloat16")

    return np.dtype(DTYPES_BY_NUMBER[element_type])
