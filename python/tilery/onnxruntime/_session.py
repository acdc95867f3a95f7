"""`InferenceSession`."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _native
from ..errors import InputError
from ..signature import Declaration, Metadata
from ._async import RunCallback, submit_run
from ._binding import IOBinding, OrtValue, unwrap_ort_value
from ._options import RunOptions, SessionOptions
from ._providers import CPU_PROVIDER, CUDA_PROVIDER, Providers, select_provider
from ._types import format_tensor_type

ModelMetadata = Metadata


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


def to_node_arg(declared: Declaration) -> NodeArg:
    type_name = format_tensor_type(declared.dtype)
    if declared.is_sequence:
        type_name = f"seq({type_name})"
    if declared.is_optional:
        type_name = f"optional({type_name})"
    return NodeArg(declared.name, type_name, [] if declared.is_sequence else declared.shape or [])


class InferenceSession:
    """A compiled model with the interface of ONNX Runtime's session."""

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        disabled_optimizers: object = None,
        enable_fallback: int | str | None = None,
        read_config_from_model: object = None,
        **unknown_arguments: object,
    ) -> None:
        if unknown_arguments:
            warnings.warn(f"unknown keyword arguments are ignored: {', '.join(unknown_arguments)}", stacklevel=2)
        self._may_fall_back = enable_fallback is None or int(enable_fallback) == 1
        self._options = sess_options or SessionOptions()
        providers = providers or self._options._providers or None
        self._placement = select_provider(providers, provider_options, self._may_fall_back)
        self._source = path_or_bytes
        self.model = self._compile_model(*self._placement)
        self._output_names = [output.name for output in self.model.outputs]
        # Some packages read these private attributes of ONNX Runtime's.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        if self._options.optimized_model_filepath:
            warnings.warn("optimized_model_filepath is not written: Tilery has a cache of its own", stacklevel=2)

    def _compile_model(self, device: str, precision: str) -> _native.Model:
        threads = self._options.intra_op_num_threads or None
        return _native.compile(self._source, threads=threads, device=device, precision=precision)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them."""
        has_ort_values = self.model.device != "cpu" and any(isinstance(x, OrtValue) for x in input_feed.values())
        outputs = self.model.run(
            {name: unwrap_ort_value(x) for name, x in input_feed.items()} if has_ort_values else input_feed,
            # ONNX Runtime answers its own values with NumPy arrays, wherever they are.
            output_device="cpu" if has_ort_values else None,
            cancellation=run_options.cancellation if run_options else None,
        )
        return self._select_outputs(outputs, output_names or self._output_names)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, object],
        callback: RunCallback,
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(outputs, user_data, error_message)` in another thread. The input arrays are not copied."""
        missing_names = [x.name for x in self.model.inputs if x.name not in input_feed and not x.is_optional]
        if missing_names:
            raise InputError(f"input_feed is missing the required inputs {missing_names}")
        names, feeds = list(output_names or ()), dict(input_feed)
        submit_run(lambda: self.run(names, feeds, run_options), callback, user_data)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        feeds = {name: unwrap_ort_value(value) for name, value in input_dict_ort_values.items()}
        return [OrtValue(output, is_result=True) for output in self.run(output_names, feeds, run_options)]

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type, device_id, vendor_id)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.outputs:
            raise InputError("no output is bound\nhelp: call bind_output first")
        out = {name: array for name, array in iobinding.outputs.items() if array is not None}
        cancellation = run_options.cancellation if run_options else None
        device = next((device for device in iobinding.devices.values() if device != "cpu"), "cpu")
        outputs = self.model.run(iobinding.inputs, out=out, output_device=device, cancellation=cancellation)
        iobinding.results = [
            result.numpy()
            if isinstance(result, _native.DeviceArray) and iobinding.devices.get(name) == "cpu"
            else result
            for name, result in zip(
                iobinding.outputs, self._select_outputs(outputs, list(iobinding.outputs)), strict=True
            )
        ]

    def _select_outputs(self, outputs: dict[str, Any], names: Sequence[str]) -> list[Any]:
        try:
            return [outputs[name] for name in names]
        except KeyError as unknown:
            raise InputError(f"no output is named {unknown}\nhelp: the model gives {self._output_names}") from None

    def get_inputs(self) -> list[NodeArg]:
        return [to_node_arg(declared) for declared in self.model.inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [to_node_arg(declared) for declared in self.model.overridable_inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [to_node_arg(declared) for declared in self.model.outputs]

    def get_modelmeta(self) -> ModelMetadata:
        return self.model.metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        device, precision = self._placement
        if device == "cpu":
            return {CPU_PROVIDER: {}}
        return {CUDA_PROVIDER: {"device_id": device.removeprefix("cuda:"), "precision": precision}, CPU_PROVIDER: {}}

    def set_providers(
        self, providers: Providers | None = None, provider_options: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Compiles the model again if they choose another device."""
        placement = select_provider(providers, provider_options, self._may_fall_back)
        if placement != self._placement:
            self.model, self._placement = self._compile_model(*placement), placement

    def disable_fallback(self) -> None:
        """Makes it an error for `set_providers` to find no GPU. A run never changes its provider."""
        self._may_fall_back = False

    def enable_fallback(self) -> None:
        self._may_fall_back = True

    def end_profiling(self) -> str:
        """No profile is written: see `tilery bench --profile`."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        """Returns 0, as ONNX Runtime does when profiling is disabled."""
        return 0

    def get_tuning_results(self) -> list[dict[str, Any]]:
        """Tilery has no TunableOp results: see `tilery tune`."""
        return []

    def set_tuning_results(self, results: Sequence[Mapping[str, Any]], *, error_on_invalid: bool = False) -> None:
        if results and error_on_invalid:
            raise InputError("results are for ONNX Runtime's kernels\nhelp: pass error_on_invalid=False to ignore them")

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """The CPU and CUDA providers have no dynamic options."""

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """CUDA graphs are updated and evicted automatically."""
