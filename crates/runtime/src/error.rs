use std::fmt;
use std::path::Path;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error with its kind, message and optional remedy.
#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub help: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The model or saved program is malformed, or exceeds a limit.
    InvalidModel,
    /// The model is valid, but needs a feature that Tilery or this processor does not support.
    Unsupported,
    /// An input or option is invalid for the model.
    InvalidArgument,
    /// The run failed, for example on an out-of-range index or an allocation failure.
    Failed,
    /// The inputs are valid for the model, but violate an assumption that this program was compiled under.
    NeedsCompiler,
    /// As `NeedsCompiler`, but detected during the run: a speculation on data-dependent sizes failed.
    WrongGuess,
    Cancelled,
    Io,
    /// A bug in Tilery.
    Internal,
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, message: message.into(), help: None }
    }

    pub fn new_invalid_argument(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::InvalidArgument, message)
    }

    pub fn new_failed(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Failed, message)
    }

    pub fn new_internal(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Internal, message).with_help("this is a bug in Tilery; please report it")
    }

    pub fn new_cancelled() -> Error {
        Error::new(ErrorKind::Cancelled, "cancelled")
    }

    /// `action` is a verb, such as "read".
    pub fn new_io(action: &str, path: &Path, cause: impl fmt::Display) -> Error {
        Error::new(ErrorKind::Io, format!("cannot {action} {}: {cause}", path.display()))
    }

    pub fn with_help(self, help: impl Into<String>) -> Error {
        Error { help: Some(help.into()), ..self }
    }

    /// Prefixes the message with `context`.
    pub fn with_context(self, context: impl fmt::Display) -> Error {
        Error { message: format!("{context}: {}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.help.iter().try_for_each(|help| write!(f, "\nhelp: {help}"))
    }
}

impl std::error::Error for Error {}
