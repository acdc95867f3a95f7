//! Matmuls and dense convolutions: sums of products in which each operand is reused along the other's axes.

use tilery_ir::te::{Reducer, Tensor};
use tilery_ir::{BinaryOp, DType};

use super::{Access, Domain, LoopAxis};
use crate::cost::estimate_element_count;
use crate::cost::graph::{MIN_BATCHED_COLUMNS, MIN_ROWS_TO_PACK};

/// `output[batch, row, column]` sums `data[batch, row, k] * weights[batch, k, column]`. Vectors run along columns.
pub struct Contraction {
    /// Its spatial axes are those below, the columns last. Its reduction axes are K.
    pub domain: Domain,
    pub batch_axes: Vec<LoopAxis>,
    pub row_axes: Vec<LoopAxis>,
    pub column_axes: Vec<LoopAxis>,
    pub data: Access,
    pub weights: Access,
}

/// For the passes before algorithm selection. Those after it read the stage's descriptor.
pub fn is_contraction(stage: &Tensor) -> bool {
    Domain::from_stage(stage).is_some_and(|domain| assign_operand_roles(&domain).is_some())
}

/// The data and the weights.
fn assign_operand_roles(domain: &Domain) -> Option<[Access; 2]> {
    let operands = domain.body.as_binary(BinaryOp::Mul).filter(|_| domain.reducer == Some(Reducer::Sum))?;
    let are_loads = operands.iter().all(|operand| operand.as_load().is_some());
    let [a, b]: [Access; 2] = Access::collect_loads(&domain.body).try_into().ok().filter(|_| are_loads)?;
    let count_exclusive_iterations = |operand: &Access, other: &Access| {
        let axes =
            domain.spatial_axes.iter().filter(|x| operand.offset.uses_var(&x.var) && !other.offset.uses_var(&x.var));
        estimate_element_count(axes.map(|axis| &axis.extent))
    };
    let is_batched =
        domain.spatial_axes.iter().any(|axis| a.offset.uses_var(&axis.var) && b.offset.uses_var(&axis.var));
    let is_profitable = |[data, weights]: &[Access; 2]| {
        let row_count = count_exclusive_iterations(data, weights);
        (weights.is_constant() || !data.is_constant() && row_count >= MIN_ROWS_TO_PACK)
            && count_exclusive_iterations(weights, data) >= if is_batched { MIN_BATCHED_COLUMNS } else { 2.0 }
    };
    let uses_last_axis = |load: &Access| domain.spatial_axes.last().is_some_and(|axis| load.offset.uses_var(&axis.var));
    let assignments = [[a.clone(), b.clone()], [b, a]];
    assignments.into_iter().filter(is_profitable).max_by_key(|[_, weights]| uses_last_axis(weights))
}

impl Contraction {
    pub fn from_domain(domain: &Domain) -> Option<Contraction> {
        let [data, _] = assign_operand_roles(domain)?;
        let is_data_first = domain.body.as_binary(BinaryOp::Mul)?[0] == data.to_expr();
        let mut domain = domain.clone();
        domain.order_by_main_load(&|load| load.buffer == data.buffer);
        let [a, b]: [Access; 2] = Access::collect_loads(&domain.body).try_into().ok()?;
        let [data, weights] = if is_data_first { [a, b] } else { [b, a] };
        let (weight_axes, row_axes): (Vec<LoopAxis>, Vec<LoopAxis>) =
            domain.spatial_axes.iter().cloned().partition(|axis| weights.offset.uses_var(&axis.var));
        let (batch_axes, column_axes): (Vec<LoopAxis>, Vec<LoopAxis>) =
            weight_axes.into_iter().partition(|axis| data.offset.uses_var(&axis.var));
        // The groups of a convolution stay inside its rows, where the data has them.
        let estimate_stride = |axis: &LoopAxis| data.estimate_stride(&axis.var, &axis.extent);
        let is_inner = |group: &LoopAxis| row_axes.iter().all(|row| estimate_stride(group) < estimate_stride(row));
        domain.spatial_axes = match weights.is_constant() && batch_axes.iter().all(is_inner) {
            true => [&row_axes[..], &batch_axes, &column_axes].concat(),
            false => [&batch_axes[..], &row_axes, &column_axes].concat(),
        };
        domain.body = data.to_expr() * weights.to_expr();
        Some(Contraction { domain, batch_axes, row_axes, column_axes, data, weights })
    }

    /// Makes the innermost K loop as long as the data's layout allows.
    pub fn fuse_reduction_axes(&mut self) {
        self.domain.fuse_reduction_axes(&|load| load.buffer == self.data.buffer);
        if let Ok([data, weights]) = <[Access; 2]>::try_from(Access::collect_loads(&self.domain.body)) {
            (self.data, self.weights) = (data, weights);
        }
    }

    pub fn get_dtype(&self) -> DType {
        self.domain.body.dtype()
    }
}
