//! Statements and control flow.

use inkwell::IntPredicate;
use inkwell::values::InstructionOpcode;
use tilery_ir::{LoopKind, Stmt, Var};

use super::builder::{Value, unwrap_build_result};
use super::emitter::{Emitter, Scope};
use crate::gpu::StoreMode;

impl<'c> Emitter<'c, '_, '_> {
    pub fn emit_stmts(&mut self, stmts: &[Stmt]) {
        stmts.iter().for_each(|stmt| self.emit_stmt(stmt));
    }

    fn emit_stmt(&mut self, stmt: &Stmt) {
        // An earlier statement may have changed what an expression reads.
        self.values = vec![Default::default()];
        match stmt {
            Stmt::Store(x) if matches!(self.mode, StoreMode::Regular | StoreMode::Async) => self.emit_store(x),
            Stmt::Store(x) => self.emit_warp_instruction(x),
            Stmt::Prefetch(x) => self.emit_prefetch(x),
            Stmt::Call(x) => self.emit_external_call(x),
            Stmt::Loop(x) if x.kind == LoopKind::Parallel && !self.is_gpu() => self.emit_parallel_loop(x),
            Stmt::If(x) => {
                self.emit_compound_stmt(stmt, &|this, branch| this.emit_stmts([&x.then, &x.otherwise][branch]))
            }
            Stmt::Let(x) => self.emit_compound_stmt(stmt, &|this, _| this.emit_stmts(&x.body)),
            Stmt::Checked(x) => self.emit_compound_stmt(stmt, &|this, _| this.emit_stmts(&x.body)),
            Stmt::Loop(x) => self.emit_compound_stmt(stmt, &|this, _| this.emit_stmts(&x.body)),
            Stmt::Block(_) => unreachable!("lowering removes blocks"),
        }
    }

    /// Emits a branch, binding or loop. `body` emits its first or second statement list, by index.
    pub fn emit_compound_stmt(&mut self, header: &Stmt, body: &dyn Fn(&mut Self, usize)) {
        self.values = vec![Default::default()];
        let emit_first_body = |this: &mut Self| body(this, 0);
        match header {
            Stmt::If(x) => {
                let cond = self.emit_expr(&x.cond);
                self.emit_if_else(cond, body);
            }
            Stmt::Let(x) => {
                let value = self.emit_expr(&x.value);
                self.emit_in_scope(Scope::from_binding(&x.local.id, value), emit_first_body);
            }
            Stmt::Checked(x) => {
                let placeholder = self.builder.get_constant(false.into());
                let mut body = |this: &mut Self| {
                    emit_first_body(this);
                    placeholder
                };
                self.emit_checked_index(&x.index, &mut body, placeholder);
            }
            Stmt::Loop(x) if let (LoopKind::Vectorized, Some(count @ 2..)) = (x.kind, x.extent.as_const()) => {
                self.lanes = Some((x.var.clone(), count as u32));
                self.emit_in_scope(
                    Scope::from_binding(&x.var, self.builder.get_int_vector(self.kernel.index_type, 0..count)),
                    emit_first_body,
                );
                self.lanes = None;
            }
            Stmt::Loop(x) => {
                let end = self.emit_index(&x.extent);
                self.emit_serial_loop(&x.var, self.get_index_constant(0), end, emit_first_body);
            }
            _ => unreachable!("only branches, bindings and loops have bodies"),
        }
    }

    pub fn emit_serial_loop(&mut self, var: &Var, begin: Value<'c>, end: Value<'c>, body: impl FnOnce(&mut Self)) {
        let (preheader, header) = (self.builder.get_insert_block(), self.builder.append_block());
        self.builder.position_at_end(header);
        let counter = unwrap_build_result(self.builder.raw.build_phi(begin.get_type(), ""));
        let scope = Scope { preheader: Some(preheader), ..Scope::from_binding(var, counter.as_basic_value()) };
        self.emit_in_scope(scope, body);
        let next =
            self.builder.build_binary(InstructionOpcode::Add, counter.as_basic_value(), self.get_index_constant(1));
        counter.add_incoming(&[(&begin, preheader), (&next, self.builder.get_insert_block())]);
        let exit = self.builder.append_block();
        self.builder.build_conditional_branch(
            self.builder.build_int_compare(IntPredicate::NE, next, end),
            header,
            exit,
        );

        self.builder.position_at_end(preheader);
        let entered = self.builder.build_int_compare(IntPredicate::SLT, begin, end);
        match entered.into_int_value().get_zero_extended_constant() {
            Some(1) => self.builder.build_jump(header),
            _ => self.builder.build_conditional_branch(entered, header, exit),
        }
        self.builder.position_at_end(exit);
    }

    pub fn emit_if_else(&mut self, cond: Value<'c>, body: &dyn Fn(&mut Self, usize)) {
        if cond.is_vector_value() {
            self.emit_masked(cond, |this| body(this, 0));
            return self.emit_masked(self.builder.build_not(cond), |this| body(this, 1));
        }
        let (then, otherwise, merge_block) =
            (self.builder.append_block(), self.builder.append_block(), self.builder.append_block());
        self.builder.build_conditional_branch(cond, then, otherwise);
        for (branch, block) in [then, otherwise].into_iter().enumerate() {
            self.builder.position_at_end(block);
            self.emit_in_scope(Scope::default(), |this| body(this, branch));
            self.builder.build_jump(merge_block);
        }
        self.builder.position_at_end(merge_block);
    }

    /// Emits a branch on the scalar `cond`, and returns the phi of the two values that `emit` generates.
    pub fn emit_branch_with_phi(
        &mut self,
        cond: Value<'c>,
        emit: [&mut dyn FnMut(&mut Self) -> Value<'c>; 2],
    ) -> Value<'c> {
        let (starts, merge_block) =
            ([self.builder.append_block(), self.builder.append_block()], self.builder.append_block());
        self.builder.build_conditional_branch(cond, starts[0], starts[1]);
        let mut ends = Vec::new();
        for (start, emit) in starts.into_iter().zip(emit) {
            self.builder.position_at_end(start);
            ends.push((self.emit_in_scope(Scope::default(), emit), self.builder.get_insert_block()));
        }
        let lanes = ends.iter().find_map(|(value, _)| super::builder::get_lane_count(*value));
        for (value, block) in &mut ends {
            self.builder.position_at_end(*block);
            *value = self.builder.build_splat(*value, lanes);
            self.builder.build_jump(merge_block);
        }
        self.builder.position_at_end(merge_block);
        let merged = unwrap_build_result(self.builder.raw.build_phi(ends[0].0.get_type(), ""));
        ends.iter().for_each(|(value, block)| merged.add_incoming(&[(value, *block)]));
        merged.as_basic_value()
    }
}
