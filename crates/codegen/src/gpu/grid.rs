//! Splits a function into launches, each a nest of block loops with no other block loop inside.

use tilery_ir::analysis::{Access, check_concurrency, collect_accesses, compute_privatization_depth};
use tilery_ir::tree::substitute_vars;
use tilery_ir::{Buffer, Cond, Constraints, Dimension, Func, Index, Loop, LoopKind, Scope, Stmt, Thread, Var};

use super::node::{AXES, PerAxis, find_accessed_buffers, find_written_buffers};
use super::rewrite::{are_independent, build_loop, collect_accesses_in, contains_stmt, is_data_dependent};
use crate::Error;
use crate::lower::wrap_in_guard;

/// The block loops of a launch, and their body.
pub struct Grid<'a> {
    pub loops: Vec<&'a Loop>,
    pub body: &'a [Stmt],
}

impl<'a> Grid<'a> {
    pub fn from_stmt(stmt: &'a Stmt) -> Grid<'a> {
        let mut grid = Grid { loops: Vec::new(), body: std::slice::from_ref(stmt) };
        while let [Stmt::Loop(x)] = grid.body
            && get_block_axis(x.kind).is_some()
            && is_launch_invariant(&x.extent)
        {
            grid.loops.push(x);
            grid.body = &x.body;
        }
        grid
    }

    /// The block loops' variables and extents, with `blockIdx.x` innermost, as the hardware numbers blocks.
    pub fn get_block_axes(&self) -> Vec<(Var, Index)> {
        let mut loops = self.loops.clone();
        loops.sort_by_key(|x| std::cmp::Reverse(get_block_axis(x.kind)));
        loops.iter().map(|x| (x.var.clone(), x.extent.clone())).collect()
    }
}

/// Rewrites `func` so that its outer statements are serial host loops and launches. A launch starts with a block loop
/// of one iteration, so that even a single block is the allocation scope of its temporaries.
pub fn split_into_launches(func: &Func) -> Result<Func, Error> {
    if let Some(Stmt::Call(call)) = func.body.iter().find(|stmt| matches!(stmt, Stmt::Call(_))) {
        return Err(Error::Schedule(format!("a GPU cannot call the C function {}", call.import.symbol)));
    }
    let divide = |may_merge| Func {
        body: LaunchSplitter { func, may_merge }.build_steps(&func.body, &Constraints::default()),
        ..func.clone()
    };
    let has_no_inner_block_loop = |stmt| !Grid::from_stmt(stmt).body.iter().any(has_block_loop);
    let merged = divide(true);
    // Merging moves temporaries to other loops, where their privatization must be proved again.
    let is_unchanged = merged.body.len() == func.body.len() && func.body.iter().all(has_no_inner_block_loop);
    Ok(if is_unchanged || check_concurrency(&merged).is_ok() { merged } else { divide(false) })
}

fn get_block_axis(kind: LoopKind) -> Option<usize> {
    if let LoopKind::Bound(Thread::Block(dimension)) = kind { Some(dimension as usize) } else { None }
}

fn has_block_loop(stmt: &Stmt) -> bool {
    contains_stmt(stmt, |stmt| matches!(stmt, Stmt::Loop(x) if get_block_axis(x.kind).is_some()))
}

fn is_launch_invariant(extent: &Index) -> bool {
    !extent.has_var_where(&mut |var| !var.is_size())
}

struct LaunchSplitter<'a> {
    func: &'a Func,
    may_merge: bool,
}

impl LaunchSplitter<'_> {
    fn build_steps(&self, mut stmts: &[Stmt], constraints: &Constraints) -> Vec<Stmt> {
        let mut steps = Vec::new();
        while let Some(group) = stmts.split_off(..count_stmts_in_launch(stmts).max(1)) {
            match Some(group)
                .filter(|group| group.len() > 1)
                .and_then(|group| self.try_merge_launches(group, constraints))
            {
                Some(launch) => steps.push(launch),
                None => steps.extend(group.iter().map(|stmt| self.build_step(stmt, constraints))),
            }
        }
        steps
    }

    fn build_step(&self, stmt: &Stmt, constraints: &Constraints) -> Stmt {
        let (grid, stmt_slice) = (Grid::from_stmt(stmt), std::slice::from_ref(stmt));
        let has_non_global_buffer =
            || find_accessed_buffers(stmt_slice).iter().any(|buffer| buffer.scope() != Scope::Global);
        match stmt {
            _ if !grid.body.iter().any(has_block_loop) => wrap_in_launch(vec![stmt.clone()]),
            Stmt::Loop(x) if !matches!(x.kind, LoopKind::Bound(_)) && is_launch_invariant(&x.extent) => {
                let merged =
                    has_non_global_buffer().then(|| self.try_merge_launches(stmt_slice, constraints)).flatten();
                let body = || self.build_steps(&x.body, &constraints.with_bound_var(&x.var, &x.extent));
                merged.unwrap_or_else(|| build_loop(LoopKind::Serial, &x.var, &x.extent, body()))
            }
            _ => self.try_merge_launches(stmt_slice, constraints).unwrap_or_else(|| {
                let wrap = |body, x: &&Loop| vec![Loop { body, ..Loop::clone(x) }.into()];
                wrap_in_launch(grid.loops.iter().rev().fold(serialize_block_loops(grid.body), wrap))
            }),
        }
    }

    /// Merges `stmts` into one launch, as large as the largest nest, if its blocks then have no conflicting accesses.
    fn try_merge_launches(&self, stmts: &[Stmt], constraints: &Constraints) -> Option<Stmt> {
        let mut hoister = BlockLoopHoister { vars: AXES.map(|_| Var::new("block")), extents: Default::default() };
        let body = hoister.hoist_block_loops(stmts, [false; 3], constraints, &[]).filter(|_| self.may_merge)?;
        let wrap = |body, axis: usize| match &hoister.extents[axis] {
            Some(extent) => {
                vec![build_loop(LoopKind::Bound(Thread::Block(AXES[axis])), &hoister.vars[axis], extent, body)]
            }
            None => substitute_vars(&body, &[(hoister.vars[axis].clone(), Index::ZERO)]),
        };
        let (nest, depth) = ((0..3).fold(body, wrap), hoister.extents.iter().flatten().count());
        let is_conflict_free = |buffer: &Buffer| {
            are_independent(&collect_accesses_in(&nest, std::slice::from_ref(buffer)), 0..depth)
                || self.is_block_private(buffer)
        };
        find_written_buffers(stmts).iter().all(is_conflict_free).then(|| wrap_in_launch(nest))
    }

    /// Whether each block already has its own copy of `buffer`.
    fn is_block_private(&self, buffer: &Buffer) -> bool {
        let buffer_accesses = collect_accesses(self.func, &[], std::slice::from_ref(buffer));
        let depth = compute_privatization_depth(&buffer_accesses);
        let is_inside = |access: &Access| {
            access.context.iter_vars[depth..].iter().all(|x| x.kind.and_then(get_block_axis).is_none())
        };
        self.func.temps.contains(buffer) && buffer_accesses.iter().all(is_inside)
    }
}

/// Counts the leading statements that pass data through shared or local buffers, and so need one launch.
fn count_stmts_in_launch(stmts: &[Stmt]) -> usize {
    let get_non_global_buffers =
        |stmt| find_accessed_buffers(std::slice::from_ref(stmt)).into_iter().filter(|x| x.scope() != Scope::Global);
    let (mut count, mut stmt_index) = (1, 0);
    while stmt_index < count.min(stmts.len()) {
        for buffer in get_non_global_buffers(&stmts[stmt_index]) {
            let last = stmts.iter().rposition(|later| get_non_global_buffers(later).any(|other| other == buffer));
            count = count.max(last.map_or(0, |last| last + 1));
        }
        stmt_index += 1;
    }
    count
}

fn wrap_in_launch(body: Vec<Stmt>) -> Stmt {
    build_loop(LoopKind::Bound(Thread::Block(Dimension::Z)), &Var::new("launch"), 1, body)
}

fn serialize_block_loops(stmts: &[Stmt]) -> Vec<Stmt> {
    let unbound = |stmt: &Stmt| match stmt {
        Stmt::Loop(x) if get_block_axis(x.kind).is_some() => {
            build_loop(LoopKind::Serial, &x.var, &x.extent, serialize_block_loops(&x.body))
        }
        _ => stmt.map_bodies(&mut serialize_block_loops),
    };
    stmts.iter().map(unbound).collect()
}

/// Replaces block loops with guards on the launch's own axes.
struct BlockLoopHoister {
    vars: PerAxis<Var>,
    extents: PerAxis<Option<Index>>,
}

impl BlockLoopHoister {
    /// `inner` lists the variables that the launch binds around `stmts`.
    fn hoist_block_loops(
        &mut self,
        stmts: &[Stmt],
        bound: PerAxis<bool>,
        constraints: &Constraints,
        inner: &[Var],
    ) -> Option<Vec<Stmt>> {
        let mut hoisted = Vec::new();
        for stmt in stmts {
            let (mut constraints, mut inner, mut bound) = (constraints.clone(), inner.to_vec(), bound);
            if !has_block_loop(stmt) || is_data_dependent(stmt) {
                let first_block_conds =
                    (0..3).filter(|axis| !bound[*axis]).map(|axis| Index::from(&self.vars[axis]).equals(0));
                hoisted.extend(wrap_in_guard(
                    Cond::all(first_block_conds),
                    serialize_block_loops(std::slice::from_ref(stmt)),
                ));
                continue;
            }
            match stmt {
                Stmt::Loop(x) if let Some(axis) = get_block_axis(x.kind) => {
                    let max_extent = constraints
                        .compute_upper_bound(&x.extent, &inner)
                        .filter(|max_extent| is_launch_invariant(max_extent) && !bound[axis])?;
                    self.extents[axis] = Some(self.extents[axis].as_ref().unwrap_or(&Index::ONE).clamp_min(max_extent));
                    bound[axis] = true;
                    constraints.bind_var(&x.var, &x.extent);
                    inner.push(x.var.clone());
                    let (body, block_index) =
                        (self.hoist_block_loops(&x.body, bound, &constraints, &inner)?, Index::from(&self.vars[axis]));
                    hoisted.extend(wrap_in_guard(
                        block_index.less_than(&x.extent),
                        substitute_vars(&body, &[(x.var.clone(), block_index)]),
                    ));
                    continue;
                }
                Stmt::Loop(x) => {
                    constraints.bind_var(&x.var, &x.extent);
                    inner.push(x.var.clone());
                }
                Stmt::Block(block) => block.axes.iter().for_each(|axis| {
                    constraints.bind_range(&axis.var, &axis.binding, &axis.binding);
                    inner.push(axis.var.clone());
                }),
                _ => {}
            }
            let mut succeeded = true;
            hoisted.push(stmt.map_bodies(&mut |body| {
                self.hoist_block_loops(body, bound, &constraints, &inner).unwrap_or_else(|| {
                    succeeded = false;
                    Vec::new()
                })
            }));
            succeeded.then_some(())?;
        }
        Some(hoisted)
    }
}
