use std::fmt;

/// The text is not PTX, or not in the simulated subset.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("line {line}: {message}")]
pub struct ParseError {
    pub line: u32,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrapKind {
    /// The driver would reject the module or the launch.
    Launch,
    OutOfBounds,
    Misaligned,
    /// A read of uninitialized memory.
    Uninitialized,
    /// The destination of a `cp.async` was used before the wait for it.
    InFlight,
    Race,
    /// A launch wrote to a constant array, or to memory that it reads with `ld.global.nc`.
    ReadOnly,
    /// Not all of the threads that an instruction names reached it.
    Divergence,
    /// A `trap` instruction, or an operand outside its range.
    Illegal,
}

/// An operation that would be an error, or undefined behavior, on a GPU.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Trap {
    pub kind: TrapKind,
    pub message: String,
    /// `None` if no thread caused the trap.
    pub site: Option<Box<TrapSite>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TrapSite {
    pub entry: String,
    pub line: u32,
    pub instruction: String,
    pub block: u32,
    pub thread: u32,
}

impl Trap {
    pub(crate) fn from_host(kind: TrapKind, message: String) -> Trap {
        Trap { kind, message, site: None }
    }
}

impl fmt::Display for Trap {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if let Some(TrapSite { entry, line, instruction, block, thread }) = self.site.as_deref() {
            write!(f, "{entry}, line {line} (`{instruction}`), block {block}, thread {thread}: ")?;
        }
        f.write_str(&self.message)
    }
}

/// A trap raised by an instruction, which identifies only the lane.
pub struct LaneTrap {
    pub kind: TrapKind,
    pub lane: usize,
    pub message: String,
}

impl LaneTrap {
    #[cold]
    pub fn new(kind: TrapKind, lane: usize, message: impl Into<String>) -> Box<LaneTrap> {
        Box::new(LaneTrap { kind, lane, message: message.into() })
    }
}

pub type ExecutionResult<T = ()> = Result<T, Box<LaneTrap>>;
