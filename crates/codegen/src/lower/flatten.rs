//! Removes blocks, flattens buffer accesses, and decides each loop's final kind.

use tilery_ir::{
    Block, Buffer, Checked, CheckedIndex, Cond, Constraints, Expr, ExprKind, If, Index, Let, Loop, LoopKind, Prefetch,
    Stmt, Store, Var,
};

use super::storage::StoragePlan;
use super::vectorize::can_vectorize;

/// A vectorized loop longer than this many registers is strip-mined to one register.
const MAX_VECTOR_REGISTERS: i64 = 8;

pub fn flatten_stmts(stmts: &[Stmt], storage: &StoragePlan, lanes: i64, constraints: Constraints) -> Vec<Stmt> {
    Flattener { storage, lane_count: lanes, constraints, bindings: Vec::new(), in_parallel: false }.flatten_stmts(stmts)
}

#[derive(Clone)]
struct Flattener<'a> {
    storage: &'a StoragePlan,
    lane_count: i64,
    constraints: Constraints,
    /// The axes of the enclosing blocks, in terms of loops.
    bindings: Vec<(Var, Index)>,
    in_parallel: bool,
}

/// Wraps `body` in a branch on `cond`, unless that is always true.
pub fn wrap_in_guard(cond: Cond, body: Vec<Stmt>) -> Vec<Stmt> {
    if cond.is_true() { body } else { vec![If { cond: cond.into(), then: body, otherwise: vec![] }.into()] }
}

impl Flattener<'_> {
    fn flatten_stmts(&self, stmts: &[Stmt]) -> Vec<Stmt> {
        stmts.iter().flat_map(|stmt| self.flatten_stmt(stmt)).collect()
    }

    fn flatten_stmt(&self, stmt: &Stmt) -> Vec<Stmt> {
        vec![match stmt {
            Stmt::Block(block) => return self.flatten_block(block),
            Stmt::Loop(x) => self.flatten_loop(x),
            Stmt::Store(x) => {
                let (buffer, offset) = self.flatten_access(
                    &x.buffer,
                    &x.indices.iter().map(|i| self.substitute_bindings(i)).collect::<Vec<_>>(),
                );
                Store { buffer, indices: vec![offset], value: self.flatten_expr(&x.value) }.into()
            }
            Stmt::If(x) => If {
                cond: self.flatten_expr(&x.cond),
                then: self.flatten_stmts(&x.then),
                otherwise: self.flatten_stmts(&x.otherwise),
            }
            .into(),
            Stmt::Let(x) => {
                Let { local: x.local.clone(), value: self.flatten_expr(&x.value), body: self.flatten_stmts(&x.body) }
                    .into()
            }
            Stmt::Checked(x) => {
                let (value, extent) = (self.flatten_expr(&x.index.value), self.substitute_bindings(&x.index.extent));
                Checked { index: CheckedIndex { value, extent, ..x.index.clone() }, body: self.flatten_stmts(&x.body) }
                    .into()
            }
            Stmt::Call(x) => x.map_buffers(|buffer| self.storage.layouts[buffer].flat.clone()).into(),
            Stmt::Prefetch(x) => Prefetch {
                buffer: self.storage.layouts[&x.buffer].flat.clone(),
                offset: self.substitute_bindings(&x.offset),
            }
            .into(),
        }]
    }

    fn flatten_block(&self, block: &Block) -> Vec<Stmt> {
        let mut inner = self.clone();
        for axis in &block.axes {
            inner.bindings.push((axis.var.clone(), inner.substitute_bindings(&axis.binding)));
        }
        let [predicate, init_cond] = [&block.predicate, &block.build_init_cond()]
            .map(|cond| cond.map_indices(&mut |i| inner.substitute_bindings(i)));
        let init =
            if block.init.is_empty() { vec![] } else { wrap_in_guard(init_cond, inner.flatten_stmts(&block.init)) };
        wrap_in_guard(predicate, [init, inner.flatten_stmts(&block.body)].concat())
    }

    fn flatten_loop(&self, x: &Loop) -> Stmt {
        let extent = self.constraints.simplify_index(&self.substitute_bindings(&x.extent));
        let mut inner = self.clone();
        inner.constraints.bind_var(&x.var, &extent);
        inner.in_parallel |= x.kind == LoopKind::Parallel;
        let body = inner.flatten_stmts(&x.body);
        let build_loop =
            |kind, extent, body| Stmt::from(Loop { kind, ..Loop::new_serial(x.var.clone(), extent, body) });
        let (LoopKind::Unrolled | LoopKind::Vectorized, Some(max_extent)) =
            (x.kind, self.constraints.compute_interval(&extent).get_finite_max())
        else {
            return build_loop(
                if inner.in_parallel && !self.in_parallel { LoopKind::Parallel } else { LoopKind::Serial },
                extent,
                body,
            );
        };
        if x.kind == LoopKind::Vectorized && (self.has_buffer_per_iteration(x) || !can_vectorize(&x.var, &body)) {
            return build_loop(LoopKind::Serial, extent, body);
        }
        let body = wrap_in_guard(Index::from(&x.var).less_than(&extent), body);
        if x.kind == LoopKind::Unrolled || max_extent <= MAX_VECTOR_REGISTERS * self.lane_count {
            return build_loop(x.kind, max_extent.into(), body);
        }
        let outer_var = x.var.duplicate();
        let fused_index = &outer_var * self.lane_count + &x.var;
        let body =
            body.iter().map(|stmt| stmt.map_indices(&mut |index| index.replace_var(&x.var, &fused_index))).collect();
        Loop::new_serial(
            outer_var,
            extent.div_ceil(self.lane_count),
            vec![build_loop(x.kind, self.lane_count.into(), body)],
        )
        .into()
    }

    fn has_buffer_per_iteration(&self, x: &Loop) -> bool {
        let is_allocation_scope =
            |var: &Var| self.storage.layouts.values().any(|layout| layout.scope_loop.as_ref() == Some(var));
        let mut found = is_allocation_scope(&x.var);
        x.body.iter().for_each(|stmt| {
            stmt.walk(&mut |stmt| found |= matches!(stmt, Stmt::Loop(x) if is_allocation_scope(&x.var)))
        });
        found
    }

    fn substitute_bindings(&self, index: &Index) -> Index {
        index
            .substitute(&|var| self.bindings.iter().rev().find(|(axis, _)| axis == var).map(|(_, value)| value.clone()))
    }

    fn flatten_expr(&self, expr: &Expr) -> Expr {
        expr.map_indices(&mut |index| self.substitute_bindings(index)).replace_nodes(&mut |node| match node.kind() {
            ExprKind::Load(buffer, indices) => {
                let (flat, offset) = self.flatten_access(buffer, indices);
                Some(flat.at([offset]))
            }
            _ => None,
        })
    }

    fn flatten_access(&self, buffer: &Buffer, indices: &[Index]) -> (Buffer, Index) {
        let layout = &self.storage.layouts[buffer];
        (layout.flat.clone(), layout.compute_offset(indices, |index| self.constraints.simplify_index(index)))
    }
}
