//! Dispatches unbatched GEMMs of two run-time operands on their dynamic dimensions, which may turn out to be extreme.
//!
//! Packing is wasted on a single row or column, a wide register tile on a few columns, and a very long K neither fits
//! the cache nor divides among threads. Each such case becomes a branch whose shapes say what it is.

use tilery_ir::te::{Compute, Range, Reducer, Tensor, sort_topologically};
use tilery_ir::{Cond, DType, Expr, Index, Var};

use super::{apply_to_all_graphs, rewrite_tensors};
use crate::{Action, Graph, HostStep, Value};

/// The K of one split-K slice, whose packed panel stays in the second-level cache.
const SLICE_LENGTH: i64 = 1024;
/// A wide GEMM with fewer slices is not split.
const MIN_SLICE_COUNT: i64 = 8;
/// With both M and N above this, the partial results would take more than a quarter of an operand's memory.
const MAX_SPLIT_K_OUTPUT_EXTENT: i64 = SLICE_LENGTH / 4;
/// The columns of a narrow GEMM: one cache line of float32.
const NARROW_COLUMN_COUNT: i64 = 16;
/// Packing a smaller operand costs less than the fusion that a branch prevents.
const MIN_DISPATCHED_ELEMENTS: i64 = 1 << 16;

#[derive(Clone, Copy)]
enum Case {
    OneRow,
    OneColumn,
    NarrowWithLongK,
    Narrow,
    LongK,
}

pub fn dispatch_dynamic_gemms(graph: &mut Graph) {
    apply_to_all_graphs(graph, |graph| rewrite_tensors(graph, |_, stage, steps| dispatch_stage(stage, steps)));
}

/// One operand, as a function of its own result axes and of K.
#[derive(Clone)]
struct Operand {
    tensor: Tensor,
    indices: Vec<Index>,
    axes: Vec<Range>,
    k: Var,
}

#[derive(Clone)]
struct Gemm {
    operands: [Operand; 2],
    k: Index,
    stage: Tensor,
}

fn dispatch_stage(stage: &Tensor, steps: &mut Vec<HostStep>) -> Option<Tensor> {
    let gemm = Gemm::from_stage(stage)?;
    let cases = gemm.list_cases();
    if cases.is_empty() {
        return None;
    }
    let is_special = Cond::any(cases.iter().map(|(_, cond)| cond.clone()));
    let result =
        gemm.build_branch_step(is_special, steps, &|gemm, steps| gemm.build_cases(&cases, steps), &|gemm, _| {
            gemm.build_matmul(&gemm.get_shape())
        });
    let axes = &stage.as_compute()?.axes;
    Some(Tensor::compute("view", stage.shape(), |indices| {
        let bind = |var: &Var| Some(indices[axes.iter().position(|axis| axis == var)?].clone());
        result.at(gemm.operands.each_ref().map(|operand| {
            let axis_indices: Vec<Index> = operand.axes.iter().map(|axis| (&axis.var).into()).collect();
            Index::flatten(&axis_indices, &operand.get_extents()).substitute(&bind)
        }))
    }))
}

impl Operand {
    fn get_extents(&self) -> Vec<Index> {
        self.axes.iter().map(|axis| axis.extent.clone()).collect()
    }

    /// The element at a flat `index` of its axes.
    fn load_element(&self, index: &Index, k: &Index) -> Expr {
        let axis_indices = index.unflatten(&self.get_extents());
        self.tensor.at(&self.indices).substitute(&|var| match self.axes.iter().position(|axis| axis.var == *var) {
            Some(axis) => Some(axis_indices[axis].clone()),
            None => (*var == self.k).then(|| k.clone()),
        })
    }
}

type BranchBuilder<'a> = dyn Fn(&Gemm, &mut Vec<HostStep>) -> Tensor + 'a;

impl Gemm {
    fn from_stage(stage: &Tensor) -> Option<Gemm> {
        let Compute { axes, reduction: Some(reduction), body } = stage.as_compute()? else { return None };
        let ([k], Reducer::Sum, DType::F32 | DType::F64) = (&reduction.axes[..], &reduction.reducer, stage.dtype())
        else {
            return None;
        };
        let operands = body.as_multiplication()?.map(|load| {
            let read_through_view = |load: &Expr| {
                let (view, indices) = load.as_load()?;
                Tensor::from_buffer(view).inline_element(indices).filter(|source| source.as_load().is_some())
            };
            let load = std::iter::successors(Some(load.clone()), read_through_view).last()?;
            let (tensor, indices) = load.as_load().filter(|(tensor, _)| !Tensor::from_buffer(tensor).is_constant())?;
            let used_axes = axes.iter().zip(stage.shape()).filter(|(axis, _)| load.uses_var(axis));
            let axes = used_axes.map(|(var, extent)| Range { var: var.clone(), extent: extent.clone() }).collect();
            Some(Operand { tensor: Tensor::from_buffer(tensor), indices: indices.to_vec(), axes, k: k.var.clone() })
        });
        let [Some(a), Some(b)] = operands else { return None };
        let is_batched =
            a.axes.iter().any(|axis| !axis.extent.is_const(1) && b.axes.iter().any(|other| other.var == axis.var));
        let gemm = Gemm { operands: [a, b], k: k.extent.clone(), stage: stage.clone() };
        let [m, n] = gemm.get_shape();
        // The GEMMs of attention share their sequence length, and must stay fusable.
        let is_attention = m.has_var_where(&mut |size| n.uses_var(size) || gemm.k.uses_var(size));
        // A matrix-vector product is not packed in any case.
        let is_gemv = m.is_const(1) || n.is_const(1);
        (!is_batched && !is_attention && !is_gemv).then_some(gemm)
    }

    fn get_shape(&self) -> [Index; 2] {
        self.operands.each_ref().map(|operand| operand.get_extents().iter().product())
    }

    /// The profitable cases, in the order in which their conditions are tested.
    fn list_cases(&self) -> Vec<(Case, Cond)> {
        let ([m, n], k) = (self.get_shape(), &self.k);
        let is_dynamic = |extent: &Index| extent.as_const().is_none();
        let is_large =
            |output_extent: &Index| (output_extent * k).as_const().is_none_or(|count| count >= MIN_DISPATCHED_ELEMENTS);
        let is_long = (k / SLICE_LENGTH).greater_than(MIN_SLICE_COUNT - 1)
            & m.clamp_max(&n).less_equal(MAX_SPLIT_K_OUTPUT_EXTENT);
        let is_narrow = n.less_equal(NARROW_COLUMN_COUNT);
        let cases = [
            (is_dynamic(&m) && is_large(&n), Case::OneRow, m.equals(1)),
            (is_dynamic(&n) && is_large(&m), Case::OneColumn, n.equals(1)),
            (is_dynamic(&n) && is_dynamic(k), Case::NarrowWithLongK, is_narrow.clone() & is_long.clone()),
            (is_dynamic(&n) && is_large(&m), Case::Narrow, is_narrow),
            (is_dynamic(k), Case::LongK, is_long),
        ];
        let is_possible = |cond: &Cond| *cond != Cond::FALSE;
        cases
            .into_iter()
            .filter(|(is_profitable, _, cond)| *is_profitable && is_possible(cond))
            .map(|(_, case, cond)| (case, cond))
            .collect()
    }

    /// The result of an `If` step, whose branches get this GEMM over their own inputs.
    fn build_branch_step(
        &self,
        cond: Cond,
        steps: &mut Vec<HostStep>,
        then: &BranchBuilder,
        otherwise: &BranchBuilder,
    ) -> Tensor {
        let [then, otherwise] = [then, otherwise].map(|build_branch| {
            let (mut gemm, mut steps) = (self.clone(), Vec::new());
            for Operand { tensor, .. } in &mut gemm.operands {
                *tensor = Tensor::placeholder(tensor.name(), tensor.dtype(), tensor.shape());
            }
            let result = build_branch(&gemm, &mut steps);
            for stage in sort_topologically(std::slice::from_ref(&result), |_| false) {
                stage.set_origins(self.stage.origins().to_vec());
            }
            Box::new(Graph { steps, ..Graph::from_tensors(&gemm.operands.map(|operand| operand.tensor), &[result]) })
        });
        let result = Tensor::placeholder(self.stage.name(), self.stage.dtype(), &self.get_shape());
        let operands = self.operands.iter().map(|operand| operand.tensor.clone());
        steps.push(HostStep {
            origin: self.stage.origins().first().cloned().unwrap_or_else(|| self.stage.name().into()),
            action: Action::If { then, otherwise },
            inputs: [Tensor::compute("case", &[], |_| cond.into())]
                .into_iter()
                .chain(operands)
                .map(Value::from)
                .collect(),
            outputs: vec![result.clone().into()],
        });
        result
    }

    /// One of `cases` holds. Each specializes the result's shape, from which the rules select the kernel.
    fn build_cases(&self, cases: &[(Case, Cond)], steps: &mut Vec<HostStep>) -> Tensor {
        let [m, n] = self.get_shape();
        match cases {
            [(Case::OneRow, _)] => self.build_matmul(&[Index::ONE, n]),
            [(Case::OneColumn, _)] => self.build_matmul(&[m, Index::ONE]),
            [(Case::NarrowWithLongK, _)] => self.build_split_k_matmul(&n.clamp_max(NARROW_COLUMN_COUNT)),
            [(Case::Narrow, _)] => self.build_matmul(&[m, n.clamp_max(NARROW_COLUMN_COUNT)]),
            [(Case::LongK, _)] => self.build_split_k_matmul(&n),
            _ => {
                let (first, rest) = cases.split_at(1);
                let build_first: &BranchBuilder = &|gemm, steps| gemm.build_cases(first, steps);
                self.build_branch_step(first[0].1.clone(), steps, build_first, &|gemm, steps| {
                    gemm.build_cases(rest, steps)
                })
            }
        }
    }

    /// The first rows and columns of the result.
    fn build_matmul(&self, shape: &[Index; 2]) -> Tensor {
        let [a, b] = [0, 1].map(|operand_index| {
            self.slice_operand(operand_index, &[Index::ONE, shape[operand_index].clone(), self.k.clone()], &Index::ZERO)
        });
        Tensor::reduce("matmul", shape, Reducer::Sum, std::slice::from_ref(&self.k), |indices, k| {
            a.at([&Index::ZERO, &indices[0], &k[0]]) * b.at([&Index::ZERO, &indices[1], &k[0]])
        })
    }

    /// `[slice, row or column, k]` of one operand from `first_k` on.
    fn slice_operand(&self, operand_index: usize, shape: &[Index; 3], first_k: &Index) -> Tensor {
        let (operand, extent) = (&self.operands[operand_index], &self.get_shape()[operand_index]);
        Tensor::compute("operand", shape, |indices| {
            let load = |index: &Index| operand.load_element(index, &(first_k + &indices[0] * &shape[2] + &indices[2]));
            if !shape[1].is_const(1) {
                return load(&indices[1]);
            }
            // The branch is taken only if the row exists, which its kernels cannot know.
            Expr::if_then_else(indices[1].less_than(extent), load(&indices[1]), load(&Index::ZERO).make_const(0.0))
        })
    }

    /// `column_count` columns of the result, as a batch of GEMMs over whole slices of K and one over the rest.
    fn build_split_k_matmul(&self, column_count: &Index) -> Tensor {
        let shape = [self.get_shape()[0].clone(), column_count.clone()];
        let multiply_slices = |slice_count: &Index, length: Index, first_k: Index| {
            let [a, b] = [0, 1].map(|operand_index| {
                self.slice_operand(
                    operand_index,
                    &[slice_count.clone(), shape[operand_index].clone(), length.clone()],
                    &first_k,
                )
            });
            let batch_shape = [std::slice::from_ref(slice_count), &shape].concat();
            Tensor::reduce("matmul", &batch_shape, Reducer::Sum, &[length], |indices, k| {
                a.at([&indices[0], &indices[1], &k[0]]) * b.at([&indices[0], &indices[2], &k[0]])
            })
        };
        let slice_count = &self.k / SLICE_LENGTH;
        let partials = multiply_slices(&slice_count, SLICE_LENGTH.into(), Index::ZERO);
        let rest = multiply_slices(&Index::ONE, &self.k % SLICE_LENGTH, &slice_count * SLICE_LENGTH);
        Tensor::reduce("total", &shape, Reducer::Sum, &[&slice_count + 1], |indices, slice| {
            let last = rest.at([&[Index::ZERO], indices].concat());
            Expr::if_then_else(slice[0].less_than(&slice_count), partials.at([slice, indices].concat()), last)
        })
    }
}
