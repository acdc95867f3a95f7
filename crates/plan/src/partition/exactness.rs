//! Finds the values whose last bit shows, so that no rewrite may round them differently.
//!
//! `floor(x / 3)` is exact for integers, and `floor(x * (1 / 3))` is not. A step function, a cast to an integer or a
//! comparison shows the last bit of all that it depends on, up to a transcendental function, which is never exact.

use rustc_hash::{FxHashMap, FxHashSet};
use tilery_ir::te::Tensor;
use tilery_ir::{BinaryOp, Expr, ExprKind, UnaryOp};

/// The stages whose results must be exact.
pub struct ExactStages(FxHashMap<Tensor, Observer>);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Observer {
    /// A host step or the caller, who may round the result. Only the elementwise stages just before it count.
    Root,
    Discontinuity,
}

impl ExactStages {
    /// `order` is topological.
    pub fn from_roots(order: &[Tensor], roots: &[Tensor]) -> ExactStages {
        let mut observers: FxHashMap<_, _> = roots.iter().map(|root| (root.clone(), Observer::Root)).collect();
        for stage in order.iter().rev() {
            let is_reduction = tilery_rules::is_reduction(stage);
            let own = observers.get(stage).copied().filter(|observer| *observer != Observer::Root || !is_reduction);
            let mut observe = |input: Tensor, observer: Observer| {
                observers.entry(input).and_modify(|known| *known = observer.max(*known)).or_insert(observer);
            };
            let Some(compute) = stage.as_compute() else {
                stage.inputs().into_iter().for_each(|input| observe(input, own.unwrap_or(Observer::Root)));
                continue;
            };
            let through_result = own.map(|observer| (observer, true));
            for (observer, is_result_exact) in through_result.into_iter().chain([(Observer::Discontinuity, false)]) {
                let nodes = find_exact_nodes(&compute.body, is_result_exact);
                nodes
                    .iter()
                    .filter_map(Expr::as_load)
                    .for_each(|(input, _)| observe(Tensor::from_buffer(input), observer));
            }
        }
        ExactStages(observers)
    }

    /// The nodes that must be exact in `body`, which is the expression of `stage` or a rewrite of it.
    pub fn find_nodes(&self, stage: &Tensor, body: &Expr) -> FxHashSet<Expr> {
        find_exact_nodes(body, self.0.contains_key(stage))
    }
}

fn find_exact_nodes(body: &Expr, is_result_exact: bool) -> FxHashSet<Expr> {
    let mut pending: Vec<&Expr> = is_result_exact.then_some(body).into_iter().collect();
    body.walk(&mut |node| pending.extend(node.iter_operands().filter(|_| is_discontinuous(node))));
    let mut exact_nodes = FxHashSet::default();
    while let Some(node) = pending.pop() {
        if !is_transcendental(node) && exact_nodes.insert(node.clone()) {
            pending.extend(node.iter_operands());
        }
    }
    exact_nodes
}

fn is_discontinuous(node: &Expr) -> bool {
    match node.kind() {
        ExprKind::Unary(op, _) => matches!(op, UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round | UnaryOp::Trunc),
        ExprKind::Binary(op, _) => matches!(op, BinaryOp::Rem | BinaryOp::FloorDiv | BinaryOp::FloorMod),
        // A test for NaN does not depend on rounding.
        ExprKind::Compare(_, [a, b]) => a != b,
        ExprKind::Cast(_) | ExprKind::Bitcast(_) => !node.dtype().is_float(),
        _ => false,
    }
}

fn is_transcendental(node: &Expr) -> bool {
    matches!(node.kind(), ExprKind::Unary(..)) && tilery_ir::math::expand_function(node).is_some()
}
