"""Shared by the GPU tests. They run on a real device if there is one, and on the mock driver in any case."""

import contextlib
import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p, py_object

import numpy as np
import pytest
import tilery

try:
    tilery.check_device("cuda")
    DRIVER, REASON = ctypes.CDLL("libcuda.so.1"), ""
except tilery.UnsupportedError as error:
    DRIVER, REASON = None, str(error)

IS_MOCK_DRIVER = hasattr(DRIVER, "mockDriverGetCount")
needs_gpu = pytest.mark.skipif(DRIVER is None, reason=REASON)
needs_mock_driver = pytest.mark.skipif(not IS_MOCK_DRIVER, reason="only the mock driver counts calls")


def call_driver(name, *arguments):
    """Integers are passed with 64 bits."""
    assert getattr(DRIVER, name)(*(c_uint64(x) if isinstance(x, int) else x for x in arguments)) == 0, name


def query_driver(name, *arguments):
    result = c_uint64()
    call_driver(name, byref(result), *arguments)
    return result.value


def get_call_count(name):
    return query_driver("mockDriverGetCount", name.encode())


@contextlib.contextmanager
def expect_calls(**expected):
    """Asserts that the mock driver sees this many of each call."""
    before = {name: get_call_count(name) for name in expected if IS_MOCK_DRIVER}
    yield
    assert {name: get_call_count(name) - start for name, start in before.items()} == (
        expected if IS_MOCK_DRIVER else {}
    )


@contextlib.contextmanager
def enter_primary_context():
    call_driver("cuCtxPushCurrent_v2", query_driver("cuDevicePrimaryCtxRetain", 0))
    yield
    query_driver("cuCtxPopCurrent_v2")


class Description(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int * 2),
        ("rank", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


Deleter = ctypes.CFUNCTYPE(None, c_void_p)


class Unversioned(ctypes.Structure):
    NAME, USED_NAME = b"dltensor", b"used_dltensor"
    _fields_ = (("description", Description), ("manager", c_void_p), ("deleter", Deleter))


class Versioned(ctypes.Structure):
    NAME, USED_NAME = b"dltensor_versioned", b"used_dltensor_versioned"
    _fields_ = (
        ("version", c_int * 2),
        ("manager", c_void_p),
        ("deleter", Deleter),
        ("flags", c_uint64),
        ("description", Description),
    )


new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
rename_capsule = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_SetName", ctypes.pythonapi))
EXPORTS = []
"""A managed tensor must outlive its producer, until the consumer has looked for its deleter."""


def allocate_pinned(size):
    return np.ctypeslib.as_array((c_uint8 * size).from_address(query_driver("cuMemHostAlloc", c_size_t(size), 0)))


class ForeignArray:
    """Another library's array: `view` of the dense `base`, whose upload is still queued in a stream of its own."""

    def __init__(self, base, view=lambda base: base, is_versioned=True, is_read_only=False):
        self.on_host, self.is_versioned, self.flags = view(base), is_versioned, int(is_read_only)
        self.view, self.base = view, base
        self.offset = self.on_host.ctypes.data - base.ctypes.data
        with enter_primary_context():
            self.stream, self.staged = query_driver("cuStreamCreate", 1), allocate_pinned(base.nbytes)
            self.address = query_driver("cuMemAlloc_v2", base.nbytes)
            self.staged[:] = base.reshape(-1).view(np.uint8)
            call_driver("cuMemcpyHtoDAsync_v2", self.address, self.staged.ctypes.data, base.nbytes, self.stream)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream, **newer):
        if newer and not self.is_versioned:
            raise TypeError(f"unexpected keywords {newer}")
        with enter_primary_context():
            event = query_driver("cuEventCreate", 2)
            call_driver("cuEventRecord", event, self.stream)
            call_driver("cuStreamWaitEvent", stream, event, 0)
            call_driver("cuEventDestroy_v2", event)
        x, extents = self.on_host, c_int64 * self.on_host.ndim
        code = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}[x.dtype.kind]
        lists = extents(*x.shape), extents(*(stride // x.itemsize for stride in x.strides))
        description = Description(self.address, (2, 0), x.ndim, code, 8 * x.itemsize, 1, *lists, self.offset)
        managed = Versioned((1, 0), flags=self.flags) if self.is_versioned else Unversioned()
        managed.description = description
        EXPORTS.append(managed)
        return new_capsule(ctypes.addressof(managed), managed.NAME, None)

    def numpy(self):
        with enter_primary_context():
            call_driver("cuMemcpyDtoHAsync_v2", self.staged.ctypes.data, self.address, self.base.nbytes, self.stream)
            call_driver("cuStreamSynchronize", self.stream)
        return self.view(self.staged.view(self.base.dtype).reshape(self.base.shape).copy())


class Consumer:
    """Takes a float32 array as another library would: it queues a read in its own stream, and releases it at once."""

    def __init__(self, array, kind=Versioned, **keywords):
        with enter_primary_context():
            self.stream = query_driver("cuStreamCreate", 1)
            capsule = array.__dlpack__(
                stream=self.stream, max_version=(1, 3) if kind is Versioned else None, **keywords
            )
            managed = kind.from_address(capsule_pointer(capsule, kind.NAME))
            rename_capsule(capsule, kind.USED_NAME)
            x = managed.description
            assert (tuple(x.device), x.code, x.bits, x.lanes) == (array.__dlpack_device__(), 2, 32, 1)
            self.address, self.shape, self.strides = x.data + x.byte_offset, x.shape[: x.rank], x.strides[: x.rank]
            self.staged = allocate_pinned(4 * int(np.prod(self.shape)))
            call_driver("cuMemcpyDtoHAsync_v2", self.staged.ctypes.data, self.address, self.staged.nbytes, self.stream)
        managed.deleter(ctypes.addressof(managed))

    def numpy(self):
        with enter_primary_context():
            call_driver("cuStreamSynchronize", self.stream)
        return np.ndarray(self.shape, np.float32, self.staged, 0, [4 * stride for stride in self.strides])


@pytest.fixture(autouse=True)
def check_driver_usage():
    """Tilery ignores errors while it frees resources, so the mock driver is asked for misuses."""
    with expect_calls(misuses=0):
        yield
    assert query_driver("cuCtxGetCurrent") == 0 or not IS_MOCK_DRIVER
