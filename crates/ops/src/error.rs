/// Why an operator rejected its operands.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub type Result<T> = std::result::Result<T, Error>;

/// Returns an [`Error`] with this formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)*) => {
        return Err($crate::Error(format!($($message)*)).into())
    };
}

/// Returns an [`Error`] with this formatted message unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        match $holds {
            true => {}
            false => $crate::bail!($($message)*),
        }
    };
}

/// Requires a condition on sizes, with a formatted message for when it fails.
#[macro_export]
macro_rules! require {
    ($sizes:expr, $cond:expr, $($message:tt)*) => {
        $crate::SizeAnalyzer::require($sizes, &$cond, &|| format!($($message)*))?
    };
}
