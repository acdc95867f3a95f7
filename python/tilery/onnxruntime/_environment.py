"""Process-wide queries and settings."""

from .. import _native
from ..errors import UnsupportedError
from ._providers import CPU_PROVIDER, CUDA_PROVIDER, has_gpu

INTERFACE_VERSION = "1.32.0"
"""The release of ONNX Runtime whose interface this follows, since that is what its callers test."""


def get_version_string() -> str:
    return INTERFACE_VERSION


def get_build_info() -> str:
    return f"Tilery {_native.__version__}, with the interface of ONNX Runtime {INTERFACE_VERSION}"


def has_collective_ops() -> bool:
    return False


def get_available_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER] if has_gpu() else [CPU_PROVIDER]


def get_all_providers() -> list[str]:
    return [CUDA_PROVIDER, CPU_PROVIDER]


def get_device() -> str:
    return "GPU" if has_gpu() else "CPU"


def set_seed(seed: int) -> None:
    raise UnsupportedError("set_seed is not supported\nhelp: give the model's random operators a `seed` attribute")


def set_default_logger_severity(severity: int) -> None:
    """Tilery logs nothing."""


def set_default_logger_verbosity(verbosity: int) -> None:
    """Tilery logs nothing."""


def enable_telemetry_events() -> None:
    """Tilery has no telemetry."""


def disable_telemetry_events() -> None:
    """Tilery has no telemetry."""


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """Tilery needs no other library."""
