//! The irregular operators, which run as Rust code in the runtime and not as generated kernels.
//!
//! Their operands are tensors, sequences of tensors, or absent. A non-empty optional is represented by its value.

use serde::{Deserialize, Serialize};

use crate::DType;

/// Each variant lists its inputs, then its outputs. Counts, indices and shapes are int64.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum HostOp {
    /// `x` → the indices of its true elements, as `[rank, count]`.
    NonZero,
    /// `x`, scalar `k` → the `k` largest or smallest values along `axis`, sorted, and their indices. The sort is
    /// stable, and NaN is greater than every number.
    TopK { axis: usize, largest: bool },
    /// `x` → its distinct slices along `axis`, the first index of each, the inverse indices, and the counts.
    Unique { axis: usize, sorted: bool },
    /// Float32 boxes `[batch, box, 4]` and scores `[batch, class, box]`, then as scalars the maximum box count per
    /// class, the IoU threshold and the score threshold (NaN for none) → rows of batch, class and box.
    NonMaxSuppression { centered: bool },
    /// Float64 `[..., n, n]` → the determinants.
    Determinant,
    /// A shape → float32 or float64 samples. With a seed, each run of the model draws the same ones.
    Random { distribution: Distribution, dtype: DType, seed: Option<u32> },
    /// Any number of tensors → a sequence.
    SequenceConstruct,
    /// A sequence, a tensor and an optional index (default: the end) → a sequence. Negative indices count from the end.
    SequenceInsert,
    /// A sequence and an index → a sequence.
    SequenceErase,
    /// A sequence and an index → a tensor.
    SequenceAt,
    /// A sequence → its length.
    SequenceLength,
    /// `x`, and one length for all parts or a list of lengths → a sequence of parts.
    SplitToSequence { axis: usize, keep_axis: bool },
    /// A sequence → its tensors concatenated along `axis`, or stacked on a new one.
    ConcatFromSequence { axis: usize, new_axis: bool },
    /// Zero or one value → an optional.
    Optional,
    /// An optional → a boolean scalar.
    OptionalHasElement,
    /// An optional → its value.
    OptionalGetElement,
    /// Past and new entries → their concatenation along `axis`, and a backing tensor that has it as a prefix along that
    /// axis. Kernels read the backing tensor, so that the first output can have spare capacity.
    Append { axis: usize },
    /// Float64 `[row, length, 2]` → each row's discrete Fourier transform, not divided by `length`.
    Dft { inverse: bool },
    /// Float32 `x` `[batch, channel, height, width]`, regions `[region, 4]` and their batch indices → the pooled bins.
    RoiAlign(RoiAlign),
    /// `x` and a vector → the slices along `axis` at which the vector is true.
    Compress { axis: usize },
}

impl HostOp {
    /// The name of the variant.
    pub fn get_name(&self) -> String {
        format!("{self:?}").chars().take_while(char::is_ascii_alphanumeric).collect()
    }
}

/// The attributes of ONNX's operator.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RoiAlign {
    /// The output's height and width.
    pub bin_counts: [usize; 2],
    /// The samples in a bin along each axis, or zero for one in each pixel.
    pub sampling_ratio: usize,
    /// The bits of a float32.
    pub spatial_scale_bits: u32,
    pub is_half_pixel: bool,
    pub takes_max: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Distribution {
    /// Over `[0, 1)`.
    Uniform,
    /// With mean zero and variance one.
    Normal,
}
