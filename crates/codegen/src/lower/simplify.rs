//! Simplifies flat statements under the constraints of their loops and guards.

use tilery_ir::{
    Checked, CheckedIndex, Cond, Constraints, Expr, If, Index, Let, Loop, LoopKind, Prefetch, Stmt, Store, Var,
};

use super::flatten::wrap_in_guard;

pub fn simplify_stmts(stmts: &[Stmt], constraints: &Constraints) -> Vec<Stmt> {
    stmts.iter().flat_map(|stmt| simplify_stmt(stmt, constraints)).collect()
}

pub fn substitute_constant(stmts: &[Stmt], var: &Var, value: i64) -> Vec<Stmt> {
    stmts.iter().map(|stmt| stmt.map_indices(&mut |index| index.replace_var(var, &value.into()))).collect()
}

/// Returns the condition and the guarded statements if `body` is a single guard.
pub fn match_guard(body: &[Stmt]) -> Option<(Cond, &[Stmt])> {
    match body {
        [Stmt::If(x)] if x.otherwise.is_empty() => Some((x.cond.as_cond()?, &x.then)),
        _ => None,
    }
}

/// Returns `limit` if `cond` is equivalent to `var < limit`.
pub fn match_upper_bound(cond: &Cond, var: &Var) -> Option<Index> {
    let Cond::NonNegative(index) = cond else { return None };
    let (stride, rest) = index.decompose_linear(var)?;
    Some(rest / -stride.as_const().filter(|stride| *stride < 0)? + 1)
}

/// Returns the constraints in each branch of `cond`.
pub fn get_branch_constraints(cond: &Expr, constraints: &Constraints) -> [Constraints; 2] {
    match cond.as_cond() {
        Some(cond) => [constraints.with_assumption(&cond), constraints.with_assumption(&!cond)],
        None => [constraints.clone(), constraints.clone()],
    }
}

fn simplify_stmt(stmt: &Stmt, constraints: &Constraints) -> Vec<Stmt> {
    vec![match stmt {
        Stmt::Loop(x) => return simplify_loop(x, constraints),
        Stmt::If(x) => return simplify_if(x, constraints),
        Stmt::Store(x) => {
            let indices = vec![constraints.simplify_index(&x.indices[0])];
            Store { buffer: x.buffer.clone(), indices, value: x.value.simplify(constraints) }.into()
        }
        Stmt::Let(x) => Let {
            local: x.local.clone(),
            value: x.value.simplify(constraints),
            body: simplify_stmts(&x.body, constraints),
        }
        .into(),
        Stmt::Checked(x) => {
            let body = simplify_stmts(&x.body, &constraints.with_bound_var(&x.index.var, &x.index.extent));
            Checked { index: CheckedIndex { value: x.index.value.simplify(constraints), ..x.index.clone() }, body }
                .into()
        }
        Stmt::Prefetch(x) => {
            Prefetch { buffer: x.buffer.clone(), offset: constraints.simplify_index(&x.offset) }.into()
        }
        Stmt::Call(_) => stmt.clone(),
        Stmt::Block(_) => unreachable!("blocks are flattened first"),
    }]
}

fn simplify_if(x: &If, constraints: &Constraints) -> Vec<Stmt> {
    let cond = x.cond.simplify(constraints);
    if let Some(constant) = cond.as_const() {
        return simplify_stmts(if constant.is_true() { &x.then } else { &x.otherwise }, constraints);
    }
    let [when_true, when_false] = get_branch_constraints(&cond, constraints);
    let (then, otherwise) = (simplify_stmts(&x.then, &when_true), simplify_stmts(&x.otherwise, &when_false));
    match (cond.as_cond(), match_guard(&then)) {
        (Some(_), _) if then.is_empty() && otherwise.is_empty() => vec![],
        (Some(outer), Some((inner, body))) if otherwise.is_empty() => wrap_in_guard(outer & inner, body.to_vec()),
        _ => vec![If { cond, then, otherwise }.into()],
    }
}

/// A guard on the whole body is hoisted out of the loop, or folded into its extent.
fn simplify_loop(x: &Loop, constraints: &Constraints) -> Vec<Stmt> {
    let mut extent = constraints.simplify_index(&x.extent);
    if constraints.compute_interval(&extent).max <= 0 {
        return vec![];
    }
    // A parallel loop is kept even with one iteration, since only its task receives scratch memory.
    if extent.is_const(1) && x.kind != LoopKind::Parallel {
        return simplify_stmts(&substitute_constant(&x.body, &x.var, 0), constraints);
    }
    let mut body = simplify_stmts(&x.body, &constraints.with_bound_var(&x.var, &extent));
    let (mut hoisted_conds, mut remaining_conds) = (Vec::new(), Vec::new());
    if let Some((guard, guarded_body)) = match_guard(&body) {
        for cond in guard.get_conjuncts() {
            let limit = match_upper_bound(cond, &x.var).and_then(|limit| match x.kind {
                LoopKind::Serial | LoopKind::Parallel => Some(limit),
                _ => find_constant_below(&limit, extent.as_const()?, constraints),
            });
            match limit {
                _ if !cond.uses_var(&x.var) => hoisted_conds.push(cond.clone()),
                Some(limit) => extent = constraints.simplify_index(&extent.clamp_max(limit)),
                None => remaining_conds.push(cond.clone()),
            }
        }
        body = wrap_in_guard(Cond::all(remaining_conds), guarded_body.to_vec());
        if extent.is_const(1) && x.kind != LoopKind::Parallel {
            return wrap_in_guard(
                Cond::all(hoisted_conds),
                simplify_stmts(&substitute_constant(&body, &x.var, 0), constraints),
            );
        }
    }
    // Remove a loop that contains only prefetches, as in a tile beyond the buffer's bounds.
    match body.iter().all(|stmt| matches!(stmt, Stmt::Prefetch(_))) {
        true => vec![],
        false => wrap_in_guard(
            Cond::all(hoisted_conds),
            vec![Loop { kind: x.kind, ..Loop::new_serial(x.var.clone(), extent, body) }.into()],
        ),
    }
}

/// Returns the value of `limit`, if `constraints` prove it to be a constant in `1..bound`.
fn find_constant_below(limit: &Index, bound: i64, constraints: &Constraints) -> Option<Index> {
    if limit.has_var_where(&mut Var::is_size)
        || !constraints.can_prove(&(limit.greater_than(0) & limit.less_than(bound)))
    {
        return None;
    }
    let candidates: Vec<i64> = (1..bound).collect();
    let candidate = candidates[candidates
        .partition_point(|value| constraints.can_prove(&limit.greater_than(*value)))
        .min(candidates.len() - 1)];
    constraints.can_prove_equal(limit, &candidate.into()).then(|| candidate.into())
}
