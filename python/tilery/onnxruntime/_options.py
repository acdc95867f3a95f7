"""Options are accepted if they cannot change a result, and refused if they would and are not honoured."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NoReturn

from .._native import Cancellation
from ..errors import InputError, UnsupportedError


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def reject_option(option: str, advice: str) -> NoReturn:
    raise UnsupportedError(f"{option} would change the model's results, and is not supported\nhelp: {advice}")


class MissingEntryError(InputError, RuntimeError):
    """Callers test for an entry by catching `RuntimeError`."""


def lookup_entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise MissingEntryError(f'no configuration entry is named "{key}"')
    return entries[key]


@dataclass(slots=True)
class SessionOptions:
    """Only `intra_op_num_threads` and `add_provider` have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)
    _providers: list[tuple[str, dict[str, str]]] = field(default_factory=list)

    def add_provider(self, provider_name: str, options: Mapping[str, str]) -> None:
        """Applies to the sessions that are created without `providers`."""
        self._providers.append((provider_name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key == "session.model_external_initializers_file_folder_path":
            reject_option(key, "pass the model's path, and keep its external data beside it")
        if key == "session.load_model_format" and value == "ORT":
            raise UnsupportedError("the .ort format is not supported\nhelp: use the original ONNX model")
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return lookup_entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        """The dimension stays dynamic, which includes this value."""

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        """The dimension stays dynamic, which includes this value."""

    def add_initializer(self, name: str, value: object) -> None:
        reject_option("add_initializer", "put the value in the model, or feed it as an input")

    def add_external_initializers(self, names: list[str], values: list[object]) -> None:
        reject_option("add_external_initializers", "pass the model's path, and keep its external data beside it")

    def add_external_initializers_from_files_in_memory(
        self, names: list[str], buffers: list[object], lengths: list[int]
    ) -> None:
        reject_option(
            "add_external_initializers_from_files_in_memory",
            "pass the model's path, and keep its external data beside it",
        )

    def register_custom_ops_library(self, path: str) -> None:
        reject_option("register_custom_ops_library", "export the model with standard operators")


@dataclass(slots=True)
class RunOptions:
    """Only `terminate` has an effect."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    cancellation: Cancellation = field(default_factory=Cancellation)
    _entries: dict[str, str] = field(default_factory=dict)

    @property
    def terminate(self) -> bool:
        return self.cancellation.cancelled

    @terminate.setter
    def terminate(self, value: bool) -> None:
        self.cancellation.cancelled = value

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return lookup_entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        reject_option("add_active_adapter", "merge the adapter into the model")
