//! Decides which loop bodies can be vectorized.

use tilery_ir::analysis::decompose_min;
use tilery_ir::{BinaryOp, DType, Expr, ExprKind, Index, Loop, LoopKind, Scalar, Stmt, Store, Var};

use super::flatten::wrap_in_guard;

/// Whether every statement has a vector form. The schedule's legality analysis proves that the lanes are independent.
pub fn can_vectorize(lane: &Var, body: &[Stmt]) -> bool {
    body.iter().all(|stmt| {
        let has_vector_form = match stmt {
            Stmt::Loop(x) => matches!(x.kind, LoopKind::Serial | LoopKind::Unrolled) && !x.extent.uses_var(lane),
            Stmt::Store(x) => x.indices[0].uses_var(lane) || match_accumulation(x).is_some(),
            Stmt::Checked(x) => !x.index.value.uses_var(lane) && !has_local(&x.index.value),
            Stmt::Call(_) => false,
            Stmt::If(_) | Stmt::Let(_) | Stmt::Prefetch(_) | Stmt::Block(_) => true,
        };
        has_vector_form && stmt.iter_children().all(|child| can_vectorize(lane, std::slice::from_ref(child)))
    })
}

/// Makes inner loop extents lane-invariant: lanes run in lockstep, so a guard folded into an extent becomes a mask
/// again.
pub fn make_extents_uniform(body: &[Stmt], vector: Option<&Loop>) -> Vec<Stmt> {
    let uniform = |stmt: &Stmt| match (stmt, vector) {
        (Stmt::Loop(x), None) if x.kind == LoopKind::Vectorized => {
            stmt.map_bodies(&mut |body| make_extents_uniform(body, Some(x)))
        }
        (Stmt::Loop(x), Some(Loop { var: lane, extent: lanes, .. })) if x.extent.uses_var(lane) => {
            let shared = decompose_min(&x.extent).into_iter().find(|limit| !limit.uses_var(lane));
            let per_lane_extents =
                (0..lanes.constant_term()).map(|lane_index| x.extent.replace_var(lane, &lane_index.into()));
            let extent = shared.unwrap_or_else(|| {
                per_lane_extents.fold(Index::ZERO, |max_extent, lane_extent| max_extent.clamp_min(lane_extent))
            });
            let body = wrap_in_guard(Index::from(&x.var).less_than(&x.extent), make_extents_uniform(&x.body, vector));
            Loop { extent, body, ..Loop::clone(x) }.into()
        }
        _ => stmt.map_bodies(&mut |body| make_extents_uniform(body, vector)),
    };
    body.iter().map(uniform).collect()
}

/// Returns the operator and operand if `store` accumulates into the element that it writes.
pub fn match_accumulation(store: &Store) -> Option<(BinaryOp, &Expr)> {
    use BinaryOp::{Add, Max, Min, Mul};
    let ExprKind::Binary(op @ (Add | Mul | Min | Max), [a, b]) = store.value.kind() else { return None };
    let accumulator = store.buffer.at(&store.indices);
    let operand = [(a, b), (b, a)].into_iter().find(|(first, _)| **first == accumulator)?.1;
    operand.collect_loads().iter().all(|(buffer, _)| **buffer != store.buffer).then_some((*op, operand))
}

/// Returns the identity element of the reduction `op`.
pub fn get_identity_element(op: BinaryOp, dtype: DType) -> Scalar {
    match op {
        BinaryOp::Min => Scalar::max_value(dtype),
        BinaryOp::Max => Scalar::min_value(dtype),
        BinaryOp::Mul => Scalar::from_int(dtype, 1),
        BinaryOp::And => Scalar::from_int(dtype, -1),
        _ => Scalar::from_f64(dtype, -0.0),
    }
}

/// Whether `expr` uses a local, which may differ between lanes.
pub fn has_local(expr: &Expr) -> bool {
    let mut found = false;
    expr.walk(&mut |node| found |= matches!(node.kind(), ExprKind::Local(_)));
    found
}
