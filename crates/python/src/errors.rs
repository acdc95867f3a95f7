use pyo3::PyErrArguments;
use pyo3::prelude::*;
use pyo3::types::PyType;
use tilery::{Error, ErrorKind};

/// The error as one of the exceptions in `tilery.errors`.
pub fn to_python(error: Error) -> PyErr {
    let name = match error.kind {
        ErrorKind::InvalidModel => "ModelError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::InvalidArgument | ErrorKind::NeedsCompiler | ErrorKind::WrongGuess => "InputError",
        ErrorKind::Failed | ErrorKind::Cancelled => "RunError",
        ErrorKind::Io => "FileError",
        ErrorKind::Internal => "InternalError",
    };
    create_exception(name, error.to_string())
}

/// The exception of this name in `tilery.errors`.
pub fn create_exception(name: &str, arguments: impl PyErrArguments + 'static) -> PyErr {
    Python::attach(|py| {
        let class = py.import("tilery.errors").and_then(|errors| Ok(errors.getattr(name)?.cast_into::<PyType>()?));
        class.map_or_else(|failure| failure, |class| PyErr::from_type(class, arguments))
    })
}

pub fn make_argument_error(message: String) -> PyErr {
    to_python(Error::new_invalid_argument(message))
}

pub fn emit_warnings(py: Python, warnings: &[String]) -> PyResult<()> {
    warnings.iter().try_for_each(|warning| py.import("warnings")?.call_method1("warn", (warning,)).map(drop))
}
