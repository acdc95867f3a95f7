//! Winograd's algorithm on a GPU: a kernel for each transform, and a batched GEMM between them.

use tilery_base::Target;
use tilery_ir::Index;
use tilery_ir::te::{Reducer, Tensor};
use tilery_ops::shape::replace_axis;
use tilery_ops::winograd::Correlation;
use tilery_ops::winograd_guard::LayoutRule;

use crate::{Knobs, lower_stage};

/// `None` if the GEMM's output gets another layout than the output transform takes.
pub fn build_winograd(correlation: &Correlation, target: &Target, lower_guard_stage: &LayoutRule) -> Option<Tensor> {
    let (rank, pixels, weights) =
        (correlation.axes.len(), correlation.transform_inputs(), correlation.transform_weights(1));
    let shape = replace_axis(pixels.shape(), rank + 1, &correlation.filters);
    let k_extents = std::slice::from_ref(&correlation.channels);
    let gemm = Tensor::reduce("sums", &shape, Reducer::Sum, k_extents, |indices, channel| {
        pixels.at([&indices[..=rank], channel].concat())
            * weights.at([&indices[rank + 1..], &indices[..rank], channel, &[Index::ZERO]].concat())
    });
    let gemm_output = lower_stage(&gemm, &[], target, &Knobs::default()).stored;
    (gemm_output.shape() == shape).then(|| correlation.transform_outputs(gemm_output, lower_guard_stage))
}
