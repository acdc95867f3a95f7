//! Loop unrolling.

use tilery_ir::{Loop, LoopKind, Stmt};

use super::flatten::wrap_in_guard;
use super::simplify::{match_guard, match_upper_bound, substitute_constant};

/// A loop whose unrolled code size would exceed this stays rolled, whatever its schedule says.
pub const MAX_UNROLLED_CODE_SIZE: i64 = 40_000;

/// Estimates the instruction count of `stmts`.
pub fn estimate_code_size(stmts: &[Stmt]) -> i64 {
    stmts.iter().map(estimate_stmt_size).fold(0, i64::saturating_add)
}

fn estimate_stmt_size(stmt: &Stmt) -> i64 {
    let mut node_count = 1;
    // A dot product counts as its expansion, which is what a scalar or a target without the instruction gets.
    stmt.get_expr().inspect(|expr| expr.expand_dots().walk(&mut |_| node_count += 1));
    let iteration_size = stmt.iter_children().map(estimate_stmt_size).fold(node_count, i64::saturating_add);
    match stmt {
        Stmt::Loop(x) if x.kind == LoopKind::Unrolled => {
            iteration_size.saturating_mul(x.extent.as_const().unwrap_or(1))
        }
        _ => iteration_size,
    }
}

pub fn unroll_loop(for_loop: &Loop) -> Option<Vec<Stmt>> {
    let count = for_loop
        .extent
        .as_const()
        .filter(|count| count.saturating_mul(estimate_code_size(&for_loop.body)) <= MAX_UNROLLED_CODE_SIZE)?;
    let Some((guard, body)) = match_guard(&for_loop.body)
        .filter(|(guard, _)| match_upper_bound(guard, &for_loop.var).is_some() && count <= 64)
    else {
        return Some((0..count).flat_map(|value| substitute_constant(&for_loop.body, &for_loop.var, value)).collect());
    };
    // Once one iteration exceeds the limit the rest do too, so nested guards exit a tail with one jump.
    Some((0..count).rev().fold(Vec::new(), |remaining_iterations, value| {
        wrap_in_guard(
            guard.replace_var(&for_loop.var, &value.into()),
            [substitute_constant(body, &for_loop.var, value), remaining_iterations].concat(),
        )
    }))
}
