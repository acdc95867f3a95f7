//! A model's declared inputs, outputs and metadata.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::DType;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// The inputs that every call must supply.
    pub inputs: Vec<Declaration>,
    /// The inputs that have a default value.
    pub overridable_inputs: Vec<Declaration>,
    pub outputs: Vec<Declaration>,
    pub metadata: Metadata,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Declaration {
    pub name: String,
    pub kind: Type,
    /// `None` if not even the rank is declared.
    pub shape: Option<Vec<Dimension>>,
}

/// A tensor, a sequence of tensors, or an optional of either.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Type {
    pub dtype: DType,
    /// The rank of the tensor, or of every contained tensor.
    pub rank: Option<usize>,
    pub sequence: bool,
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dimension {
    Fixed(usize),
    Named(String),
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Metadata {
    pub producer_name: String,
    pub graph_name: String,
    pub domain: String,
    pub description: String,
    pub graph_description: String,
    pub version: i64,
    pub custom: BTreeMap<String, String>,
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let optional = if self.optional { "optional " } else { "" };
        write!(f, "{optional}{} {}", self.dtype, if self.sequence { "sequence" } else { "tensor" })
    }
}

impl fmt::Display for Dimension {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Dimension::Fixed(extent) => extent.fmt(f),
            Dimension::Named(name) => name.fmt(f),
            Dimension::Unknown => "?".fmt(f),
        }
    }
}
