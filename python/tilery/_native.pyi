import os
from collections.abc import Mapping, Sequence
from typing import Any, final

from numpy.typing import NDArray

from .signature import Declaration, Metadata

__version__: str

def command_line(arguments: Sequence[str]) -> int: ...
def finish_cache_writes() -> None: ...
def compile(
    model: str | os.PathLike[str] | bytes,
    *,
    shapes: dict[str, Sequence[int]] | None = None,
    threads: int | None = None,
    device: str = "cpu",
    precision: str = "fp32",
    target: str = "native",
) -> Model: ...
def load(program: str | os.PathLike[str] | bytes, *, threads: int | None = None) -> Model: ...

@final
class Cancellation:
    cancelled: bool

@final
class Model:
    def run(
        self,
        inputs: Mapping[str, object],
        *,
        out: dict[str, NDArray[Any]] | None = None,
        cancellation: Cancellation | None = None,
    ) -> dict[str, Any]: ...
    def save(self, path: str | os.PathLike[str]) -> None: ...
    @property
    def inputs(self) -> list[Declaration]: ...
    @property
    def overridable_inputs(self) -> list[Declaration]: ...
    @property
    def outputs(self) -> list[Declaration]: ...
    @property
    def metadata(self) -> Metadata: ...
    @property
    def threads(self) -> int: ...
    @property
    def compilations(self) -> int: ...
