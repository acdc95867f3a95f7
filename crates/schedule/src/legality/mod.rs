//! The proofs that edits preserve a function's semantics. What cannot be proved is rejected.
//!
//! Every read must observe the same write as before, or a recomputation of it; every output must keep its last write;
//! each point of a reduction must count once; and concurrent iterations must not conflict.

mod instances;
mod movement;
mod order;
mod staging;

use std::sync::Arc;

use rustc_hash::FxHashSet;
use tilery_ir::analysis::{Access, RaceChecker, StatementContext, collect_accesses, compute_privatization_depth};
use tilery_ir::{Buffer, Expr, Func, LoopKind, MAX_STATEMENT_DEPTH, Stmt, check_limits};

pub use instances::{BlockInstances, CanonicalNest, build_canonical_nest};
pub use movement::check_move;
pub use order::{check_distribution, check_init_hoisting, check_permutation, check_sibling_reorder};
pub use staging::{check_copy_in, check_copy_out, check_inlining};

use crate::candidate::CandidateFunc;
use crate::error::bail;
use crate::tree::{self, as_loop};
use crate::{ErrorKind, Result};

/// Checks again each loop that is not serial and that the step rebuilt.
pub fn check_candidate(before: &Func, candidate: &CandidateFunc) -> Result<()> {
    check_calls(&candidate.func)?;
    if !candidate.moves_accesses {
        return Ok(());
    }
    let mut unchanged = FxHashSet::default();
    before.walk(&mut |stmt| unchanged.extend(get_stmt_address(stmt)));
    let (mut races, mut result) = (RaceChecker::new(&candidate.func), Ok(()));
    tree::visit_stmts(&candidate.func, &mut |path, stmt| {
        let is_new = get_stmt_address(stmt).is_none_or(|address| !unchanged.contains(&address));
        if is_new && result.is_ok() {
            result =
                check_size_limits(path, stmt).and_then(|()| check_loop_kind(&candidate.func, path, stmt, &mut races));
        }
        is_new
    });
    result
}

/// No step can edit an external call, so none may remove or replace one of its buffers.
fn check_calls(func: &Func) -> Result<()> {
    for stmt in &func.body {
        if let Stmt::Call(call) = stmt
            && let Some(missing) =
                call.iter_buffers().find(|buffer| !func.params.contains(buffer) && !func.temps.contains(buffer))
        {
            bail!(InvalidArgument, "the call of {} needs {} as it is", call.import.symbol, missing.name());
        }
    }
    Ok(())
}

/// Keeps the function within the limits of a script, which every later pass relies on.
fn check_size_limits(path: &[usize], stmt: &Stmt) -> Result<()> {
    if path.len() > MAX_STATEMENT_DEPTH {
        bail!(InvalidArgument, "statements would nest more than {MAX_STATEMENT_DEPTH} deep");
    }
    let parts: Vec<Expr> = match stmt {
        Stmt::Loop(inner) => vec![(&inner.extent).into()],
        Stmt::Block(inner) => {
            inner.axes.iter().map(|axis| (&axis.binding).into()).chain([inner.predicate.clone().into()]).collect()
        }
        Stmt::Store(inner) => vec![inner.buffer.at(&inner.indices)],
        _ => Vec::new(),
    };
    let checked = parts.iter().chain(stmt.get_expr()).try_for_each(check_limits);
    checked.map_err(|limit| ErrorKind::InvalidArgument.with_message(format!("the result would be too large: {limit}")))
}

/// The address of a loop or a store, which identifies it so that it is not checked twice.
fn get_stmt_address(stmt: &Stmt) -> Option<usize> {
    match stmt {
        Stmt::Loop(inner) => Some(Arc::as_ptr(inner).addr()),
        Stmt::Store(inner) => Some(Arc::as_ptr(inner).addr()),
        _ => None,
    }
}

/// Checks that the statement at `path`, if it is a loop, can run as its kind says.
pub fn check_loop_kind(func: &Func, path: &[usize], stmt: &Stmt, races: &mut RaceChecker) -> Result<()> {
    let Some(loop_stmt) = as_loop(stmt) else { return Ok(()) };
    if matches!(loop_stmt.kind, LoopKind::Vectorized | LoopKind::Unrolled)
        && loop_stmt.extent.as_const().is_none()
        && StatementContext::from_path(func, path)
            .ranges()
            .compute_interval(&loop_stmt.extent)
            .get_finite_max()
            .is_none()
    {
        let message = format!("the extent {} has no constant bound; split the loop first", loop_stmt.extent);
        return Err(ErrorKind::UnsupportedForm.with_message(message).with_location(&loop_stmt.var));
    }
    races.check_loop(path).map_err(|race| ErrorKind::Race.with_message(race.to_string()).with_location(&race.var))
}

/// Whether no value in `buffer` outlives an iteration of the loop at `level`, which is around some access to it.
pub fn is_privatizable(func: &Func, buffer: &Buffer, level: usize) -> bool {
    func.temps.contains(buffer)
        && compute_privatization_depth(&collect_accesses(func, &[], std::slice::from_ref(buffer))) > level
}

/// Whether `a` and `b` access the same buffer, and at least one writes.
fn may_conflict(a: &Access, b: &Access) -> bool {
    a.buffer == b.buffer && (a.is_write() || b.is_write())
}
