//! Uniformity analysis: finds what is the same in all iterations of a thread loop, and so is computed once.
//!
//! That is how a shared tile that is filled inside the thread loops becomes a cooperative fetch.

use rustc_hash::FxHashSet;
use tilery_ir::{Buffer, Index, Loop, LoopKind, Stmt, Thread, Var};

use super::memory::{BlockTemporaries, is_fragment};
use super::node::find_written_buffers;
use super::rewrite::{build_loop, get_thread_axis, is_data_dependent};

/// Pairs of a loop and a temporary whose copies would be equal in all its iterations.
pub type UniformBuffers = FxHashSet<(Var, Buffer)>;

pub fn find_uniform_buffers(stmts: &[Stmt], temps: &BlockTemporaries) -> UniformBuffers {
    let mut uniform = UniformBuffers::default();
    let mut visit = |stmt: &Stmt| {
        if let Stmt::Loop(x) = stmt
            && matches!(x.kind, LoopKind::Bound(_))
        {
            // Warps do not share fragments, so each fills its own.
            let is_per_iteration = |buffer: &Buffer| {
                !is_fragment(buffer) && temps.get(buffer).is_some_and(|temp| temp.enclosing_loops.contains(&x.var))
            };
            let (candidate, mut varying): (Vec<Buffer>, Vec<Buffer>) =
                find_written_buffers(&x.body).into_iter().partition(is_per_iteration);
            while x.body.iter().any(|stmt| propagate_varying(stmt, &x.var, &mut varying)) {}
            uniform.extend(
                candidate
                    .into_iter()
                    .filter(|candidate| !varying.contains(candidate))
                    .map(|candidate| (x.var.clone(), candidate)),
            );
        }
    };
    stmts.iter().for_each(|stmt| stmt.walk(&mut visit));
    uniform
}

/// Adds to `varying` the buffers whose writes depend on `var` or on a varying buffer. Returns whether it added any.
fn propagate_varying(stmt: &Stmt, var: &Var, varying: &mut Vec<Buffer>) -> bool {
    let reads_varying =
        stmt.get_expr().is_some_and(|expr| expr.collect_loads().iter().any(|(read, _)| varying.contains(read)));
    if !reads_varying && !uses_var_directly(stmt, var) && !is_data_dependent(stmt) {
        return stmt.iter_children().any(|child| propagate_varying(child, var, varying));
    }
    let new: Vec<Buffer> =
        find_written_buffers(std::slice::from_ref(stmt)).into_iter().filter(|x| !varying.contains(x)).collect();
    varying.extend_from_slice(&new);
    !new.is_empty()
}

/// Whether `stmt` uses `var`, ignoring its nested statements.
fn uses_var_directly(stmt: &Stmt, var: &Var) -> bool {
    stmt.get_expr().is_some_and(|expr| expr.uses_var(var))
        || match stmt {
            Stmt::Loop(x) => x.extent.uses_var(var),
            Stmt::Store(x) => x.indices.iter().any(|index| index.uses_var(var)),
            _ => false,
        }
}

/// Makes serial the loops in `serialized_loops`, and those whose threads are unavailable: they are under a branch that
/// may diverge, or inside a loop on the same axis that they depend on.
pub fn serialize_thread_loops(
    stmts: &[Stmt],
    uniform: &UniformBuffers,
    serialized_loops: &[Var],
    outer: &[&Loop],
    diverges: bool,
) -> Vec<Stmt> {
    let rebound = |stmt: &Stmt| match stmt {
        Stmt::Loop(x) if let Some(axis) = get_thread_axis(x.kind) => {
            let is_axis_available = |other: &&Loop| {
                get_thread_axis(other.kind) != Some(axis)
                    || find_written_buffers(&x.body)
                        .into_iter()
                        .all(|buffer| uniform.contains(&(other.var.clone(), buffer)))
            };
            match !diverges && !serialized_loops.contains(&x.var) && outer.iter().all(is_axis_available) {
                true => stmt.map_bodies(&mut |body| {
                    serialize_thread_loops(body, uniform, serialized_loops, &[outer, &[x]].concat(), false)
                }),
                false => build_loop(
                    LoopKind::Serial,
                    &x.var,
                    &x.extent,
                    serialize_thread_loops(&x.body, uniform, serialized_loops, outer, diverges),
                ),
            }
        }
        _ => {
            let diverges = diverges || !outer.is_empty() && is_data_dependent(stmt);
            stmt.map_bodies(&mut |body| serialize_thread_loops(body, uniform, serialized_loops, outer, diverges))
        }
    };
    stmts.iter().map(rebound).collect()
}

/// Moves each virtual thread loop inward, to be unrolled around only the statements that depend on it.
pub fn interleave_virtual_threads(stmts: &[Stmt], uniform: &UniformBuffers, temps: &mut BlockTemporaries) -> Vec<Stmt> {
    let mut interleaved = Vec::new();
    for stmt in stmts {
        let Stmt::Loop(x) = stmt else {
            interleaved.push(stmt.map_bodies(&mut |body| interleave_virtual_threads(body, uniform, temps)));
            continue;
        };
        let body = interleave_virtual_threads(&x.body, uniform, temps);
        match (x.kind, x.extent.as_const()) {
            (LoopKind::Bound(Thread::Virtual(_)), Some(count)) => {
                let varies = |buffer: &Buffer| !uniform.contains(&(x.var.clone(), buffer.clone()));
                for (_, temp) in
                    temps.iter_mut().filter(|(buffer, temp)| temp.enclosing_loops.contains(&x.var) && varies(buffer))
                {
                    temp.copy_axes.insert(0, (Index::from(&x.var), count));
                }
                interleaved.extend(sink_virtual_thread_loop(x, &body, &varies));
            }
            _ => interleaved.push(Loop { body, ..Loop::clone(x) }.into()),
        }
    }
    interleaved
}

fn sink_virtual_thread_loop(virtual_loop: &Loop, stmts: &[Stmt], varies: &impl Fn(&Buffer) -> bool) -> Vec<Stmt> {
    let sunk = |stmt: &Stmt| {
        let may_enter = match stmt {
            Stmt::Loop(inner) => inner.kind != LoopKind::Vectorized,
            Stmt::If(_) => !is_data_dependent(stmt),
            _ => false,
        };
        let stmt_slice = std::slice::from_ref(stmt);
        let is_uniform =
            matches!(&find_written_buffers(stmt_slice)[..], written @ [_, ..] if !written.iter().any(varies));
        match stmt {
            _ if is_uniform => stmt.clone(),
            _ if may_enter && !uses_var_directly(stmt, &virtual_loop.var) => {
                stmt.map_bodies(&mut |body| sink_virtual_thread_loop(virtual_loop, body, varies))
            }
            _ => build_loop(LoopKind::Unrolled, &virtual_loop.var, &virtual_loop.extent, stmt_slice.to_vec()),
        }
    };
    stmts.iter().map(sunk).collect()
}
