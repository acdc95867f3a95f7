//! The axes along which a contraction is a convolution.

use super::{Contraction, LoopAxis};

/// A row axis and a reduction axis that index the data as `output * stride + tap * dilation`.
#[derive(Clone)]
pub struct StencilAxis {
    pub output: LoopAxis,
    pub tap: LoopAxis,
    pub tap_count: i64,
    pub stride: i64,
    pub dilation: i64,
}

impl StencilAxis {
    /// The stencil along the row axis `output`, if its kernels overlap and it is not both strided and dilated.
    pub fn from_row_axis(contraction: &Contraction, output: &LoopAxis) -> Option<StencilAxis> {
        contraction.domain.reduction_axes.iter().find_map(|tap| {
            let mut indices =
                contraction.data.indices.iter().filter(|x| x.uses_var(&output.var) || x.uses_var(&tap.var));
            let (Some(index), None) = (indices.next(), indices.next()) else { return None };
            let ((stride, offset), tap_count) = (index.decompose_linear(&output.var)?, tap.extent.as_const()?);
            let (stride, dilation) = (stride.as_const()?, offset.decompose_linear(&tap.var)?.0.as_const()?);
            let is_supported = stride == 1 && dilation > 0 || dilation == 1 && (2..tap_count).contains(&stride);
            is_supported.then(|| StencilAxis { output: output.clone(), tap: tap.clone(), tap_count, stride, dilation })
        })
    }
}
