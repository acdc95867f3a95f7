//! Each tensor operator, defined once as a naive tensor expression in small stages. The planner chooses fusion and
//! layout.
//!
//! Operators validate their operands and return an [`Error`]; an expression that they return never reads out of bounds.
//! Those that compare symbolic sizes take a [`SizeAnalyzer`]: pass [`StrictAnalyzer`] unless you check assumptions
//! yourself. A negative axis counts from the end. The 16-bit floats accumulate in float32.

mod activation;
mod broadcast;
mod conv;
mod einsum;
mod elementwise;
mod error;
mod fourier;
mod gather;
mod layout;
pub mod math;
mod matmul;
mod movement;
mod normalize;
mod pad;
mod pool;
mod quantize;
mod reduce;
mod resize;
mod sample;
mod scatter;
pub mod shape;
mod sizes;
mod slice;
mod stencil;
pub mod vendor;
pub mod winograd;
pub mod winograd_guard;

pub use activation::{Dropout, dropout, leaky_relu, prelu, relu, relu6};
pub use broadcast::{broadcast_shape, broadcast_to, expand, expand_along_axis, zip, zip_all};
pub use conv::{col2im, conv, conv_transpose, depthwise_conv};
pub use einsum::einsum;
pub use elementwise::{
    binary, cast, cast_to_accumulator, compare, float_map, full, literal, load_scalar, map, power, select, unary,
};
pub use error::{Error, Result};
pub use fourier::{DftOptions, dft, dft_with_row_transform, has_small_factors};
pub use gather::{gather, gather_elements, gather_nd};
pub use layout::{apply_in_layout, layout_transform};
pub use matmul::{Gemm, gemm, matmul, matmul_packed, mul, pack_matmul_operand};
pub use movement::{
    BlockOrder, concat, depth_to_space, flatten, move_axis, reshape, reverse, space_to_depth, split, squeeze, stack,
    tile, transpose, unsqueeze,
};
pub use normalize::{
    Moments, batch_norm, compute_moments, compute_uncentered_moments, local_response_norm, log_softmax, masked_softmax,
    rms_norm, softmax, softmax_with_sink, standardize,
};
pub use pad::{PadMode, pad};
pub use pool::{Pooling, adaptive_pool, global_pool, max_pool_indices, pool, pool_windows};
pub use quantize::{Quantization, compute_dynamic_quantization};
pub use reduce::{Extremum, arg_extreme, cumulative, log_sum_exp, mean, reduce};
pub use resize::{AxisScale, CoordinateTransform, Interpolation, Resize, Rounding, resize};
pub use sample::{Border, Deformation, Filter, Sampler, deformable_conv, grid_sample};
pub use scatter::{scatter_add, scatter_assign, scatter_elements, scatter_nd};
pub use sizes::{SizeAnalyzer, StrictAnalyzer};
pub use slice::{Slice, slice, slice_assign};
pub use stencil::{Padding, StencilAxis, StencilOptions, TransposedExtents, get_spatial_extents};
