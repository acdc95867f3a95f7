use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::te::Definition;
use crate::{DType, Expr, Index, Var};

/// A dense row-major array. Each one created is distinct, whatever its name; they are ordered by creation.
#[derive(Clone)]
pub struct Buffer(Arc<Declaration>);

struct Declaration {
    /// Gives the buffer its name and identity.
    id: Var,
    dtype: DType,
    shape: Vec<Index>,
    scope: Scope,
    alignments: Vec<StrideAlignment>,
    /// Only the buffer of a tensor expression has one. No buffer of a `Func` does.
    definition: Option<Definition>,
}

/// The GPU memory scope of a buffer. On a CPU all scopes are equivalent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Scope {
    #[default]
    Global,
    Shared,
    Local,
    /// Distributed over the lanes of a warp, as an operand of a matrix instruction: `[.., M or N, K]`.
    Fragment,
    /// Distributed over the lanes of a warp, as the accumulator of a matrix instruction.
    Accumulator,
}

/// Requires that the stride of `axis`, in elements, be `offset` more than a multiple of `factor`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StrideAlignment {
    pub axis: usize,
    pub factor: i64,
    pub offset: i64,
}

impl Buffer {
    pub fn new(name: &str, dtype: DType, shape: Vec<Index>) -> Buffer {
        Buffer::with_storage(name, dtype, shape, Scope::Global, Vec::new())
    }

    pub fn with_storage(
        name: &str,
        dtype: DType,
        shape: Vec<Index>,
        scope: Scope,
        alignments: Vec<StrideAlignment>,
    ) -> Buffer {
        Buffer(Arc::new(Declaration { id: Var::new(name), dtype, shape, scope, alignments, definition: None }))
    }

    pub(crate) fn with_definition(name: &str, dtype: DType, shape: Vec<Index>, definition: Definition) -> Buffer {
        let (id, definition) = (Var::new(name), Some(definition));
        Buffer(Arc::new(Declaration { id, dtype, shape, scope: Scope::Global, alignments: Vec::new(), definition }))
    }

    pub fn name(&self) -> &str {
        self.0.id.name()
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn shape(&self) -> &[Index] {
        &self.0.shape
    }

    pub fn rank(&self) -> usize {
        self.0.shape.len()
    }

    pub fn count_elements(&self) -> Index {
        self.shape().iter().product()
    }

    pub fn scope(&self) -> Scope {
        self.0.scope
    }

    pub fn alignments(&self) -> &[StrideAlignment] {
        &self.0.alignments
    }

    pub(crate) fn definition(&self) -> Option<&Definition> {
        self.0.definition.as_ref()
    }

    /// Reads one element.
    pub fn at(&self, indices: impl IntoIterator<Item = impl Into<Index>>) -> Expr {
        Expr::new_load(self.clone(), indices.into_iter().map(Into::into).collect())
    }
}

impl PartialEq for Buffer {
    fn eq(&self, other: &Buffer) -> bool {
        self.0.id == other.0.id
    }
}

impl Eq for Buffer {}

impl Ord for Buffer {
    fn cmp(&self, other: &Buffer) -> std::cmp::Ordering {
        self.0.id.cmp(&other.0.id)
    }
}

impl PartialOrd for Buffer {
    fn partial_cmp(&self, other: &Buffer) -> Option<std::cmp::Ordering> {
        Some(self.cmp(other))
    }
}

impl Hash for Buffer {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.id.hash(state);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{:?}", self.name(), self.dtype(), self.shape())
    }
}
