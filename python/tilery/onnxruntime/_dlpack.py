"""Zero-copy import of DLPack tensors. NumPy's importer rejects capsules, bfloat16 and CUDA memory."""

import ctypes
import math
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import DeviceArray, device_array_at, to_device
from ..errors import InputError, UnsupportedError
from ._types import NUMBERS_BY_DTYPE, to_dtype

HOST_DEVICE_TYPES = (1, 3)  # kDLCPU, kDLCUDAHost
CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA, kDLCUDAManaged
DTYPE_PREFIXES = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
BOOL_TYPE_CODE = 6
CAPSULE_NAME = b"dltensor"
# A capsule stores the pointer to its name, so the name is a module constant.
CONSUMED_CAPSULE_NAME = b"used_dltensor"

get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
set_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


class ManagedTensor(ctypes.Structure):
    """`DLManagedTensor` of dlpack.h, with its nested structs flattened."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.PYFUNCTYPE(None, ctypes.c_void_p)),
    )

    def get_dtype(self) -> np.dtype[Any]:
        is_bool = (self.type_code, self.bits) == (BOOL_TYPE_CODE, 8)
        name = "bool" if is_bool else f"{DTYPE_PREFIXES.get(self.type_code)}{self.bits}"
        if self.lanes != 1 or name not in NUMBERS_BY_DTYPE:
            raise UnsupportedError(
                f"DLPack type (code {self.type_code}, bits {self.bits}, lanes {self.lanes}) is not supported"
            )
        return to_dtype(NUMBERS_BY_DTYPE[name])

    def get_contiguous_shape(self) -> tuple[int, ...]:
        shape = tuple(self.shape[axis] for axis in range(self.ndim))
        if self.strides and 0 not in shape:
            expected_stride = 1
            for axis in reversed(range(self.ndim)):
                if shape[axis] > 1 and self.strides[axis] != expected_stride:
                    strides = tuple(self.strides[: self.ndim])
                    raise InputError(f"data must be C-contiguous, but has shape {shape} and strides {strides}")
                expected_stride *= shape[axis]
        return shape


@dataclass(frozen=True)
class ForeignDeviceArray:
    """Another library's CUDA tensor. Each use imports it again, which orders the use after the producer's stream."""

    producer: Any
    view: DeviceArray

    @property
    def shape(self) -> tuple[int, ...]:
        return self.view.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.view.dtype

    def data_ptr(self) -> int:
        return self.view.data_ptr()

    def numpy(self) -> NDArray[Any]:
        array: NDArray[Any] = to_device(self.producer, "cpu")
        return array

    def copy_from(self, array: object) -> None:
        # The copy runs after the legacy default stream, which the export makes wait for the producer's stream.
        self.producer.__dlpack__(stream=1)
        self.view.copy_from(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.producer.__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.view.__dlpack_device__()


def import_dlpack_tensor(data: Any) -> NDArray[Any] | ForeignDeviceArray:
    """`data` is an object with `__dlpack__`, or an unversioned capsule."""
    capsule = data.__dlpack__(stream=None) if hasattr(data, "__dlpack__") else data
    try:
        pointer = get_capsule_pointer(capsule, CAPSULE_NAME)
    except ValueError:
        raise InputError(f"data must have __dlpack__ or be an unconsumed DLPack capsule, but is {data!r}") from None
    tensor = ManagedTensor.from_address(pointer)
    dtype, shape, address = tensor.get_dtype(), tensor.get_contiguous_shape(), tensor.data + tensor.byte_offset
    if tensor.device_type in CUDA_DEVICE_TYPES and capsule is not data:
        return ForeignDeviceArray(data, device_array_at(address, dtype, shape, f"cuda:{tensor.device_id}"))
    if tensor.device_type not in HOST_DEVICE_TYPES:
        raise UnsupportedError(
            f"a DLPack capsule with device type {tensor.device_type} is not supported\n"
            "help: for CUDA memory, pass the tensor instead of its capsule"
        )
    if 0 in shape:
        return np.empty(shape, dtype)
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    set_capsule_name(capsule, CONSUMED_CAPSULE_NAME)
    if tensor.deleter:
        # Other exit handlers may still read the array.
        weakref.finalize(memory, tensor.deleter, pointer).atexit = False
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
