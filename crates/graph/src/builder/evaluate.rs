//! Partial evaluation of small tensors, which folds a model's shape arithmetic.

use rustc_hash::FxHashMap;
use tilery_ir::te::{Source, Tensor};
use tilery_ir::{Constraints, Expr, ExprKind, Index};

use super::Builder;

/// Results with at most this many elements are evaluated eagerly, and reductions of at most this extent are unrolled.
const MAX_FOLDED_ELEMENTS: i64 = 64;
/// Floats are rarely part of a shape, so their limit is lower.
const MAX_FOLDED_FLOAT_ELEMENTS: i64 = 8;
const MAX_DEPTH: usize = 24;
/// The maximum number of elements of other tensors to evaluate for one element.
const MAX_VISITED_ELEMENTS: usize = 1024;
/// The maximum number of nodes and index atoms in an evaluated element.
const MAX_EXPR_SIZE: usize = 48;

#[derive(Default)]
pub(super) struct Evaluator {
    elements: FxHashMap<(Tensor, Vec<Index>), Expr>,
    /// One tensor for each shape and list of elements, so that equal computations have identical operands.
    literals: FxHashMap<(Vec<Index>, Vec<Expr>), Tensor>,
    remaining_visits: usize,
}

impl Evaluator {
    /// The element at `indices`, folded as far as possible. The rest remains a load.
    fn evaluate_element(&mut self, tensor: &Tensor, indices: &[Index], depth: usize) -> Expr {
        let is_static = indices.iter().all(|index| index.as_const().is_some());
        let Some(compute) = tensor.as_compute().filter(|_| is_static) else {
            let constant = matches!(tensor.source(), Source::Constant(_)).then(|| tensor.inline_element(indices));
            return constant.flatten().unwrap_or_else(|| tensor.at(indices));
        };
        let key = (tensor.clone(), indices.to_vec());
        if let Some(known) = self.elements.get(&key) {
            return known.clone();
        }
        if depth == MAX_DEPTH || self.remaining_visits == 0 {
            return tensor.at(indices);
        }
        self.remaining_visits -= 1;
        let body = compute.instantiate_body(indices);
        let value = match &compute.reduction {
            None => Some(self.fold_expr(&body, depth + 1)),
            Some(reduction) => {
                let extents: Vec<Index> = reduction.axes.iter().map(|axis| axis.extent.clone()).collect();
                let identity = Expr::from(reduction.reducer.get_identity(tensor.dtype()));
                let term_at = |point: Vec<Index>| {
                    body.substitute(&|var| {
                        Some(point[reduction.axes.iter().position(|axis| axis.var == *var)?].clone())
                    })
                };
                enumerate_indices(&extents, MAX_FOLDED_ELEMENTS).map(|points| {
                    let terms = points.map(|point| self.fold_expr(&term_at(point), depth + 1));
                    terms.reduce(|accumulator, term| reduction.reducer.combine(&accumulator, &term)).unwrap_or(identity)
                })
            }
        };
        let value = value.filter(is_small_expr).unwrap_or_else(|| tensor.at(indices));
        self.elements.insert(key, value.clone());
        value
    }

    fn fold_expr(&mut self, expr: &Expr, depth: usize) -> Expr {
        expr.replace_nodes(&mut |node| match node.kind() {
            ExprKind::Load(tensor, indices) => {
                Some(self.evaluate_element(&Tensor::from_buffer(tensor), indices, depth))
            }
            ExprKind::Checked(index, body) => {
                let folded_index = self.fold_expr(&index.value, depth).as_index();
                Some(
                    match folded_index.filter(|folded_index| {
                        Constraints::default().can_prove(&folded_index.is_in_range(&index.extent))
                    }) {
                        Some(folded_index) => self.fold_expr(&body.replace_var(&index.var, &folded_index), depth),
                        None => node.clone(),
                    },
                )
            }
            _ => None,
        })
    }
}

/// Whether `expr`, expanded to a tree, has at most `MAX_EXPR_SIZE` nodes and index atoms, and no checked index.
fn is_small_expr(expr: &Expr) -> bool {
    let (mut pending, mut size) = (vec![expr], 0);
    while let Some(node) = pending.pop() {
        size += 1;
        if size > MAX_EXPR_SIZE || matches!(node.kind(), ExprKind::Checked(..)) {
            return false;
        }
        pending.extend(node.iter_operands());
    }
    expr.for_each_index(&mut |index| {
        let has_overflowed = index.has_var_where(&mut |var| !var.is_size());
        size += if has_overflowed { MAX_EXPR_SIZE } else { index.count_atoms() };
    });
    size <= MAX_EXPR_SIZE
}

/// The indices of all elements of a static shape, if it has at most `limit` elements.
pub(super) fn enumerate_indices(shape: &[Index], limit: i64) -> Option<impl Iterator<Item = Vec<Index>>> {
    let count = shape.iter().product::<Index>().as_const().filter(|count| *count <= limit)?;
    Some((0..count).map(|offset| Index::from(offset).unflatten(shape)))
}

impl Builder {
    /// An element of `tensor` as a constant, else as an expression of sizes, else as an expression with loads.
    pub(super) fn fold_element(&self, tensor: &Tensor, indices: &[Index]) -> Expr {
        let mut evaluator = self.evaluator.borrow_mut();
        evaluator.remaining_visits = MAX_VISITED_ELEMENTS;
        let element = evaluator.evaluate_element(tensor, indices, 0);
        if element.as_const().is_some() { element } else { element.simplify(&self.get_current_scope().constraints) }
    }

    /// A small tensor as a literal that reads no other tensor.
    pub(super) fn try_fold_tensor(&self, tensor: &Tensor) -> Option<Tensor> {
        let limit = if tensor.dtype().is_float() { MAX_FOLDED_FLOAT_ELEMENTS } else { MAX_FOLDED_ELEMENTS };
        let known = |indices: Vec<Index>| {
            Some(self.fold_element(tensor, &indices)).filter(|element| element.collect_loads().is_empty())
        };
        let elements: Vec<Expr> = enumerate_indices(tensor.shape(), limit)?.map(known).collect::<Option<_>>()?;
        if elements.is_empty() {
            return None;
        }
        let literals = &mut self.evaluator.borrow_mut().literals;
        let literal = literals.entry((tensor.shape().to_vec(), elements));
        Some(
            literal.or_insert_with_key(|(shape, elements)| tilery_ops::literal(tensor.name(), shape, elements)).clone(),
        )
    }
}
