//! The operators that ONNX Runtime's optimizer and quantizer emit, decomposed for the planner to fuse.

mod fused;
mod group_query_attention;
mod quantized;
mod transformer;

use super::Operator;

pub const GROUPS: &[&[Operator]] =
    &[fused::OPERATORS, group_query_attention::OPERATORS, quantized::OPERATORS, transformer::OPERATORS];
