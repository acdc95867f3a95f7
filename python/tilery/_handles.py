"""The link between Python's classes and the compiler's objects."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

from . import _native


class Wrapper:
    """Holds one of the compiler's objects. The subclass that has the object's kind as its name wraps it."""

    _kinds: ClassVar[dict[str, type["Wrapper"]]] = {}
    _handle: _native.Handle

    def __init_subclass__(cls) -> None:
        cls._kinds.setdefault(cls.__name__, cls)

    @classmethod
    def _from_handle(cls, handle: _native.Handle) -> Self:
        wrapper = object.__new__(cls)
        wrapper._handle = handle
        return wrapper

    def __repr__(self) -> str:
        return str(self._handle)

    def __eq__(self, other: object) -> Any:
        return isinstance(other, Wrapper) and self._handle == other._handle

    def __hash__(self) -> int:
        return hash(self._handle)


def _wrap_result(result: Any) -> Any:
    if isinstance(result, list):
        return [_wrap_result(item) for item in result]
    return Wrapper._kinds[result.kind]._from_handle(result) if isinstance(result, _native.Handle) else result


def make_caller(dispatch: Callable[[str, tuple[Any, ...]], Any]) -> Callable[..., Any]:
    """Calls the native functions behind `dispatch` by name, and wraps the handles that they return."""
    return lambda name, *arguments: _wrap_result(dispatch(name, arguments))
