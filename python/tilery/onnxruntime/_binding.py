"""Inputs and outputs in memory that the caller owns."""

import ctypes
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._native import DeviceArray, device_array_at, to_device
from ..errors import InputError, UnsupportedError
from ._dlpack import ForeignDeviceArray, import_dlpack_tensor
from ._types import NUMBERS_BY_DTYPE, format_tensor_type, to_dtype

if TYPE_CHECKING:
    from ._session import InferenceSession


GpuArray = DeviceArray | ForeignDeviceArray
Array = NDArray[Any] | GpuArray


def format_device(device_type: str, device_id: int) -> str:
    if device_type not in ("cpu", "cuda"):
        raise UnsupportedError(f'device "{device_type}" is not supported; use "cpu" or "cuda"')
    return "cpu" if device_type == "cpu" else f"cuda:{device_id}"


def create_array_at_address(device: str, address: int, element_type: Any, shape: Sequence[int]) -> Array:
    dtype = to_dtype(element_type)
    if device != "cpu":
        return device_array_at(address, dtype, shape, device)
    size = math.prod(shape) * dtype.itemsize
    if size and not address:
        raise InputError("buffer_ptr is null")
    memory = memoryview((ctypes.c_char * size).from_address(address)) if size else bytearray()
    return np.frombuffer(memory, dtype).reshape(shape)


class OrtValue:
    """A tensor that shares its memory with a NumPy array, or is on a GPU."""

    def __init__(self, array: Array, is_result: bool = False) -> None:
        self._array = array
        self._is_shared = is_result and isinstance(array, np.ndarray) and not array.flags.writeable

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: NDArray[Any], device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        device = format_device(device_type, device_id)
        return OrtValue(np.asarray(numpy_obj, order="C") if device == "cpu" else to_device(numpy_obj, device))

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> "OrtValue":
        return OrtValue.ortvalue_from_numpy(np.zeros(shape, to_dtype(element_type)), device_type, device_id)

    @staticmethod
    def ortvalue_from_numpy_with_onnx_type(data: NDArray[Any], onnx_element_type: int) -> "OrtValue":
        """Reinterprets the elements of `data` as `onnx_element_type`."""
        dtype = to_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize:
            raise InputError(f"data has {data.itemsize}-byte elements, but {dtype} requires {dtype.itemsize} bytes")
        return OrtValue.ortvalue_from_numpy(data.view(dtype))

    @staticmethod
    def from_dlpack(data: object) -> "OrtValue":
        """Shares the memory of a contiguous tensor."""
        return OrtValue(import_dlpack_tensor(data))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def __dlpack__(self, **keywords: Any) -> Any:
        return self.own_memory().__dlpack__(**keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def own_memory(self) -> Array:
        """A KV cache shares memory with its other views until the caller may write to it."""
        if self._is_shared:
            self._array, self._is_shared = np.array(self._array, order="C"), False
        return self._array

    def numpy(self) -> NDArray[Any]:
        array = self.own_memory()
        return array.numpy() if isinstance(array, GpuArray) else array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def _get_dtype_name(self) -> str:
        tensors = self._array if isinstance(self._array, list) else [self._array]
        if not tensors or tensors[0] is None:
            raise UnsupportedError("an empty sequence or optional has no element type")
        return str(tensors[0].dtype.name)

    def data_type(self) -> str:
        tensor_type = format_tensor_type(self._get_dtype_name())
        return f"seq({tensor_type})" if self.is_tensor_sequence() else tensor_type

    def element_type(self) -> int:
        """Returns the `onnx.TensorProto.DataType` of the elements."""
        name = self._get_dtype_name()
        if name not in NUMBERS_BY_DTYPE:
            raise UnsupportedError(f"dtype {name} is not supported")
        return NUMBERS_BY_DTYPE[name]

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._array.shape) * self._array.dtype.itemsize

    def data_ptr(self) -> int:
        return self._array.data_ptr() if isinstance(self._array, GpuArray) else self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cuda" if isinstance(self._array, GpuArray) else "cpu"

    def is_tensor(self) -> bool:
        return self.has_value() and not self.is_tensor_sequence()

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._array is not None

    def update_inplace(self, data: "NDArray[Any] | OrtValue") -> None:
        """Copies `data`, which must have the same dtype and element count."""
        source, shape, dtype = np.asarray(data), self._array.shape, self._array.dtype
        if (source.dtype, source.size) != (dtype, math.prod(shape)):
            raise InputError(f"data is {source.dtype}{list(source.shape)}, but the OrtValue is {dtype}{list(shape)}")
        if isinstance(self._array, GpuArray):
            self._array.copy_from(source.reshape(shape))
        else:
            np.copyto(self.numpy(), source.reshape(shape))


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if stream is not None:
        raise UnsupportedError(f"stream={stream!r} is not supported\nhelp: omit it; the copies are synchronous")
    if len(src) != len(dst):
        raise InputError(f"src has {len(src)} values, but dst has {len(dst)}")
    for source, destination in zip(src, dst, strict=True):
        destination.update_inplace(source)


def unwrap_ort_value(value: object) -> Any:
    return value._array if isinstance(value, OrtValue) else value


class IOBinding:
    """The inputs and outputs of `InferenceSession.run_with_iobinding`."""

    def __init__(self, session: "InferenceSession") -> None:
        self.inputs: dict[str, Array] = {}
        self.outputs: dict[str, Array | None] = {}
        """`None` leaves it to the run to allocate."""
        self.devices: dict[str, str] = {}
        """Of the outputs that the run allocates."""
        self.results: list[Array] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: NDArray[Any]) -> None:
        self.inputs[name] = arr_on_cpu

    def bind_input(
        self, name: str, device_type: str, device_id: int, element_type: Any, shape: Sequence[int], buffer_ptr: int
    ) -> None:
        self.inputs[name] = create_array_at_address(
            format_device(device_type, device_id), buffer_ptr, element_type, shape
        )

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.inputs[name] = unwrap_ort_value(ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        device = format_device(device_type, device_id)
        self.devices.pop(name, None)
        if buffer_ptr is None:
            self.outputs[name], self.devices[name] = None, device
        elif element_type is None or shape is None:
            raise InputError(f'output "{name}" has a buffer_ptr, so it needs an element_type and a shape')
        else:
            self.outputs[name] = create_array_at_address(device, buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.devices.pop(name, None)
        self.outputs[name] = ortvalue.own_memory()

    def get_outputs(self) -> list[OrtValue]:
        return [OrtValue(result, is_result=True) for result in self.results]

    def copy_outputs_to_cpu(self) -> list[NDArray[Any]]:
        return [result.numpy() if isinstance(result, GpuArray) else result.copy() for result in self.results]

    def clear_binding_inputs(self) -> None:
        self.inputs.clear()

    def clear_binding_outputs(self) -> None:
        self.outputs.clear()
        self.devices.clear()
        self.results.clear()

    def synchronize_inputs(self) -> None:
        """A run waits for the legacy default stream, and binding an input copies nothing."""

    def synchronize_outputs(self) -> None:
        """A run returns when its outputs are complete."""
