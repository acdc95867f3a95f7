//! Rewrites and queries that several passes share.

use tilery_ir::analysis::{Access, Accumulation, collect_accesses, find_conflicting_pairs, is_loop_carried};
use tilery_ir::tree::{build_lookup, substitute_vars};
use tilery_ir::{AxisKind, Block, Buffer, Cond, Constraints, Func, Index, Loop, LoopKind, Stmt, Store, Thread, Var};

use super::node::find_written_buffers;
use crate::lower::wrap_in_guard;

/// Removes the blocks in `stmts`. A matrix instruction keeps its block, without axes. `reductions` receives each loop
/// that iterates over a declared reduction, with its accumulator buffer.
pub fn remove_blocks(stmts: &[Stmt], reduction_vars: &[Var], reductions: &mut Vec<(Var, Buffer)>) -> Vec<Stmt> {
    let mut lowered = Vec::new();
    for stmt in stmts {
        match stmt {
            Stmt::Prefetch(_) => {}
            Stmt::Store(store) => {
                let reduction_vars = reduction_vars.iter().filter(|_| Accumulation::from_store(store).is_some());
                reductions.extend(reduction_vars.map(|reduction_var| (reduction_var.clone(), store.buffer.clone())));
                lowered.push(stmt.clone());
            }
            Stmt::Block(block) => {
                let (mut values, mut reduction_vars) = (Vec::new(), reduction_vars.to_vec());
                for axis in &block.axes {
                    let binding = axis.binding.substitute(&build_lookup(&values));
                    if axis.kind == AxisKind::Reduce {
                        binding.collect_vars(&mut reduction_vars);
                    }
                    values.push((axis.var.clone(), binding));
                }
                let [init, mut body] = [&block.init, &block.body]
                    .map(|part| remove_blocks(&substitute_vars(part, &values), &reduction_vars, reductions));
                if block.get_matmul_instruction().is_some() {
                    let annotations = block.annotations.clone();
                    body = vec![Block { annotations, ..Block::new(&block.name, vec![], vec![], body) }.into()];
                }
                let [predicate, init_cond] =
                    [block.predicate.clone(), block.build_init_cond()].map(|x| x.substitute(&build_lookup(&values)));
                let init = if init.is_empty() { init } else { wrap_in_guard(init_cond, init) };
                lowered.extend(wrap_in_guard(predicate, [init, body].concat()));
            }
            _ => lowered.push(stmt.map_bodies(&mut |body| remove_blocks(body, reduction_vars, reductions))),
        }
    }
    lowered
}

/// Removes loops of one iteration, and simplifies with loop ranges only. Using guards would give one element different
/// indices in different statements.
pub fn simplify_with_loop_ranges(stmts: &[Stmt], constraints: &Constraints) -> Vec<Stmt> {
    let mut simplified_stmts = Vec::new();
    for stmt in stmts {
        let mut inner = constraints.clone();
        let header = stmt.map_bodies(&mut |_| Vec::new()).map_indices(&mut |index| constraints.simplify_index(index));
        let header = header.map_exprs(&mut |expr| expr.simplify(constraints));
        match (&header, stmt) {
            (Stmt::Loop(x), Stmt::Loop(old)) if x.extent.is_const(1) => {
                simplified_stmts.extend(simplify_with_loop_ranges(
                    &substitute_vars(&old.body, &[(x.var.clone(), Index::ZERO)]),
                    constraints,
                ));
                continue;
            }
            (Stmt::If(x), Stmt::If(old)) if let Some(constant) = x.cond.as_const() => {
                simplified_stmts.extend(simplify_with_loop_ranges(
                    if constant.is_true() { &old.then } else { &old.otherwise },
                    constraints,
                ));
                continue;
            }
            (Stmt::Loop(x), _) if constraints.compute_interval(&x.extent).max <= 0 => continue,
            (Stmt::Loop(x), _) => inner.bind_var(&x.var, &x.extent),
            (Stmt::Checked(x), _) => inner.bind_var(&x.index.var, &x.index.extent),
            _ => {}
        }
        let mut bodies = Vec::new();
        stmt.map_bodies(&mut |body| {
            bodies.insert(0, simplify_with_loop_ranges(body, &inner));
            Vec::new()
        });
        simplified_stmts.push(header.map_bodies(&mut |_| bodies.pop().unwrap_or_default()));
    }
    simplified_stmts
}

pub fn build_store(
    buffer: &Buffer,
    indices: impl IntoIterator<Item = impl Into<Index>>,
    value: tilery_ir::Expr,
) -> Stmt {
    Store { buffer: buffer.clone(), indices: indices.into_iter().map(Into::into).collect(), value }.into()
}

pub fn build_loop(kind: LoopKind, var: &Var, extent: impl Into<Index>, body: Vec<Stmt>) -> Stmt {
    Loop { kind, ..Loop::new_serial(var.clone(), extent.into(), body) }.into()
}

pub fn contains_stmt(stmt: &Stmt, predicate: impl Fn(&Stmt) -> bool) -> bool {
    let mut found = false;
    stmt.walk(&mut |inner| found = found || predicate(inner));
    found
}

/// Zero for `threadIdx.x`, and so on.
pub fn get_thread_axis(kind: LoopKind) -> Option<usize> {
    if let LoopKind::Bound(Thread::Thread(dimension)) = kind { Some(dimension as usize) } else { None }
}

/// The condition of a branch that depends on no data.
pub fn get_guard_cond(stmt: &Stmt) -> Option<Cond> {
    if let Stmt::If(x) = stmt { x.cond.as_cond() } else { None }
}

/// Whether `stmt` computes a data-dependent value for its body.
pub fn is_data_dependent(stmt: &Stmt) -> bool {
    matches!(stmt, Stmt::If(_) | Stmt::Let(_) | Stmt::Checked(_)) && get_guard_cond(stmt).is_none()
}

/// Collects the accesses to `buffers` as if `stmts` were a whole function.
pub fn collect_accesses_in(stmts: &[Stmt], buffers: &[Buffer]) -> Vec<Access> {
    let (name, annotations) = Default::default();
    collect_accesses(
        &Func { name, params: vec![], sizes: vec![], temps: vec![], annotations, body: stmts.into() },
        &[],
        buffers,
    )
}

/// Whether the loops at `levels` carry no dependence between `accesses`.
pub fn are_independent(accesses: &[Access], levels: impl Iterator<Item = usize> + Clone) -> bool {
    find_conflicting_pairs(accesses).all(|(a, b)| !levels.clone().any(|level| is_loop_carried(a, b, level)))
}

/// Whether the iterations of a nest around one store could run in any order.
pub fn is_parallel_nest(nest: &[Stmt]) -> bool {
    let nest_accesses = collect_accesses_in(nest, &find_written_buffers(nest));
    let loops = |access: &Access| access.context.iter_vars.iter().take_while(|counter| counter.kind.is_some()).count();
    are_independent(&nest_accesses, 0..nest_accesses.iter().map(loops).min().unwrap_or(0))
}
