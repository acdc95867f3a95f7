//! Emits expressions, with common subexpression reuse, lazy branches and runtime checks.

use inkwell::IntPredicate;
use inkwell::values::InstructionOpcode::{BitCast, SExt, Trunc};
use tilery_ir::{BinaryOp, CheckedIndex, DType, Expr, ExprKind, Index, Local, Var};

use super::builder::{Value, get_lane_count};
use super::emitter::{Emitter, Scope};
use crate::lower::{get_identity_element, legalize_op};

/// A lazy branch of more nodes than this is skipped when no lane takes it.
const MAX_SPECULATED_NODES: usize = 24;

impl<'c> Emitter<'c, '_, '_> {
    pub fn emit_expr(&mut self, expr: &Expr) -> Value<'c> {
        if let Some(cached) = self.values.iter().rev().find_map(|values| values.get(expr)) {
            return *cached;
        }
        let value = match legalize_op(expr).filter(|_| !self.has_instruction(expr)) {
            Some(legalized) => {
                // Operands first, so that a lazy branch of the expansion does not repeat them.
                expr.iter_operands().for_each(|operand| _ = self.emit_expr(operand));
                self.emit_expr(&legalized)
            }
            None => self.emit_expr_node(expr),
        };
        self.values.last_mut().map(|values| values.insert(expr.clone(), value));
        value
    }

    fn emit_expr_node(&mut self, expr: &Expr) -> Value<'c> {
        match expr.kind() {
            ExprKind::Const(value) => self.builder.get_constant(*value),
            ExprKind::Index(index) => {
                let value = self.emit_index(index);
                self.builder.build_cast(SExt, value, self.builder.get_register_type(DType::I64))
            }
            ExprKind::Cond(cond) => self.emit_cond(cond),
            ExprKind::Local(local) => self.get_var_value(&local.id, local.dtype),
            ExprKind::Load(buffer, indices) => self.emit_load(buffer, &indices[0], None),
            ExprKind::Unary(op, x) => self.emit_unary(*op, x),
            ExprKind::Binary(..) if let Some(sum) = self.emit_dot_instruction(expr) => sum,
            ExprKind::Binary(BinaryOp::DotProduct(dot), [a, b]) => self.emit_expr(&dot.expand_to_shifts(a, b)),
            ExprKind::Binary(op, [a, b]) => self.emit_binary(*op, a, b),
            ExprKind::Compare(op, [a, b]) => self.emit_compare(*op, a, b),
            ExprKind::MulAdd(operands) => {
                let operands = operands.each_ref().map(|operand| self.emit_expr(operand));
                self.builder.build_math_intrinsic("llvm.fma", operands)
            }
            ExprKind::Cast(x) => self.emit_cast(x, expr.dtype()),
            ExprKind::Bitcast(x) => {
                let value = self.emit_expr(x);
                self.builder.build_cast(BitCast, value, self.builder.get_register_type(expr.dtype()))
            }
            ExprKind::Select(operands) => {
                let [cond, then, otherwise] = operands.each_ref().map(|operand| self.emit_expr(operand));
                self.builder.build_select(cond, then, otherwise)
            }
            ExprKind::IfThenElse([cond, then, otherwise]) => self.emit_if_then_else(cond, then, otherwise),
            ExprKind::Checked(index, body) => {
                let skipped = self.builder.get_int_constant(body.dtype(), 0);
                self.emit_checked_index(index, &mut |this| this.emit_expr(body), skipped)
            }
            ExprKind::Sum(var, extent, term) => self
                .emit_in_scope(Scope { is_cold: true, ..Scope::default() }, |this| {
                    this.emit_inline_sum(var, extent, term)
                }),
        }
    }

    fn emit_inline_sum(&mut self, var: &Var, extent: &Index, term: &Expr) -> Value<'c> {
        let (total, lanes) = (Local::new("total", term.dtype()), self.lanes.as_ref().map(|(_, count)| *count));
        let zero = self.builder.build_splat(self.builder.get_int_constant(term.dtype(), 0), lanes);
        let accumulator = self.builder.build_alloca(term.dtype().byte_width() * lanes.unwrap_or(1) as usize);
        self.builder.build_store(accumulator, zero);
        let (extents, updated) = (self.emit_index(extent), Expr::from(total.clone()) + term);
        // The extent may differ between lanes: the loop runs to the largest, under a mask.
        let end = (0..get_lane_count(extents).unwrap_or(0))
            .map(|lane| self.builder.build_extract_element(extents, lane))
            .reduce(|a, b| self.builder.build_math_intrinsic("llvm.smax", [a, b]))
            .unwrap_or(extents);
        let updated = match extents.is_vector_value() {
            true => Expr::if_then_else(Index::from(var).less_than(extent), updated, total.clone().into()),
            false => updated,
        };
        self.emit_serial_loop(var, self.get_index_constant(0), end, |this| {
            let previous = this.builder.build_load(zero.get_type(), accumulator);
            let next = this.emit_in_scope(Scope::from_binding(&total.id, previous), |this| this.emit_expr(&updated));
            this.builder.build_store(accumulator, next);
        });
        self.builder.build_load(zero.get_type(), accumulator)
    }

    fn emit_if_then_else(&mut self, cond: &Expr, then: &Expr, otherwise: &Expr) -> Value<'c> {
        let cond = self.emit_expr(cond);
        if cond.is_vector_value() {
            let [then, otherwise] = [(cond, then), (self.builder.build_not(cond), otherwise)]
                .map(|(lanes, x)| self.emit_masked_expr(lanes, x));
            return self.builder.build_select(cond, then, otherwise);
        }
        self.try_emit_guarded_load(cond, then, otherwise).unwrap_or_else(|| {
            self.emit_branch_with_phi(cond, [&mut |this| this.emit_expr(then), &mut |this| this.emit_expr(otherwise)])
        })
    }

    /// Emits `expr` for the lanes where `cond` is true. The other lanes are unspecified.
    fn emit_masked_expr(&mut self, cond: Value<'c>, expr: &Expr) -> Value<'c> {
        let mut node_count = 0;
        expr.walk(&mut |_| node_count += 1);
        let mut evaluate = |this: &mut Self| this.emit_masked(cond, |this| this.emit_expr(expr));
        if node_count <= MAX_SPECULATED_NODES {
            return evaluate(self);
        }
        let skipped = self.builder.get_int_constant(expr.dtype(), 0);
        self.emit_branch_with_phi(
            self.builder.build_reduce_or(self.apply_lane_mask(cond)),
            [&mut evaluate, &mut |_| skipped],
        )
    }

    /// Emits `body` with `index` bound. The result is `skipped` in a GPU thread that continues after a failed check.
    pub fn emit_checked_index(
        &mut self,
        index: &CheckedIndex,
        body: &mut dyn FnMut(&mut Self) -> Value<'c>,
        skipped: Value<'c>,
    ) -> Value<'c> {
        let (value, extent) =
            (self.emit_expr(&index.value.cast(DType::I64)), self.emit_expr(&index.extent.clamp_min(0).into()));
        let failed = self.builder.build_int_compare(IntPredicate::UGE, value, extent);
        self.emit_runtime_check(failed, &index.error_message);
        let value = self.builder.build_cast(Trunc, value, self.builder.get_register_type(self.kernel.index_type));
        let mut bound = |this: &mut Self| this.emit_in_scope(Scope::from_binding(&index.var, value), &mut *body);
        if self.is_gpu() { self.emit_branch_with_phi(failed, [&mut |_| skipped, &mut bound]) } else { bound(self) }
    }

    /// Whether the target has an instruction for what [`legalize_op`] would expand.
    fn has_instruction(&self, expr: &Expr) -> bool {
        self.is_gpu()
            && expr.dtype() == DType::BF16
            && matches!(expr.kind(), ExprKind::Cast(x) if x.dtype() == DType::F32)
    }

    /// Reduces `operand` over the active lanes into `accumulator`, and returns the scalar result.
    pub fn emit_horizontal_reduction(&mut self, op: BinaryOp, accumulator: &Expr, operand: &Expr) -> Value<'c> {
        let dtype = accumulator.dtype();
        let identity = self.builder.get_constant(get_identity_element(op, dtype));
        let (operand, lanes) = (self.emit_expr(operand), self.lanes.as_ref().map(|(_, count)| *count));
        let operand = self.mask.map_or(operand, |mask| self.builder.build_select(mask, operand, identity));
        let (mut partial, identity) =
            (self.builder.build_splat(operand, lanes), self.builder.build_splat(identity, lanes));
        let combine = |this: &mut Self, operands: [Value<'c>; 2]| {
            let locals = [Local::new("a", dtype), Local::new("b", dtype)];
            let bindings = locals.iter().map(|local| local.id.clone()).zip(operands).collect();
            let [a, b] = locals.map(Expr::from);
            this.emit_in_scope(Scope { bindings, ..Scope::default() }, |this| this.emit_expr(&a.apply_binary(op, &b)))
        };
        if let Some(count) = lanes.filter(|count| !count.is_power_of_two()) {
            partial = self.builder.build_shuffle(
                partial,
                identity,
                (0..count.next_power_of_two()).map(|lane| lane.min(count)),
            );
        }
        while let Some(count @ 2..) = get_lane_count(partial) {
            let halves =
                [0..count / 2, count / 2..count].map(|half| self.builder.build_shuffle(partial, partial, half));
            partial = combine(self, halves);
        }
        let accumulator = self.emit_expr(accumulator);
        combine(self, [accumulator, self.builder.build_extract_element(partial, 0)])
    }
}
