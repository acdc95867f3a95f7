//! Loop versioning: emits a tile whose guards are not always true twice, without them and as a boundary version.
//!
//! A tile is a nest of unrolled and vectorized loops. With static sizes, the boundary version loses its guards too.

use std::cell::RefCell;
use std::ops::Range;

use tilery_ir::{Buffer, Cond, Constraints, Expr, ExprKind, If, Index, Loop, LoopKind, Stmt, Var};

use super::simplify::{get_branch_constraints, simplify_stmts};
use super::transpose::transpose_in_registers;
use super::unroll::{estimate_code_size, unroll_loop};

/// The maximum total code size of all the versions of a statement list.
const MAX_VERSIONED_CODE_SIZE: i64 = 30_000;

/// Selects the guards for which versioning is profitable.
#[derive(Clone, Copy, PartialEq)]
pub enum VersioningPolicy {
    AllGuards,
    /// Only guards that differ between vector lanes. A GPU predicates the rest at no cost.
    LaneMasksOnly,
}

/// Versions and unrolls the tiles of `body`. Also returns the stack buffers that it added.
pub fn version_and_unroll_tiles(
    body: &[Stmt],
    constraints: &Constraints,
    policy: VersioningPolicy,
) -> (Vec<Stmt>, Vec<Buffer>) {
    let tiles = RefCell::default();
    let body = TileVersioner {
        constraints: constraints.clone(),
        deferred_conds: Vec::new(),
        version_count: 1,
        policy,
        transpose_buffers: &tiles,
    }
    .rewrite_stmts(body);
    (body, tiles.into_inner())
}

#[derive(Clone)]
struct TileVersioner<'a> {
    transpose_buffers: &'a RefCell<Vec<Buffer>>,
    policy: VersioningPolicy,
    constraints: Constraints,
    /// The conditions that a boundary version leaves to run time.
    deferred_conds: Vec<Cond>,
    /// The number of versions of this code so far.
    version_count: i64,
}

/// A guard in a tile, as conditions on the variables outside the tile.
struct TileGuard {
    /// The condition under which the guard is true in the whole tile.
    full_tile_cond: Cond,
    /// The condition under which the guard is true anywhere in the tile.
    nonempty_tile_cond: Cond,
    /// The statements that have the guard.
    span: Range<usize>,
}

impl VersioningPolicy {
    fn is_tile(self, x: &Loop) -> bool {
        x.kind == LoopKind::Vectorized || x.kind == LoopKind::Unrolled && self == VersioningPolicy::AllGuards
    }
}

impl TileVersioner<'_> {
    fn rewrite_stmts(&self, stmts: &[Stmt]) -> Vec<Stmt> {
        let mut guards = self.find_tile_guards(stmts);
        guards.sort_by_key(|guard| std::cmp::Reverse(guard.span.len()));
        let Some(span) = guards.first().map(|guard| guard.span.clone()) else {
            return stmts.iter().flat_map(|stmt| self.rewrite_stmt(stmt)).collect();
        };
        guards.retain(|guard| guard.span == span);
        // A bound on one variable often makes it constant in the boundary version, so it is versioned separately.
        if let Some(simple_index) = guards.iter().position(|guard| is_simple_bound(&guard.full_tile_cond)) {
            guards = vec![guards.swap_remove(simple_index)];
        }
        let versions = self.build_versions(&stmts[span.clone()], &guards);
        [self.rewrite_stmts(&stmts[..span.start]), versions, self.rewrite_stmts(&stmts[span.end..])].concat()
    }

    fn build_versions(&self, stmts: &[Stmt], guards: &[TileGuard]) -> Vec<Stmt> {
        let mut inner = self.clone();
        inner.deferred_conds.extend(guards.iter().map(|boundary| boundary.full_tile_cond.clone()));
        if estimate_code_size(stmts).saturating_mul(self.version_count + 1) > MAX_VERSIONED_CODE_SIZE {
            return inner.rewrite_stmts(stmts);
        }
        inner.version_count += 1;
        let is_full = Cond::all(guards.iter().map(|boundary| boundary.full_tile_cond.clone()));
        let is_nonempty = if let [boundary] = guards { boundary.nonempty_tile_cond.clone() } else { Cond::TRUE };
        inner.build_branch(is_full, stmts, |boundary| {
            boundary.build_branch(is_nonempty, stmts, |outside| outside.specialize_stmts(stmts))
        })
    }

    /// Builds a branch on `cond`, with `stmts` specialized for it and `otherwise` as the alternative.
    fn build_branch(
        &self,
        cond: Cond,
        stmts: &[Stmt],
        otherwise: impl FnOnce(&TileVersioner) -> Vec<Stmt>,
    ) -> Vec<Stmt> {
        let assuming =
            |cond: &Cond| TileVersioner { constraints: self.constraints.with_assumption(cond), ..self.clone() };
        match self.constraints.simplify_cond(&cond) {
            Cond::Const(true) => self.specialize_stmts(stmts),
            Cond::Const(false) => otherwise(self),
            cond => {
                let (then, otherwise) = (assuming(&cond).specialize_stmts(stmts), otherwise(&assuming(&!&cond)));
                vec![If { cond: cond.into(), then, otherwise }.into()]
            }
        }
    }

    fn specialize_stmts(&self, stmts: &[Stmt]) -> Vec<Stmt> {
        self.rewrite_stmts(&simplify_stmts(stmts, &self.constraints))
    }

    fn rewrite_stmt(&self, stmt: &Stmt) -> Vec<Stmt> {
        let with_constraints = |constraints: Constraints| TileVersioner { constraints, ..self.clone() };
        let inner = match stmt {
            Stmt::Loop(x) if x.kind == LoopKind::Unrolled => {
                let staged = (self.policy == VersioningPolicy::AllGuards)
                    .then(|| transpose_in_registers(x, &mut self.transpose_buffers.borrow_mut()));
                if let Some(staged) = staged.flatten() {
                    return self.rewrite_stmts(&staged);
                }
                let Some(iterations) = unroll_loop(x) else {
                    return self.rewrite_stmt(&Loop { kind: LoopKind::Serial, ..Loop::clone(x) }.into());
                };
                return self.specialize_stmts(&iterations);
            }
            Stmt::If(x) => {
                let [then, otherwise] = get_branch_constraints(&x.cond, &self.constraints).map(with_constraints);
                return vec![
                    If {
                        cond: x.cond.clone(),
                        then: then.rewrite_stmts(&x.then),
                        otherwise: otherwise.rewrite_stmts(&x.otherwise),
                    }
                    .into(),
                ];
            }
            Stmt::Loop(x) => with_constraints(self.constraints.with_bound_var(&x.var, &x.extent)),
            Stmt::Checked(x) => with_constraints(self.constraints.with_bound_var(&x.index.var, &x.index.extent)),
            _ => self.clone(),
        };
        vec![stmt.map_bodies(&mut |body| inner.rewrite_stmts(body))]
    }

    /// Finds the guards to version at this level: those that several statements share, or whose tile starts here.
    fn find_tile_guards(&self, stmts: &[Stmt]) -> Vec<TileGuard> {
        let mut guards: Vec<TileGuard> = Vec::new();
        for (stmt_index, stmt) in stmts.iter().enumerate() {
            let mut collector =
                GuardCollector { policy: self.policy, tile: Vec::new(), non_tile_vars: Vec::new(), guards: Vec::new() };
            collector.visit_stmt(stmt);
            for (full_tile_cond, nonempty_tile_cond) in collector.guards {
                match guards.iter_mut().find(|guard| guard.full_tile_cond == full_tile_cond) {
                    Some(guard) => guard.span.end = stmt_index + 1,
                    None => {
                        guards.push(TileGuard { full_tile_cond, nonempty_tile_cond, span: stmt_index..stmt_index + 1 })
                    }
                }
            }
        }
        guards.retain(|guard| {
            let is_at_this_level =
                guard.span.len() > 1 || matches!(&stmts[guard.span.start], Stmt::Loop(x) if self.policy.is_tile(x));
            is_at_this_level
                && !self.deferred_conds.contains(&guard.full_tile_cond)
                && !self.constraints.can_prove(&!&guard.full_tile_cond)
        });
        guards
    }
}

fn is_simple_bound(cond: &Cond) -> bool {
    matches!(cond, Cond::NonNegative(index) if index.count_atoms() == 1)
}

/// Finds the guards in the tiles of one statement.
struct GuardCollector {
    policy: VersioningPolicy,
    tile: Vec<(Var, Index)>,
    /// Variables that are bound inside the statement and are not part of a tile.
    non_tile_vars: Vec<Var>,
    guards: Vec<(Cond, Cond)>,
}

impl GuardCollector {
    fn visit_stmt(&mut self, stmt: &Stmt) {
        let depths = (self.tile.len(), self.non_tile_vars.len());
        match stmt {
            Stmt::Loop(x) if self.policy.is_tile(x) => self.tile.push((x.var.clone(), x.extent.clone())),
            Stmt::Loop(x) => self.non_tile_vars.push(x.var.clone()),
            Stmt::Checked(x) => self.non_tile_vars.push(x.index.var.clone()),
            Stmt::If(x) => self.record_guard(&x.cond, true),
            _ => {}
        }
        if let Some(expr) = stmt.get_expr().filter(|_| !self.tile.is_empty()) {
            let mut conds = Vec::new();
            expr.walk(&mut |node| match node.kind() {
                ExprKind::IfThenElse([cond, ..]) => conds.push(cond),
                ExprKind::Checked(index, _) => self.non_tile_vars.push(index.var.clone()),
                // The guards of a rare path are not worth a version.
                ExprKind::Sum(_, _, term) => term.walk(&mut |inner| {
                    if let ExprKind::IfThenElse([rare, ..]) = inner.kind() {
                        conds.retain(|cond| *cond != rare);
                    }
                }),
                _ => {}
            });
            conds.into_iter().for_each(|cond| self.record_guard(cond, false));
        }
        stmt.iter_children().for_each(|child| self.visit_stmt(child));
        self.tile.truncate(depths.0);
        self.non_tile_vars.truncate(depths.1);
    }

    fn record_guard(&mut self, cond: &Expr, skips_statements: bool) {
        let Some(cond) = cond.as_cond().filter(|_| !self.tile.is_empty()) else { return };
        let mut constraints = Constraints::new_shallow();
        self.tile.iter().for_each(|(var, extent)| constraints.bind_var(var, extent));
        let vars: Vec<Var> = self.tile.iter().map(|(var, _)| var.clone()).collect();
        let conjuncts =
            cond.get_conjuncts().iter().filter(|part| !part.has_var_where(&mut |var| self.non_tile_vars.contains(var)));
        let (varying, uniform): (Vec<&Cond>, Vec<&Cond>) =
            conjuncts.partition(|part| part.has_var_where(&mut |var| vars.contains(var)));
        if !uniform.is_empty() && self.policy == VersioningPolicy::AllGuards {
            self.guards.push((Cond::all(uniform.into_iter().cloned()), Cond::TRUE));
        }
        for part in varying {
            let Cond::NonNegative(index) = part else { continue };
            let full_tile_cond =
                constraints.compute_lower_bound(index, &vars).map_or(Cond::FALSE, Cond::new_non_negative);
            let nonempty_tile_cond = constraints
                .compute_upper_bound(index, &vars)
                .filter(|_| skips_statements)
                .map_or(Cond::TRUE, Cond::new_non_negative);
            if !matches!(full_tile_cond, Cond::Const(_)) {
                self.guards.push((full_tile_cond, nonempty_tile_cond));
            }
        }
    }
}
