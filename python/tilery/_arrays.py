"""The slow path for inputs that are not dense arrays already."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import InputError


def to_dense_array(value: object, name: str, default_dtype: np.dtype[Any] | None) -> NDArray[Any]:
    """`value` as a C-contiguous array in native byte order. Only lists and Python numbers get `default_dtype`."""
    try:
        array = np.asarray(value)
        if (
            default_dtype is not None
            and isinstance(value, list | tuple | int | float)
            and not isinstance(value, np.generic)
        ):
            cast = np.asarray(value, dtype=default_dtype)
            if array.dtype.kind not in "biuf" or (default_dtype.kind in "biu" and not np.array_equal(cast, array)):
                raise ValueError(f"its elements are not all {default_dtype}")
            array = cast
        return np.asarray(array, dtype=array.dtype.newbyteorder("="), order="C")
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InputError(f'input "{name}" cannot be read as an array: {error}') from error
