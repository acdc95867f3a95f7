//! An instruction as two functions: the loops that define it, and the form that the code generator emits it for.

use super::{Instruction, InstructionOperation};
use crate::{Axis, AxisKind, Block, Buffer, DType, Expr, Func, Index, Loop, LoopKind, PackedDot, Stmt, Store, Var};

impl Instruction {
    /// What the instruction computes, in basic operations. The interpreter runs it on any host.
    pub fn build_description(&self) -> Func {
        let params = self.declare_params();
        let [left, right, accumulator] = &params;
        let multiply = |left_indices: &[Index], right_indices: &[Index]| {
            left.at(left_indices).cast(accumulator.dtype()) * right.at(right_indices).cast(accumulator.dtype())
        };
        let axes = match self.operation.get_extents()[..] {
            [lanes, _] if self.as_dot() == Some(PackedDot::SaturatingBytes) => vec![("i", lanes), ("k", 2)],
            [lanes, depth] => vec![("i", lanes), ("k", depth)],
            ref extents => ["i", "j", "k"].into_iter().zip(extents.iter().copied()).collect(),
        };
        self.build_accumulation(&params, &axes, LoopKind::Serial, |indices| match self.operation {
            InstructionOperation::DotProduct { dot: dot @ PackedDot::SaturatingBytes, .. } => {
                let [first, second] = [0, 1].map(|offset| [indices[0].clone(), &indices[1] * 2 + offset]);
                dot.saturate_pair(multiply(&first, &first) + multiply(&second, &second))
            }
            InstructionOperation::DotProduct { .. } => multiply(indices, indices),
            InstructionOperation::Matmul { .. } => multiply(&[indices[0].clone(), indices[2].clone()], &indices[1..]),
        })
    }

    /// What `tensorize` substitutes for the description. A matmul keeps its loops, in a block that names the row.
    pub fn build_implementation(&self) -> Func {
        let InstructionOperation::DotProduct { dot, lane_count } = self.operation else {
            return self.build_description();
        };
        let params = self.declare_params();
        self.build_accumulation(&params, &[("i", lane_count.into())], LoopKind::Vectorized, |indices| {
            let pack_lane = |operand: &Buffer| {
                dot.pack_elements(|index| operand.at([indices[0].clone(), index.into()]).cast(DType::I32))
            };
            dot.build_expr(&pack_lane(&params[0]), &pack_lane(&params[1]))
        })
    }

    /// The operands `A` and `B`, and the accumulator `C`.
    fn declare_params(&self) -> [Buffer; 3] {
        let (extents, dtypes) = (self.operation.get_extents(), self.operation.get_dtypes());
        let axes: [&[usize]; 3] = match self.operation {
            InstructionOperation::DotProduct { .. } => [&[0, 1], &[0, 1], &[0]],
            InstructionOperation::Matmul { .. } => [&[0, 2], &[1, 2], &[0, 1]],
        };
        std::array::from_fn(|index| {
            let shape = axes[index].iter().map(|axis| extents[*axis].into()).collect();
            Buffer::new(["A", "B", "C"][index], dtypes[index], shape)
        })
    }

    /// One block that adds a term to `C`, whose indices are the leading `axes`. Any other axis is a reduction axis.
    fn build_accumulation(
        &self,
        params: &[Buffer; 3],
        axes: &[(&str, i64)],
        loop_kind: LoopKind,
        build_term: impl FnOnce(&[Index]) -> Expr,
    ) -> Func {
        let accumulator = &params[2];
        let declare_axis = |(index, (name, extent)): (usize, &(&str, i64))| Axis {
            var: Var::new(name),
            kind: if index < accumulator.rank() { AxisKind::Spatial } else { AxisKind::Reduce },
            extent: (*extent).into(),
            binding: Var::new(name).into(),
        };
        let axes: Vec<Axis> = axes.iter().enumerate().map(declare_axis).collect();
        let mut indices: Vec<Index> = axes.iter().map(|axis| (&axis.var).into()).collect();
        let term = build_term(&indices);
        indices.truncate(accumulator.rank());
        let store = Store { buffer: accumulator.clone(), value: accumulator.at(&indices) + term, indices };
        let block = Stmt::from(Block::new("product", axes.clone(), Vec::new(), vec![store.into()]));
        let wrap_in_loop = |body, axis: &Axis| {
            let serial = Loop::new_serial(axis.binding.get_vars().remove(0), axis.extent.clone(), vec![body]);
            Loop { kind: loop_kind, ..serial }.into()
        };
        let (name, body) = (self.name.into(), vec![axes.iter().rev().fold(block, wrap_in_loop)]);
        Func { name, params: params.to_vec(), sizes: vec![], temps: vec![], annotations: Default::default(), body }
    }
}
