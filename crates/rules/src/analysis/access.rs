//! The memory access pattern of one load.

use tilery_ir::te::Tensor;
use tilery_ir::{Buffer, Constraints, Expr, ExprKind, Index, Var};

use crate::cost::{estimate_element_count, estimate_extent, evaluate_at_estimate};

#[derive(Clone)]
pub struct Access {
    pub buffer: Buffer,
    pub indices: Vec<Index>,
    /// The flat offset. A data-dependent index is assumed to grow with the axes that its data depends on.
    pub offset: Index,
}

impl Access {
    /// One for each of [`Expr::collect_loads`].
    pub fn collect_loads(expr: &Expr) -> Vec<Access> {
        let mut proxies: Vec<(Var, Index)> = Vec::new();
        expr.walk(&mut |node| {
            if let ExprKind::Checked(index, _) = node.kind() {
                let mut vars = Vec::new();
                index.value.for_each_index(&mut |index| index.collect_vars(&mut vars));
                proxies.push((index.var.clone(), vars.iter().filter(|var| !var.is_size()).sum()));
            }
        });
        let analyze_load = |(buffer, indices): (&Buffer, &[Index])| {
            let offset = Constraints::default().simplify_index(&Index::flatten(indices, buffer.shape()));
            let offset = proxies.iter().fold(offset, |offset, (var, proxy)| offset.replace_var(var, proxy));
            Access { buffer: buffer.clone(), indices: indices.to_vec(), offset }
        };
        expr.collect_loads().into_iter().map(analyze_load).collect()
    }

    pub fn to_expr(&self) -> Expr {
        self.buffer.at(&self.indices)
    }

    /// The mean distance, in elements, between the accesses at consecutive values of `var`.
    pub fn estimate_stride(&self, var: &Var, extent: &Index) -> f64 {
        let last_index = (estimate_extent(extent) - 1).max(1);
        let [first, last] = [0, last_index].map(|index| evaluate_at_estimate(&self.offset, var, index));
        first.zip(last).map_or(f64::MAX, |(first, last)| last.abs_diff(first) as f64 / last_index as f64)
    }

    /// `None` unless the offset is linear in `var`.
    pub fn get_stride(&self, var: &Var) -> Option<Index> {
        Some(self.offset.decompose_linear(var)?.0)
    }

    pub fn is_contiguous(&self, var: &Var) -> bool {
        self.get_stride(var).is_some_and(|stride| stride.is_const(1))
    }

    /// Only for a load in a tensor expression.
    pub fn is_constant(&self) -> bool {
        Tensor::from_buffer(&self.buffer).is_constant()
    }

    pub fn estimate_buffer_bytes(&self) -> f64 {
        estimate_element_count(self.buffer.shape()) * self.buffer.dtype().byte_width() as f64
    }

    /// Orders the loads of a stage by how many of `vars` they depend on, and then by the size of their buffers.
    pub fn rank_importance<'a>(&self, vars: impl Iterator<Item = &'a Var>) -> (usize, u64) {
        (vars.filter(|var| self.offset.uses_var(var)).count(), self.estimate_buffer_bytes() as u64)
    }
}
