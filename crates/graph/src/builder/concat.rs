//! Concatenation of many parts with dynamic extents.

use tilery_base::host::HostOp;
use tilery_ir::te::Tensor;
use tilery_ops::shape::{self, replace_axis};

use super::{Builder, MAX_EXTENT_COMPLEXITY};
use crate::{Container, Result, Type, Value};

impl Builder {
    /// As [`tilery_ops::concat`]. If the offsets of the parts are long sums, which every proof about the kernel would
    /// have to analyze, a host step copies the parts instead.
    pub fn concat(&self, parts: &[Tensor], axis: i64) -> Result<Tensor> {
        let joined = tilery_ops::concat(self, parts, axis)?;
        let (axis, dtype) = (shape::normalize_axis(axis, joined.rank())?, joined.dtype());
        if joined.shape()[axis].count_atoms() <= MAX_EXTENT_COMPLEXITY {
            return Ok(joined);
        }
        let result = Tensor::placeholder(
            "concat",
            dtype,
            &replace_axis(joined.shape(), axis, self.bind_extent_to_size(&joined.shape()[axis])),
        );
        let sequence =
            Container::new("parts", Type { dtype, rank: Some(joined.rank()), sequence: true, optional: false });
        let sequence = self.add_host_op(
            HostOp::SequenceConstruct,
            parts.iter().cloned().map(Value::from).collect(),
            vec![sequence.into()],
        );
        self.add_host_op(HostOp::ConcatFromSequence { axis, new_axis: false }, sequence, vec![result.clone().into()]);
        Ok(result)
    }
}
