//! Calls of C functions.

use crate::{Buffer, DType, Expr, Import};

/// Calls a function that accesses only its arguments, and ignores its return value.
///
/// It appears only at the top level of a [`Func`](crate::Func). Analyses assume that it accesses any element of its
/// buffers.
#[derive(Clone, Debug)]
pub struct Call {
    pub import: Import,
    pub arguments: Vec<CallArgument>,
}

/// A buffer is passed as the address of its first element, and is dense and row-major.
#[derive(Clone, Debug)]
pub enum CallArgument {
    Input(Buffer),
    /// The function sets every element.
    Output(Buffer),
    /// A 32- or 64-bit number, made of constants and sizes.
    Value(Expr),
}

impl Call {
    pub fn iter_inputs(&self) -> impl Iterator<Item = &Buffer> {
        self.arguments
            .iter()
            .filter_map(|argument| if let CallArgument::Input(buffer) = argument { Some(buffer) } else { None })
    }

    pub fn iter_outputs(&self) -> impl Iterator<Item = &Buffer> {
        self.arguments
            .iter()
            .filter_map(|argument| if let CallArgument::Output(buffer) = argument { Some(buffer) } else { None })
    }

    pub fn iter_buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.iter_inputs().chain(self.iter_outputs())
    }

    pub fn iter_values(&self) -> impl Iterator<Item = &Expr> {
        self.arguments
            .iter()
            .filter_map(|argument| if let CallArgument::Value(value) = argument { Some(value) } else { None })
    }

    pub fn map_buffers(&self, mut map: impl FnMut(&Buffer) -> Buffer) -> Call {
        self.map_arguments(|argument| match argument {
            CallArgument::Input(buffer) => CallArgument::Input(map(buffer)),
            CallArgument::Output(buffer) => CallArgument::Output(map(buffer)),
            CallArgument::Value(_) => argument.clone(),
        })
    }

    pub fn map_values(&self, mut map: impl FnMut(&Expr) -> Expr) -> Call {
        self.map_arguments(|argument| match argument {
            CallArgument::Value(value) => CallArgument::Value(map(value)),
            _ => argument.clone(),
        })
    }

    fn map_arguments(&self, map: impl FnMut(&CallArgument) -> CallArgument) -> Call {
        Call { import: self.import.clone(), arguments: self.arguments.iter().map(map).collect() }
    }

    /// Checks that the names and arguments are valid in a C call.
    pub(crate) fn validate(&self) -> Result<(), String> {
        let Import { library, symbol } = &self.import;
        if let Some(name) = [library, symbol].into_iter().find(|name| name.is_empty() || name.contains('\0')) {
            return Err(format!("{name:?} is not the name of a library or of a symbol"));
        }
        if let Some(padded) = self.iter_buffers().find(|buffer| !buffer.alignments().is_empty()) {
            return Err(format!("{symbol} takes dense buffers, but {} has padded rows", padded.name()));
        }
        if let Some(aliased) =
            self.iter_outputs().find(|output| self.iter_buffers().filter(|other| other == output).count() > 1)
        {
            return Err(format!("{symbol} writes {}, and so may be given it only once", aliased.name()));
        }
        let is_passable = |expr: &Expr| {
            expr.dtype() != DType::Bool && expr.dtype().byte_width() >= 4 && expr.collect_loads().is_empty()
        };
        match self.iter_values().find(|value| !is_passable(value)) {
            Some(value) => Err(format!("{symbol} takes 32- and 64-bit numbers that read no memory, but not {value}")),
            None => Ok(()),
        }
    }
}
