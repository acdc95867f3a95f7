"""The exceptions that Tilery raises."""


class Error(Exception):
    """The base of them all."""


class ModelError(Error):
    """The model, function or saved program is malformed, or past a limit."""


class UnsupportedError(Error):
    """Something valid that Tilery, or this processor, cannot do."""


class InputError(Error, ValueError):
    """An input or option does not fit the model."""


class RunError(Error, RuntimeError):
    """The model could not compute a result: an index was out of range, memory ran out, or it was cancelled."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class ScriptError(Error, ValueError):
    """A script cannot be read. `line` and `column` count from one."""

    def __init__(self, message: str, line: int, column: int) -> None:
        super().__init__(message, line, column)
        self.line, self.column = line, column

    def __str__(self) -> str:
        return str(self.args[0])


class ScheduleError(Error):
    """A step was refused, and the schedule is as it was. `kind` names the reason, such as "race"."""

    def __init__(self, message: str, kind: str) -> None:
        super().__init__(message, kind)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[0])


class InternalError(Error):
    """A bug in Tilery."""
