//! Zero-fills each temporary of a user's function that may be read before it is written.
//!
//! The verifier finds only the reads that no input can justify. Any other would expose what an earlier call left in the
//! arena, on the stack or in a GPU's shared memory.

use tilery_ir::analysis::{
    Access, Allocation, are_reads_covered, check_concurrency, collect_accesses, get_stmt_at_path, plan_allocations,
};
use tilery_ir::{Cond, Func, If, Index, Loop, Scalar, Stmt, Store, Var};
use tilery_runtime::{Error, ErrorKind, Result};

pub fn zero_fill_temporaries(mut func: Func) -> Result<Func> {
    let all_accesses = collect_accesses(&func, &[], &func.temps);
    let mut uninitialized = func.temps.clone();
    uninitialized.retain(|buffer| {
        let own: Vec<Access> = all_accesses.iter().filter(|access| access.buffer == *buffer).cloned().collect();
        // An external call must set every element of its outputs.
        let is_external =
            |access: &Access| access.is_write() && matches!(get_stmt_at_path(&func.body, &access.path), Stmt::Call(_));
        !own.iter().any(is_external) && !are_reads_covered(&own, &own, 0)
    });
    if uninitialized.is_empty() {
        return Ok(func);
    }
    for allocation in plan_allocations(&func).iter().filter(|allocation| uninitialized.contains(&allocation.buffer)) {
        let fill = build_fill(allocation);
        match &allocation.scope_loop {
            Some(scope) => func.body = prepend_to_loop(&func.body, scope, &fill),
            None => func.body.insert(0, fill),
        }
    }
    check_concurrency(&func).map_err(|race| {
        let message = format!("a temporary may be read before it is written, and cannot be zero-filled: {race}");
        Error::new(ErrorKind::InvalidModel, message).with_help("store to every element of it first")
    })?;
    Ok(func)
}

/// Stores zero to the part of the buffer that one iteration of its allocation scope accesses.
fn build_fill(Allocation { buffer, origin, extents, .. }: &Allocation) -> Stmt {
    let offsets: Vec<Var> = extents.iter().map(|_| Var::new("zero_fill")).collect();
    let indices: Vec<Index> = origin.iter().zip(&offsets).map(|(start, offset)| start + offset).collect();
    let in_bounds = Cond::all(indices.iter().zip(buffer.shape()).map(|(index, extent)| index.is_in_range(extent)));
    let store = Store { buffer: buffer.clone(), indices, value: Scalar::from_int(buffer.dtype(), 0).into() };
    let guarded = If { cond: in_bounds.into(), then: vec![store.into()], otherwise: Vec::new() };
    let loops = offsets.into_iter().zip(extents).rev();
    loops.fold(guarded.into(), |body, (offset, extent)| Loop::new_serial(offset, extent.clone(), vec![body]).into())
}

fn prepend_to_loop(stmts: &[Stmt], loop_var: &Var, first: &Stmt) -> Vec<Stmt> {
    let rewrite = |stmt: &Stmt| match stmt {
        Stmt::Loop(scope) if scope.var == *loop_var => {
            stmt.map_bodies(&mut |body| [std::slice::from_ref(first), body].concat())
        }
        _ => stmt.map_bodies(&mut |body| prepend_to_loop(body, loop_var, first)),
    };
    stmts.iter().map(rewrite).collect()
}
