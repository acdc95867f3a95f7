//! What an algorithm records about each stage that it creates, for fusion and scheduling to read.
//!
//! A descriptor never changes the value of a stage. It names an operand by a [`LoadIndex`], so it stays valid when
//! the loads are redirected to other buffers.

use crate::DType;

/// An index into [`crate::Expr::collect_loads`] of the stage's expression. The accumulator of a reduction is not counted.
pub type LoadIndex = usize;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Descriptor {
    /// An elementwise stage, a scan or a scatter, or a stage for which no algorithm has been selected yet.
    #[default]
    Generic,
    Reduction(Vectorization),
    Gemm(Gemm),
    Transform(Transform),
    BlockGemm(BlockGemm),
    /// An operand of a [`BlockGemm`] in shared memory: `[batch.., tile, K step]`, then the two axes of one tile.
    SharedTile {
        is_k_innermost: bool,
    },
    /// A `SharedTile` in the registers of a warp, as tensor cores take it.
    Fragment,
}

/// What the vector lanes, or the lanes of a warp, hold in a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Vectorization {
    /// Several elements of one output's reduction.
    InnerAxis,
    /// One element each of several outputs.
    OuterAxis,
    /// As `OuterAxis`, where the last reduction axis is a stencil along the last spatial axis but one.
    Stencil,
}

/// A register-tiled GEMM on a CPU, with the spatial axes `[batch.., row, column]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gemm {
    /// The operand that is broadcast to all lanes.
    pub data: LoadIndex,
    /// The operand that vectors run along, in panels as wide as `tile`.
    pub weights: LoadIndex,
    pub weight_format: WeightFormat,
    pub tile: RegisterTile,
    /// Whether the stage that produces `data` is computed in the same kernel, one block of rows at a time.
    pub has_prologue: bool,
    /// Whether both operands come at run time, so that it may be either GEMM of a fused attention.
    pub is_attention_candidate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WeightFormat {
    /// An existing tensor whose rows are one panel wide.
    InPlace,
    /// Panels that a stage packs: at compile time if they are constant, and otherwise in the GEMM's kernel.
    Packed,
    /// Constant panels of low-bit quantized values in 32-bit words, which are dequantized in registers.
    LowBit,
    /// Float panels that the GEMM's kernel dequantizes from `LowBit` ones in every run.
    Dequantized,
}

/// The block of accumulators that stays in vector registers during a reduction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RegisterTile {
    pub row_count: i64,
    /// In each row.
    pub vector_count: i64,
    pub lane_count: i64,
}

/// A small linear transform, such as Winograd's: an index selects one of several expressions, each of which combines
/// the elements of `operand` at constant indices along `operand_axis`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Transform {
    pub operand: LoadIndex,
    pub operand_axis: usize,
    /// The last axis, which is vectorized, has none.
    pub selectors: Vec<Selector>,
}

/// `index / step % size` along `axis` selects an expression.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Selector {
    pub axis: usize,
    pub step: i64,
    pub size: i64,
    /// Whether the expressions are those of the transform that produces the operand.
    pub is_inherited: bool,
}

/// A GEMM on a GPU over whole, zero-padded tiles. Its spatial axes are `[batch.., row tile, column tile, row, column]`
/// and its reduction axes `[K step, K within the step]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockGemm {
    pub tile: BlockTile,
    pub batch_rank: usize,
    /// That of the rows, then that of the columns.
    pub operands: [BlockOperand; 2],
    /// As for a [`Gemm`]. It also requires that K is not split among thread blocks.
    pub is_attention_candidate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockOperand {
    pub load: LoadIndex,
    pub is_k_innermost: bool,
}

/// The part of a GEMM that one thread block computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BlockTile {
    pub row_count: i64,
    pub column_count: i64,
    /// The extent of one K step.
    pub k_extent: i64,
    /// The warps along the rows and along the columns.
    pub warp_grid: [i64; 2],
    /// The most K steps whose operands are in shared memory at once.
    pub pipeline_depth: i64,
    pub operand_dtype: DType,
    pub uses_tensor_cores: bool,
}

impl Descriptor {
    /// The operands whose producers are steps of the same algorithm, and so belong in the same kernel.
    pub fn list_fused_operands(&self) -> Vec<LoadIndex> {
        match self {
            Descriptor::Generic | Descriptor::Reduction(_) | Descriptor::SharedTile { .. } => Vec::new(),
            Descriptor::Gemm(gemm) => {
                let makes_panels = matches!(gemm.weight_format, WeightFormat::Packed | WeightFormat::Dequantized);
                gemm.has_prologue.then_some(gemm.data).into_iter().chain(makes_panels.then_some(gemm.weights)).collect()
            }
            Descriptor::Transform(transform) => vec![transform.operand],
            Descriptor::BlockGemm(gemm) => gemm.operands.map(|operand| operand.load).into(),
            Descriptor::Fragment => vec![0],
        }
    }

    /// The operand that is computed in every run even if it is constant, because its source is smaller.
    pub fn get_recomputed_operand(&self) -> Option<LoadIndex> {
        self.as_gemm().filter(|gemm| gemm.weight_format == WeightFormat::Dequantized).map(|gemm| gemm.weights)
    }

    pub fn is_attention_candidate(&self) -> bool {
        match self {
            Descriptor::Gemm(gemm) => gemm.is_attention_candidate,
            Descriptor::BlockGemm(gemm) => gemm.is_attention_candidate,
            _ => false,
        }
    }

    pub fn as_gemm(&self) -> Option<&Gemm> {
        if let Descriptor::Gemm(gemm) = self { Some(gemm) } else { None }
    }

    pub fn as_block_gemm(&self) -> Option<&BlockGemm> {
        if let Descriptor::BlockGemm(gemm) = self { Some(gemm) } else { None }
    }

    pub fn as_transform(&self) -> Option<&Transform> {
        if let Descriptor::Transform(transform) = self { Some(transform) } else { None }
    }
}

impl RegisterTile {
    pub fn get_column_count(&self) -> i64 {
        self.vector_count * self.lane_count
    }
}

impl BlockTile {
    pub fn get_warp_count(&self) -> i64 {
        self.warp_grid[0] * self.warp_grid[1]
    }
}
