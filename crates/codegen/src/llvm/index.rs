//! Emits indices, addresses and conditions. Each sum is computed once, hoisted out of every loop it is invariant in.
//!
//! Hoisting is safe because they cannot trap, and do not rely on any guard.

use inkwell::IntPredicate;
use inkwell::values::InstructionOpcode::{AShr, Add, And, LShr, Mul, Or, SDiv, Sub, Trunc, UDiv, URem, Xor, ZExt};
use tilery_arith::{Atom, Op, Term};
use tilery_ir::{Buffer, Cond, DType, Index};

use super::builder::Value;
use super::emitter::{CachedValueKind, Emitter};

impl<'c> Emitter<'c, '_, '_> {
    pub fn emit_index(&mut self, index: &Index) -> Value<'c> {
        let constant = self.get_index_constant(index.constant_term());
        if index.terms().is_empty() {
            return constant;
        }
        self.emit_hoisted(CachedValueKind::Value, index, |this, inner, outer| {
            let start = (!outer.is_const(0)).then(|| this.emit_index(outer));
            let terms: Vec<Value> = inner.terms().iter().map(|term| this.emit_term(term)).collect();
            start
                .into_iter()
                .chain(terms)
                .reduce(|sum, term| this.builder.build_binary(Add, sum, term))
                .unwrap_or(constant)
        })
    }

    /// Emits the address of an element; one per lane if `index` differs between lanes.
    pub fn emit_address(&mut self, buffer: &Buffer, index: &Index) -> Value<'c> {
        self.try_emit_swizzled_address(buffer, index).unwrap_or_else(|| self.emit_linear_address(buffer, index))
    }

    pub fn emit_linear_address(&mut self, buffer: &Buffer, index: &Index) -> Value<'c> {
        let element = self.builder.get_memory_type(buffer.dtype());
        if index.is_const(0) {
            return self.get_base_address(buffer);
        }
        if index.constant_term() != 0 {
            let base = self.emit_linear_address(buffer, &index.with_constant_term(0));
            return self.builder.build_gep(element, base, self.get_index_constant(index.constant_term()));
        }
        self.emit_hoisted(CachedValueKind::Address(buffer.clone()), index, |this, inner, outer| {
            let (base, count) = (this.emit_linear_address(buffer, outer), this.emit_index(inner));
            this.builder.build_gep(element, base, count)
        })
    }

    /// Emits a cached value in the outermost scope possible. `emit` receives the terms of the innermost scope that
    /// `index` depends on, and the rest.
    pub fn emit_hoisted(
        &mut self,
        kind: CachedValueKind,
        index: &Index,
        emit: impl FnOnce(&mut Self, &Index, &Index) -> Value<'c>,
    ) -> Value<'c> {
        let key = (kind, index.clone());
        if let Some(cached) = self.scopes.iter().rev().find_map(|scope| scope.cached_values.get(&key)) {
            return *cached;
        }
        let depth = index.terms().iter().map(|term| self.compute_scope_depth(term)).max().unwrap_or(0);
        let (inner, outer) = index.partition_terms(|term| self.compute_scope_depth(term) == depth);
        let outermost = depth.max(self.scopes.iter().rposition(|scope| scope.is_cold).unwrap_or(0));
        let first_loop =
            (outermost + 1..self.scopes.len()).find(|scope_depth| self.scopes[*scope_depth].preheader.is_some());
        let insert_block = self.builder.get_insert_block();
        self.builder.position_at_end(
            first_loop.and_then(|scope_depth| self.scopes[scope_depth].preheader).unwrap_or(insert_block),
        );
        let value = emit(self, &inner, &outer);
        self.builder.position_at_end(insert_block);
        let owner_depth = first_loop.unwrap_or(self.scopes.len()) - 1;
        self.scopes[owner_depth].cached_values.insert(key, value);
        value
    }

    fn compute_scope_depth(&self, term: &Term) -> usize {
        let mut max_depth = 0;
        for atom in &term.factors {
            atom.has_var_where(&mut |var| {
                max_depth = max_depth.max(self.find_binding(var).map_or(0, |(depth, _)| depth));
                false
            });
        }
        max_depth
    }

    pub fn is_lane_varying(&self, index: &Index) -> bool {
        self.lanes.is_some()
            && index.has_var_where(&mut |var| self.find_binding(var).is_some_and(|(_, value)| value.is_vector_value()))
    }

    /// Returns `(stride, first)` if `index` is affine in the lane.
    pub fn match_ramp(&self, index: &Index) -> Option<(Index, Index)> {
        let (lane, _) = self.lanes.as_ref()?;
        index
            .decompose_linear(lane)
            .filter(|(stride, first)| !self.is_lane_varying(stride) && !self.is_lane_varying(first))
    }

    fn emit_term(&mut self, term: &Term) -> Value<'c> {
        let is_single_atom = term.coefficient == 1 && term.factors.len() == 1;
        let mut factors = Vec::new();
        for atom in &term.factors {
            factors.push(match atom {
                Atom::Var(var) => self.get_var_value(var, self.kernel.index_type),
                Atom::Op(op, operands) if is_single_atom => self.emit_index_op(*op, &operands.0, &operands.1),
                Atom::Op(..) => self.emit_index(&atom.clone().into()),
            });
        }
        let coefficient = self.get_index_constant(term.coefficient);
        factors.extend((term.coefficient != 1).then_some(coefficient));
        factors
            .into_iter()
            .reduce(|product, factor| self.builder.build_binary(Mul, product, factor))
            .unwrap_or(coefficient)
    }

    fn emit_index_op(&mut self, op: Op, left: &Index, right: &Index) -> Value<'c> {
        let (a, divisor) = (self.emit_index(left), self.emit_index(right));
        let unsigned = is_trivially_non_negative(left) && is_trivially_non_negative(right);
        if matches!(op, Op::Div | Op::Mod)
            && unsigned
            && !self.is_gpu()
            && right.as_const().is_none()
            && !self.is_lane_varying(left)
            && !self.is_lane_varying(right)
        {
            let quotient = self.emit_division_by_reciprocal(a, right);
            return if op == Op::Div {
                quotient
            } else {
                self.builder.build_binary(Sub, a, self.builder.build_binary(Mul, quotient, divisor))
            };
        }
        let b = &self.builder;
        let int = |value| self.get_index_constant(value);
        let power_of_two = right.as_const().filter(|value| *value > 0 && value.count_ones() == 1);
        let nonzero = || b.build_select(b.build_int_compare(IntPredicate::EQ, divisor, int(0)), int(1), divisor);
        match (op, power_of_two) {
            (Op::Min, _) => b.build_math_intrinsic("llvm.smin", [a, divisor]),
            (Op::Max, _) => b.build_math_intrinsic("llvm.smax", [a, divisor]),
            (Op::Div, Some(power)) => {
                let shift = if unsigned { LShr } else { AShr };
                b.build_binary(shift, a, int(power.trailing_zeros().into()))
            }
            (Op::Mod, Some(power)) => b.build_binary(And, a, int(power - 1)),
            (Op::Div, None) if unsigned => b.build_binary(UDiv, a, nonzero()),
            (Op::Mod, None) if unsigned => b.build_binary(URem, a, nonzero()),
            (Op::Div | Op::Mod, None) => {
                let divisor = nonzero();
                let truncated = b.build_binary(SDiv, a, divisor);
                let remainder = b.build_binary(Sub, a, b.build_binary(Mul, truncated, divisor));
                let signs = b.build_binary(Xor, remainder, divisor);
                let inexact = b.build_int_compare(IntPredicate::NE, remainder, int(0));
                let rounded_up = b.build_binary(And, inexact, b.build_int_compare(IntPredicate::SLT, signs, int(0)));
                let (value, correction) = if op == Op::Div { (truncated, int(-1)) } else { (remainder, divisor) };
                b.build_binary(Add, value, b.build_select(rounded_up, correction, int(0)))
            }
        }
    }

    /// Multiplies by a reciprocal that is computed once. The high word of the product is at most one too small.
    fn emit_division_by_reciprocal(&mut self, dividend: Value<'c>, divisor: &Index) -> Value<'c> {
        let value = self.emit_index(divisor);
        let reciprocal = self.emit_hoisted(CachedValueKind::Reciprocal, divisor, |this, _, _| {
            let [value, one] = [this.emit_index(divisor), this.builder.get_int_constant(DType::I64, 1)];
            let reciprocal = this.builder.build_binary(
                UDiv,
                this.builder.get_int_constant(DType::I64, -1),
                this.builder.build_math_intrinsic("llvm.umax", [value, one]),
            );
            // An identity that is opaque to strength reduction, which would call a 128-bit division.
            this.builder.build_math_intrinsic("llvm.expect", [reciprocal, one])
        });
        let (b, wide) = (&self.builder, self.builder.context.i128_type());
        let product =
            b.build_binary(Mul, b.build_cast(ZExt, dividend, wide.into()), b.build_cast(ZExt, reciprocal, wide.into()));
        // LLVM would treat a logical shift as a 128-bit division, and may rewrite that into a library call.
        let estimate =
            b.build_cast(Trunc, b.build_binary(AShr, product, wide.const_int(64, false).into()), value.get_type());
        let needs_increment = b.build_int_compare(
            IntPredicate::UGE,
            b.build_binary(Sub, dividend, b.build_binary(Mul, estimate, value)),
            value,
        );
        b.build_binary(Add, estimate, b.build_cast(ZExt, needs_increment, value.get_type()))
    }

    pub fn emit_cond(&mut self, cond: &Cond) -> Value<'c> {
        match cond {
            Cond::Const(value) => self.builder.get_constant((*value).into()),
            Cond::NonNegative(index) => self.emit_compare_with_zero(IntPredicate::SGE, index),
            Cond::Zero(index) => self.emit_compare_with_zero(IntPredicate::EQ, index),
            Cond::NonZero(index) => self.emit_compare_with_zero(IntPredicate::NE, index),
            Cond::All(parts) | Cond::Any(parts) => {
                let op = if matches!(cond, Cond::All(_)) { And } else { Or };
                let parts: Vec<Value> = parts.iter().map(|part| self.emit_cond(part)).collect();
                parts
                    .into_iter()
                    .reduce(|a, b| self.builder.build_binary(op, a, b))
                    .expect("a compound condition has parts")
            }
        }
    }

    fn emit_compare_with_zero(&mut self, op: IntPredicate, index: &Index) -> Value<'c> {
        const MAX_MAGNITUDE: i64 = 1 << 30;
        let count = self.lanes.as_ref().map_or(0, |(_, count)| i64::from(*count));
        let ramp = self.match_ramp(index).and_then(|(stride, first)| Some((stride.as_const()?, first)));
        let Some((stride, first)) = ramp.filter(|(stride, _)| *stride != 0 && stride.abs() < MAX_MAGNITUDE / count)
        else {
            let value = self.emit_index(&index.with_constant_term(0));
            return self.builder.build_int_compare(
                op,
                value,
                self.get_index_constant(index.constant_term().wrapping_neg()),
            );
        };
        // A mask of 32-bit lanes fits one register. Clamping keeps every lane's sign.
        let first = self.emit_index(&first.clamp_max(MAX_MAGNITUDE).clamp_min(-MAX_MAGNITUDE));
        let first = self.builder.build_cast(Trunc, first, self.builder.get_memory_type(DType::I32));
        self.builder.build_int_compare(
            op,
            first,
            self.builder.get_int_vector(DType::I32, (0..count).map(|lane| -stride * lane)),
        )
    }
}

/// A syntactic test, which relies on no variable of a kernel being negative.
fn is_trivially_non_negative(index: &Index) -> bool {
    let is_atom_non_negative = |atom: &Atom| match atom {
        Atom::Var(_) => true,
        Atom::Op(op, operands) => match op {
            Op::Div | Op::Min => is_trivially_non_negative(&operands.0) && is_trivially_non_negative(&operands.1),
            Op::Mod => is_trivially_non_negative(&operands.1),
            Op::Max => is_trivially_non_negative(&operands.0) || is_trivially_non_negative(&operands.1),
        },
    };
    index.constant_term() >= 0
        && index.terms().iter().all(|term| term.coefficient > 0 && term.factors.iter().all(is_atom_non_negative))
}
