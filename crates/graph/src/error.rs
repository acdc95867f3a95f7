use std::fmt;

/// Why no graph could be built.
#[derive(Clone, Debug)]
pub struct Error {
    pub kind: ErrorKind,
    /// The node that caused the error.
    pub location: Option<String>,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The model is malformed, or exceeds a limit.
    Model,
    /// The model may be valid, but uses a feature that Tilery does not support.
    Unsupported,
    /// A call, or a requested static shape, does not match what the model declares.
    Argument,
    /// Dtypes or shapes do not match. A branch with such an error may never be taken.
    Operands,
    /// The model is valid so far, but compiling it needs a sample call: for a rank, a size, or these inputs' contents.
    NeedsCall { contents_of: Vec<String> },
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Error {
        Error { kind, location: None, message: message.into() }
    }

    pub fn new_invalid_model(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Model, message)
    }

    pub fn new_unsupported(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::Unsupported, message)
    }

    pub fn new_needs_call(message: impl Into<String>) -> Error {
        Error::new(ErrorKind::NeedsCall { contents_of: Vec::new() }, message)
    }

    /// Sets the location, unless an inner one is already set.
    pub fn with_location(mut self, location: impl fmt::Display) -> Error {
        self.location.get_or_insert_with(|| location.to_string());
        self
    }

    /// Whether trying again with a call may succeed.
    pub fn needs_call(&self) -> bool {
        matches!(self.kind, ErrorKind::NeedsCall { .. })
    }
}

impl From<tilery_ops::Error> for Error {
    fn from(error: tilery_ops::Error) -> Error {
        Error::new(ErrorKind::Operands, error.0)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Some(location) => write!(f, "{location}: {}", self.message),
            None => f.write_str(&self.message),
        }
    }
}

impl std::error::Error for Error {}
