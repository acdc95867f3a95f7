use std::fmt;
use std::sync::Arc;

use tilery_ir::Func;

use crate::Handle;

pub type Result<T> = std::result::Result<T, ScheduleError>;

/// Why a step was rejected. It displays with the function, in which the offending loop or block is underlined.
#[derive(Clone)]
pub struct ScheduleError {
    pub kind: ErrorKind,
    pub message: String,
    location: Option<Handle>,
    /// The name of the step, and the function before it.
    context: Option<(&'static str, Arc<Func>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ErrorKind {
    /// No such loop or block: it never existed, or an earlier step consumed it.
    InvalidHandle,
    InvalidArgument,
    /// The loops or the block do not have the form that the primitive works on.
    UnsupportedForm,
    /// Some read might observe a different write than before.
    Dependence,
    /// Concurrent iterations might conflict.
    Race,
    /// Some element might be left out, or some point might run a different number of times.
    Coverage,
    NotCompactDataflow,
    DifferentScope,
    LoopIsAncestor,
    OutputBlock,
    ConsumerOutsideLoop,
    ProducerOutsideLoop,
    /// A saved trace cannot be read, or does not fit the function.
    InvalidTrace,
}

impl ErrorKind {
    pub fn as_str(self) -> &'static str {
        match self {
            ErrorKind::InvalidHandle => "invalid_handle",
            ErrorKind::InvalidArgument => "invalid_argument",
            ErrorKind::UnsupportedForm => "unsupported_form",
            ErrorKind::Dependence => "dependence",
            ErrorKind::Race => "race",
            ErrorKind::Coverage => "coverage",
            ErrorKind::NotCompactDataflow => "not_compact_dataflow",
            ErrorKind::DifferentScope => "different_scope",
            ErrorKind::LoopIsAncestor => "loop_is_ancestor",
            ErrorKind::OutputBlock => "output_block",
            ErrorKind::ConsumerOutsideLoop => "consumer_outside_loop",
            ErrorKind::ProducerOutsideLoop => "producer_outside_loop",
            ErrorKind::InvalidTrace => "invalid_trace",
        }
    }

    pub(crate) fn with_message(self, message: impl Into<String>) -> ScheduleError {
        ScheduleError { kind: self, message: message.into(), location: None, context: None }
    }
}

/// Returns an error of a kind, with a formatted message.
macro_rules! bail {
    ($kind:ident, $($message:tt)*) => {
        return Err($crate::ErrorKind::$kind.with_message(format!($($message)*)))
    };
}
pub(crate) use bail;

impl ScheduleError {
    /// Sets `location`, unless the error already has one.
    pub(crate) fn with_default_location(mut self, location: Option<Handle>) -> ScheduleError {
        self.location = self.location.or(location);
        self
    }

    pub(crate) fn with_location(self, location: impl Into<Handle>) -> ScheduleError {
        self.with_default_location(Some(location.into()))
    }

    /// Adds the step and the function, and drops a location that existed only in the rejected candidate.
    pub(crate) fn with_step(mut self, step: &'static str, func: &Arc<Func>) -> ScheduleError {
        self.location = self.location.filter(|location| match location {
            Handle::Loop(var) => crate::tree::find_loop(func, var).is_ok(),
            Handle::Block(id) => crate::tree::find_block(func, id).is_ok(),
        });
        self.context = Some((step, func.clone()));
        self
    }
}

impl fmt::Display for ScheduleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((step, func)) = &self.context else { return f.write_str(&self.message) };
        write!(f, "{step}: {}", self.message)?;
        match &self.location {
            Some(Handle::Loop(var)) => write!(f, "\n\n{}", func.format_with_loop_underlined(var)),
            Some(Handle::Block(id)) => write!(f, "\n\n{}", func.format_with_block_underlined(id)),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for ScheduleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {self}", self.kind.as_str())
    }
}

impl std::error::Error for ScheduleError {}
