//! What a variant of a model may be specialized for.

use std::collections::BTreeMap;

use tilery_ir::DType;

/// A model becomes one or more graphs, its variants. The first is built with no sample call. When none of them accepts
/// a call (see [`Graph`](crate::Graph)), another is built for it, which accepts that call and as many others as
/// possible. If it cannot be built, the call is invalid, and the error says why.
#[derive(Clone, Debug, Default)]
pub struct Specialization<'a> {
    /// The static shapes of these inputs.
    pub shapes: BTreeMap<String, Vec<usize>>,
    pub call: Option<Call<'a>>,
    /// Disables speculation on data-dependent sizes. Set after such a speculation has failed.
    pub disable_speculation: bool,
    /// Kernels work in host memory, so a host step costs no transfer: one can extend a key-value cache, for example.
    pub targets_cpu: bool,
}

/// The arguments of one call, by name.
pub type Call<'a> = BTreeMap<String, Argument<'a>>;

#[derive(Clone, Debug)]
pub enum Argument<'a> {
    /// `data` is little-endian and row-major.
    Tensor {
        dtype: DType,
        shape: Vec<usize>,
        data: &'a [u8],
    },
    Sequence(Vec<Argument<'a>>),
    Absent,
}
