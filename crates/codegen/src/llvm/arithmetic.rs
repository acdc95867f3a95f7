//! Emits the operations that map to one instruction, or a few. None produces LLVM poison or calls a library.

use inkwell::values::InstructionOpcode as Code;
use inkwell::{FloatPredicate, IntPredicate};
use tilery_base::Isa;
use tilery_ir::{BinaryOp, CompareOp, DType, Expr, Scalar, UnaryOp};

use super::builder::Value;
use super::emitter::Emitter;

impl<'c> Emitter<'c, '_, '_> {
    pub fn emit_unary(&mut self, op: UnaryOp, operand: &Expr) -> Value<'c> {
        let x = self.emit_expr(operand);
        let name = match op {
            UnaryOp::Neg => return self.builder.build_float_neg(x),
            UnaryOp::Not => {
                return self.builder.build_binary(Code::Xor, x, self.builder.get_int_constant(operand.dtype(), -1));
            }
            UnaryOp::Abs => "llvm.fabs",
            UnaryOp::Sqrt => "llvm.sqrt",
            UnaryOp::Floor => "llvm.floor",
            UnaryOp::Ceil => "llvm.ceil",
            UnaryOp::Round => "llvm.roundeven",
            UnaryOp::Trunc => "llvm.trunc",
            _ => unreachable!("{op:?} is expanded"),
        };
        self.builder.build_math_intrinsic(name, [x])
    }

    pub fn emit_binary(&mut self, op: BinaryOp, left: &Expr, right: &Expr) -> Value<'c> {
        if left.dtype().is_float() {
            self.emit_float_binary(op, left, right)
        } else {
            self.emit_integer_binary(op, left, right)
        }
    }

    fn emit_float_binary(&mut self, op: BinaryOp, left: &Expr, right: &Expr) -> Value<'c> {
        if let Some(fused) = self.try_emit_fma(op, left, right) {
            return fused;
        }
        let (a, b) = (self.emit_expr(left), self.emit_expr(right));
        let code = match op {
            BinaryOp::Add => Code::FAdd,
            BinaryOp::Sub => Code::FSub,
            BinaryOp::Mul => Code::FMul,
            BinaryOp::Div => Code::FDiv,
            BinaryOp::Min | BinaryOp::Max
                if self.kernel.target.isa == Isa::Neon || self.is_gpu() && left.dtype() == DType::F32 =>
            {
                return self
                    .builder
                    .build_math_intrinsic(if op == BinaryOp::Min { "llvm.minimum" } else { "llvm.maximum" }, [a, b]);
            }
            BinaryOp::Min | BinaryOp::Max => {
                // The x86 instruction returns its second operand if either is NaN.
                let predicate = if op == BinaryOp::Min { FloatPredicate::OLT } else { FloatPredicate::OGT };
                let is_non_nan_constant = |x: &Expr| x.as_const().is_some_and(|value| !value.to_f64().is_nan());
                let (first, second) = if is_non_nan_constant(left) { (a, b) } else { (b, a) };
                let extremum = self.builder.build_select(
                    self.builder.build_float_compare(predicate, first, second),
                    first,
                    second,
                );
                if is_non_nan_constant(left) || is_non_nan_constant(right) {
                    return extremum;
                }
                if !extremum.is_vector_value() {
                    // A scalar mask would pass through the integer registers.
                    return self.builder.build_select(
                        self.builder.build_float_compare(FloatPredicate::UNO, first, first),
                        first,
                        extremum,
                    );
                }
                // All bits set is a NaN.
                let word =
                    self.builder.get_memory_type(if left.dtype() == DType::F32 { DType::I32 } else { DType::I64 });
                let nan_mask = self.builder.build_cast(
                    Code::SExt,
                    self.builder.build_float_compare(FloatPredicate::UNO, first, first),
                    word,
                );
                let bits = self.builder.build_binary(
                    Code::Or,
                    self.builder.build_cast(Code::BitCast, extremum, word),
                    nan_mask,
                );
                return self.builder.build_cast(Code::BitCast, bits, self.builder.get_memory_type(left.dtype()));
            }
            _ => unreachable!("{op:?} is expanded"),
        };
        self.builder.build_binary(code, a, b)
    }

    fn try_emit_fma(&mut self, op: BinaryOp, left: &Expr, right: &Expr) -> Option<Value<'c>> {
        let operands = match (op, left.as_binary(BinaryOp::Mul), right.as_binary(BinaryOp::Mul)) {
            (BinaryOp::Add, _, Some([a, b])) => [a.clone(), b.clone(), left.clone()],
            (BinaryOp::Add, Some([a, b]), _) => [a.clone(), b.clone(), right.clone()],
            // Fusing one of two equal products would make their difference its rounding error instead of zero.
            (BinaryOp::Sub, None, Some([a, b])) => [-a, b.clone(), left.clone()],
            (BinaryOp::Sub, Some([a, b]), None) if right.as_load().is_none() => [a.clone(), b.clone(), -right],
            _ => return None,
        };
        let operands = operands.each_ref().map(|operand| self.emit_expr(operand));
        Some(self.builder.build_math_intrinsic("llvm.fma", operands))
    }

    fn emit_integer_binary(&mut self, op: BinaryOp, left: &Expr, right: &Expr) -> Value<'c> {
        let (dtype, a, b) = (left.dtype(), self.emit_expr(left), self.emit_expr(right));
        let select_by_sign = |signed, unsigned| if dtype.is_signed() { signed } else { unsigned };
        let code = match op {
            BinaryOp::Add => Code::Add,
            BinaryOp::Sub => Code::Sub,
            BinaryOp::Mul => Code::Mul,
            BinaryOp::And => Code::And,
            BinaryOp::Or => Code::Or,
            BinaryOp::Xor => Code::Xor,
            BinaryOp::Min => {
                return self.builder.build_math_intrinsic(select_by_sign("llvm.smin", "llvm.umin"), [a, b]);
            }
            BinaryOp::Max => {
                return self.builder.build_math_intrinsic(select_by_sign("llvm.smax", "llvm.umax"), [a, b]);
            }
            BinaryOp::Div | BinaryOp::Rem => return self.emit_division(op, dtype, a, b, right.as_const()),
            BinaryOp::Shl | BinaryOp::Shr => return self.emit_shift(op, dtype, a, b),
            _ => unreachable!("{op:?} is expanded"),
        };
        self.builder.build_binary(code, a, b)
    }

    fn emit_division(
        &mut self,
        op: BinaryOp,
        dtype: DType,
        a: Value<'c>,
        b: Value<'c>,
        constant_divisor: Option<Scalar>,
    ) -> Value<'c> {
        let code = match (op, dtype.is_signed()) {
            (BinaryOp::Div, true) => Code::SDiv,
            (BinaryOp::Div, false) => Code::UDiv,
            (_, true) => Code::SRem,
            (_, false) => Code::URem,
        };
        if constant_divisor.is_some_and(|divisor| divisor.to_int() > 0) {
            return self.builder.build_binary(code, a, b);
        }
        let [zero, one, minus_one] = [0, 1, -1].map(|value| self.builder.get_int_constant(dtype, value));
        let is_zero = self.builder.build_int_compare(IntPredicate::EQ, b, zero);
        self.emit_runtime_check(is_zero, "integer division by zero");
        let b = self.builder.build_select(is_zero, one, b);
        if !dtype.is_signed() {
            return self.builder.build_binary(code, a, b);
        }
        // Dividing the minimum integer by -1 would trap.
        let is_minus_one = self.builder.build_int_compare(IntPredicate::EQ, b, minus_one);
        let a = self.builder.build_select(is_minus_one, self.builder.build_binary(Code::Sub, zero, a), a);
        self.builder.build_binary(code, a, self.builder.build_select(is_minus_one, one, b))
    }

    fn emit_shift(&self, op: BinaryOp, dtype: DType, a: Value<'c>, count: Value<'c>) -> Value<'c> {
        let (b, max_shift) = (&self.builder, self.builder.get_int_constant(dtype, i64::from(dtype.bit_width()) - 1));
        let in_range = b.build_int_compare(IntPredicate::ULE, count, max_shift);
        let count = b.build_select(in_range, count, max_shift);
        match op {
            BinaryOp::Shr if dtype.is_signed() => b.build_binary(Code::AShr, a, count),
            BinaryOp::Shr => {
                b.build_select(in_range, b.build_binary(Code::LShr, a, count), b.get_int_constant(dtype, 0))
            }
            _ => b.build_select(in_range, b.build_binary(Code::Shl, a, count), b.get_int_constant(dtype, 0)),
        }
    }

    pub fn emit_compare(&mut self, op: CompareOp, left: &Expr, right: &Expr) -> Value<'c> {
        let (dtype, a, b) = (left.dtype(), self.emit_expr(left), self.emit_expr(right));
        let (float, signed, unsigned) = match op {
            CompareOp::Eq => (FloatPredicate::OEQ, IntPredicate::EQ, IntPredicate::EQ),
            CompareOp::Ne => (FloatPredicate::UNE, IntPredicate::NE, IntPredicate::NE),
            CompareOp::Lt => (FloatPredicate::OLT, IntPredicate::SLT, IntPredicate::ULT),
            CompareOp::Le => (FloatPredicate::OLE, IntPredicate::SLE, IntPredicate::ULE),
        };
        match dtype.is_float() {
            true => self.builder.build_float_compare(float, a, b),
            false => self.builder.build_int_compare(if dtype.is_signed() { signed } else { unsigned }, a, b),
        }
    }

    pub fn emit_cast(&mut self, operand: &Expr, to: DType) -> Value<'c> {
        let (from, x) = (operand.dtype(), self.emit_expr(operand));
        let (b, result, half) =
            (&self.builder, self.builder.get_register_type(to), self.builder.context.f16_type().into());
        let code = match (from.is_float(), to.is_float()) {
            _ if from == DType::F16 => return b.build_cast(Code::FPExt, b.build_cast(Code::BitCast, x, half), result),
            _ if to == DType::F16 => return b.build_cast(Code::BitCast, b.build_cast(Code::FPTrunc, x, half), result),
            _ if to == DType::BF16 => {
                return b.build_cast(
                    Code::BitCast,
                    b.build_cast(Code::FPTrunc, x, b.context.bf16_type().into()),
                    result,
                );
            }
            (true, false) => return self.emit_saturating_cast(x, from, to),
            (true, true) if from.bit_width() < to.bit_width() => Code::FPExt,
            (true, true) => Code::FPTrunc,
            (false, true) if from.is_signed() => Code::SIToFP,
            (false, true) => Code::UIToFP,
            (false, false) if from.bit_width() > to.bit_width() => Code::Trunc,
            (false, false) if from.is_signed() => Code::SExt,
            (false, false) => Code::ZExt,
        };
        b.build_cast(code, x, result)
    }

    /// LLVM scalarizes its own saturating cast on x86.
    fn emit_saturating_cast(&self, x: Value<'c>, from: DType, to: DType) -> Value<'c> {
        let (b, (min_value, max_value)) = (&self.builder, to.get_integer_range());
        let truncated =
            b.build_cast(if to.is_signed() { Code::FPToSI } else { Code::FPToUI }, x, b.get_register_type(to));
        let compare_with_limit =
            |op, limit| b.build_float_compare(op, x, b.get_constant(Scalar::from_int(from, limit)));
        let value = b.build_select(
            compare_with_limit(FloatPredicate::OGE, max_value + 1),
            b.get_constant(Scalar::max_value(to)),
            truncated,
        );
        let value = b.build_select(
            compare_with_limit(FloatPredicate::OLE, min_value),
            b.get_constant(Scalar::min_value(to)),
            value,
        );
        b.build_select(b.build_float_compare(FloatPredicate::UNO, x, x), b.get_int_constant(to, 0), value)
    }
}
