"""Execution providers, as devices."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from .. import _native
from ..errors import InputError, UnsupportedError

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

# The null stream and `cudaStreamLegacy`, which every run that receives device memory waits for.
DEFAULT_STREAM_HANDLES = ("0", "1")


def has_gpu() -> bool:
    try:
        _native.check_device("cuda")
    except UnsupportedError:
        return False
    return True


def normalize_providers(providers: Any, provider_options: Any) -> list[tuple[str, Mapping[str, Any]]]:
    """Returns `(name, options)` pairs, or raises `InputError`."""
    match providers:
        case None:
            return []
        case str():
            providers = [providers]
        case [*_]:
            pass
        case _:
            raise InputError(f"providers must be a list, but is {providers!r}")
    provider_options = provider_options or [{}] * len(providers)
    if not isinstance(provider_options, list | tuple) or len(provider_options) != len(providers):
        raise InputError(f"provider_options must be a list of length {len(providers)}, but is {provider_options!r}")
    pairs: list[tuple[str, Mapping[str, Any]]] = []
    for provider, listed_options in zip(providers, provider_options, strict=True):
        match (provider, listed_options) if isinstance(provider, str) else provider:
            case (str() as name, Mapping() as options):
                pairs.append((name, options))
            case invalid:
                raise InputError(f"each of providers must be a name with a dict of options, but one is {invalid!r}")
    return pairs


def check_compute_stream(options: Mapping[str, Any]) -> None:
    stream = str(options.get("user_compute_stream") or 0)
    if stream not in DEFAULT_STREAM_HANDLES:
        raise UnsupportedError(
            f"user_compute_stream={stream} is not supported: a run would not wait for that stream\n"
            "help: remove the option, and synchronize the stream before each run or pass the inputs by DLPack"
        )


def select_provider(
    providers: Providers | None, provider_options: Sequence[Mapping[str, Any]] | None, may_fall_back: bool
) -> tuple[str, str]:
    """The device and precision of the first provider that is available. As in ONNX Runtime, one that is not warns."""
    try:
        pairs = normalize_providers(providers, provider_options)
    except InputError as error:
        if not may_fall_back:
            raise
        warnings.warn(f"falling back to {CPU_PROVIDER}: {error}", stacklevel=3)
        pairs = []
    for name, options in pairs:
        if name == CPU_PROVIDER:
            break
        reason = "Tilery has none of that name"
        if name == CUDA_PROVIDER:
            device = f"cuda:{options.get('device_id', 0)}"
            try:
                _native.check_device(device)
            except UnsupportedError as error:
                # A wrong number is a mistake, where a machine with no GPU may be expected.
                if has_gpu() or not may_fall_back:
                    raise
                reason = str(error)
            else:
                check_compute_stream(options)
                default = "tf32" if str(options.get("use_tf32")) in ("1", "True") else "fp32"
                return device, options.get("precision", default)
        warnings.warn(f"provider {name} is not available, so the next or the CPU is used: {reason}", stacklevel=3)
    return "cpu", "fp32"
