//! Matches a small linear transform that a user or a model wrote: an index selects one of several expressions.

use tilery_arith::{Atom, Op};
use tilery_ir::te::Tensor;
use tilery_ir::te::descriptor::{Selector, Transform};
use tilery_ir::{Cond, Expr, ExprKind, Index, Var};

use super::list_load_indices;
use crate::cost::graph::MAX_SELECTOR_SIZE;

/// `stage` is elementwise, and its inputs already have their descriptors.
pub fn match_transform(stage: &Tensor) -> Option<Transform> {
    let compute = stage.as_compute()?;
    let selecting_indices = Some(list_selecting_indices(&compute.body)).filter(|indices| !indices.is_empty())?;
    let (operand, operand_axis) = stage.inputs().into_iter().find_map(|input| {
        let axis = find_constant_axis(&list_load_indices(&input, stage))?;
        Some((input, axis))
    })?;
    let operand_indices = list_load_indices(&operand, stage)[0];
    let operand_selectors = operand.get_descriptor().as_transform().into_iter().flat_map(|x| &x.selectors);
    let inherited_indices: Vec<Index> = operand_selectors
        .filter(|selector| !selector.is_inherited && operand.shape()[selector.axis].is_const(selector.size))
        .map(|selector| operand_indices[selector.axis].clone())
        .collect();
    let selectors = (0..stage.rank().saturating_sub(1)).filter_map(|axis| {
        let find_selector = |indices: &[Index], is_inherited| {
            let (step, size) =
                indices.iter().find_map(|x| match_selector(x, &compute.axes[axis], &stage.shape()[axis]))?;
            Some(Selector { axis, step, size, is_inherited })
        };
        find_selector(&selecting_indices, false).or_else(|| find_selector(&inherited_indices, true))
    });
    Some(Transform { operand: stage.find_load(&operand)?, operand_axis, selectors: selectors.collect() })
}

/// The one axis along which the loads differ, each with a constant index.
fn find_constant_axis(loads: &[&[Index]]) -> Option<usize> {
    let [first, others @ ..] = loads else { return None };
    let mut axes = (0..first.len()).filter(|axis| others.iter().any(|other| other[*axis] != first[*axis]));
    axes.next().filter(|axis| axes.next().is_none() && loads.iter().all(|load| load[*axis].as_const().is_some()))
}

/// The indices that `expr` compares with constants to select between two expressions.
fn list_selecting_indices(expr: &Expr) -> Vec<Index> {
    let mut indices = Vec::new();
    expr.walk(&mut |node| {
        if let ExprKind::IfThenElse([cond, a, b]) = node.kind()
            && let Some(Cond::NonNegative(index)) = cond.as_cond()
            && let ([term], None, None) = (index.terms(), a.as_const(), b.as_const())
        {
            indices.extend(term.as_atom().map(|atom| Index::from(atom.clone())));
        }
    });
    indices
}

/// The step and the size, if `index` is `var / step % size` for a small size.
fn match_selector(index: &Index, var: &Var, extent: &Index) -> Option<(i64, i64)> {
    let match_step = |index: &Index| match index.as_atom()? {
        Atom::Var(other) => (other == var).then_some(1),
        Atom::Op(Op::Div, operands) if operands.0.as_var() == Some(var) => operands.1.as_const(),
        Atom::Op(..) => None,
    };
    let (step, size) = match index.as_atom()? {
        Atom::Op(Op::Mod, operands) => (match_step(&operands.0)?, operands.1.as_const()?),
        _ => (match_step(index)?, extent.div_ceil(match_step(index)?).as_const()?),
    };
    (size <= MAX_SELECTOR_SIZE).then_some((step, size))
}
