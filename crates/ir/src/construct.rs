//! The constructors of expressions. They fold constants, and keep index arithmetic in the index algebra.
//!
//! Operands must have the same type, one that the operation accepts: code that takes them from a user checks first.

use std::ops;

use crate::ExprKind::{self, Binary, Bitcast, Cast, Checked, Compare, Const, IfThenElse, Load, MulAdd, Select, Unary};
use crate::{
    BinaryOp, Buffer, CheckedIndex, CompareOp, Cond, Constraints, DType, Expr, Index, Local, Scalar, UnaryOp, Var,
};

/// Larger constants stay tensor values, which wrap where indices would overflow.
const MAX_INDEX_CONSTANT: u64 = 1 << 40;

impl Expr {
    /// The nearest value of type `dtype`.
    pub fn number(dtype: DType, value: f64) -> Expr {
        Scalar::from_f64(dtype, value).into()
    }

    /// A constant of this expression's type.
    pub fn make_const(&self, value: f64) -> Expr {
        Expr::number(self.dtype(), value)
    }

    pub fn is_const_value(&self, value: f64) -> bool {
        self.as_const().is_some_and(|constant| constant.to_f64().to_bits() == value.to_bits())
    }

    pub fn new_load(buffer: Buffer, indices: Vec<Index>) -> Expr {
        debug_assert_eq!(indices.len(), buffer.rank(), "{buffer:?} read at {indices:?}");
        let dtype = buffer.dtype();
        Expr::new(Load(buffer, indices), dtype)
    }

    pub fn apply_unary(&self, op: UnaryOp) -> Expr {
        debug_assert!(op.accepts_dtype(self.dtype()), "{op:?} of {}", self.dtype());
        match (op, self.kind()) {
            (_, Const(value))
                if self.dtype() != DType::F16 || !leaves_half_range(op.apply(value.cast(DType::F64)), DType::F16) =>
            {
                op.apply(*value).into()
            }
            (UnaryOp::Not, ExprKind::Cond(cond)) => (!cond).into(),
            (UnaryOp::Neg, ExprKind::Index(index)) => (-index).into(),
            (UnaryOp::Abs, ExprKind::Index(index)) => index.clamp_min(-index).into(),
            _ => Expr::new(Unary(op, self.clone()), self.dtype()),
        }
    }

    pub fn apply_binary(&self, op: BinaryOp, other: &Expr) -> Expr {
        use BinaryOp::*;
        let dtype = self.dtype();
        debug_assert!(op.accepts_dtype(dtype) && dtype == other.dtype(), "{op:?} of {dtype} and {}", other.dtype());
        if let Some(value) = self.as_const().zip(other.as_const()).and_then(|(a, b)| fold_binary(op, a, b)) {
            return value.into();
        }
        if let Some(index) = self.as_index_pair(other).and_then(|(a, b)| fold_index_arithmetic(op, &a, &b)) {
            return index.into();
        }
        // Negative zero is the only additive identity of floats.
        let neutral_addend = if dtype.is_float() { -0.0 } else { 0.0 };
        match (op, self.as_cond(), other.as_cond()) {
            (And, Some(a), Some(b)) => (a & b).into(),
            (Or, Some(a), Some(b)) => (a | b).into(),
            (And, Some(Cond::Const(true)), _) | (Or, Some(Cond::Const(false)), _) => other.clone(),
            (And, _, Some(Cond::Const(true))) | (Or, _, Some(Cond::Const(false))) => self.clone(),
            (Mul | Div | Pow, ..) if other.is_const_value(1.0) => self.clone(),
            (Mul, ..) if self.is_const_value(1.0) => other.clone(),
            (Add, ..) if other.is_const_value(neutral_addend) => self.clone(),
            (Add, ..) if self.is_const_value(neutral_addend) => other.clone(),
            (Sub, ..) if other.is_const_value(0.0) => self.clone(),
            (Pow, ..) if other.is_const_value(2.0) => self * self,
            _ => Expr::new(Binary(op, [self.clone(), other.clone()]), dtype),
        }
    }

    pub fn compare(&self, op: CompareOp, other: &Expr) -> Expr {
        debug_assert_eq!(self.dtype(), other.dtype(), "{op:?}");
        if let Some((a, b)) = self.as_const().zip(other.as_const()) {
            return Scalar::from(op.apply(a, b)).into();
        }
        match (op, self.as_index_pair(other)) {
            (CompareOp::Eq, Some((a, b))) => a.equals(b).into(),
            (CompareOp::Ne, Some((a, b))) => (!a.equals(b)).into(),
            (CompareOp::Lt, Some((a, b))) => a.less_than(b).into(),
            (CompareOp::Le, Some((a, b))) => a.less_equal(b).into(),
            (_, None) => Expr::new(Compare(op, [self.clone(), other.clone()]), DType::Bool),
        }
    }

    fn as_index_pair(&self, other: &Expr) -> Option<(Index, Index)> {
        let is_within_limit = |index: &Index| index.constant_term().unsigned_abs() <= MAX_INDEX_CONSTANT;
        self.as_index().filter(is_within_limit).zip(other.as_index().filter(is_within_limit))
    }

    /// `self * factor + addend` in float32 or float64, rounded once.
    pub fn mul_add(&self, factor: impl Operand, addend: impl Operand) -> Expr {
        let operands = [self.clone(), factor.into_expr(self.dtype()), addend.into_expr(self.dtype())];
        debug_assert!(operands.iter().all(|operand| operand.dtype() == self.dtype()) && self.dtype().is_float());
        match operands.each_ref().map(Expr::as_const) {
            [Some(a), Some(b), Some(c)] => a.mul_add(b, c).into(),
            _ => Expr::new(MulAdd(operands), self.dtype()),
        }
    }

    pub fn cast(&self, dtype: DType) -> Expr {
        match self.kind() {
            _ if self.dtype() == dtype => self.clone(),
            Const(value) if !leaves_half_range(*value, dtype) => value.cast(dtype).into(),
            _ => Expr::new(Cast(self.clone()), dtype),
        }
    }

    /// The same bits as another type of the same width. Neither may be boolean.
    pub fn bitcast(&self, dtype: DType) -> Expr {
        debug_assert_eq!(self.dtype().byte_width(), dtype.byte_width());
        match self.kind() {
            _ if self.dtype() == dtype => self.clone(),
            Const(value) => Scalar::from_bits(dtype, value.bits()).into(),
            _ => Expr::new(Bitcast(self.clone()), dtype),
        }
    }

    /// Chooses between two values that are both safe to evaluate.
    pub fn select(cond: impl Into<Expr>, then: Expr, otherwise: Expr) -> Expr {
        Expr::build_conditional(Select, cond.into(), then, otherwise)
    }

    /// Evaluates only the chosen value, so `cond` may guard a read.
    pub fn if_then_else(cond: impl Into<Expr>, then: Expr, otherwise: Expr) -> Expr {
        Expr::build_conditional(IfThenElse, cond.into(), then, otherwise)
    }

    fn build_conditional(kind: fn([Expr; 3]) -> ExprKind, cond: Expr, then: Expr, otherwise: Expr) -> Expr {
        let dtype = then.dtype();
        debug_assert!(cond.dtype() == DType::Bool && dtype == otherwise.dtype(), "{dtype} or {}", otherwise.dtype());
        match cond.as_const() {
            Some(holds) if holds.is_true() => then,
            Some(_) => otherwise,
            None if then == otherwise => then,
            None => Expr::new(kind([cond, then, otherwise]), dtype),
        }
    }

    /// The value at `index`, which must lie in the non-empty `values`. Only that value is evaluated.
    pub fn build_switch(index: &Index, values: &[Expr]) -> Expr {
        if let [only] = values {
            return only.clone();
        }
        let (low, high) = values.split_at(values.len() / 2);
        let in_low = index.less_than(low.len());
        Expr::if_then_else(in_low, Expr::build_switch(index, low), Expr::build_switch(&(index - low.len()), high))
    }

    /// `body` at the index that the integer `value` holds. Unless it lies in `0..extent`, the kernel fails with
    /// `error_message`.
    pub fn with_checked_index(
        value: Expr,
        extent: &Index,
        error_message: &str,
        body: impl FnOnce(Index) -> Expr,
    ) -> Expr {
        let index =
            CheckedIndex { var: Var::new("at"), value, extent: extent.clone(), error_message: error_message.into() };
        let body = body((&index.var).into());
        Expr::new_checked(index, body)
    }

    pub fn new_checked(index: CheckedIndex, body: Expr) -> Expr {
        debug_assert!(index.value.dtype().is_integer());
        let dtype = body.dtype();
        match index.value.cast(DType::I64).as_index() {
            Some(value) if Constraints::default().can_prove(&value.is_in_range(&index.extent)) => {
                body.replace_var(&index.var, &value)
            }
            _ => Expr::new(Checked(index, body), dtype),
        }
    }

    /// The sum of the numeric `term` over `0..extent` of `var`.
    pub fn inline_sum(var: Var, extent: Index, term: Expr) -> Expr {
        let dtype = term.dtype();
        Expr::new(ExprKind::Sum(var, extent, term), dtype)
    }

    pub fn is_nan(&self) -> Expr {
        self.not_equal(self)
    }

    pub fn greater_than(&self, other: impl Operand) -> Expr {
        other.into_expr(self.dtype()).less_than(self)
    }

    pub fn greater_equal(&self, other: impl Operand) -> Expr {
        other.into_expr(self.dtype()).less_equal(self)
    }
}

fn fold_index_arithmetic(op: BinaryOp, a: &Index, b: &Index) -> Option<Index> {
    let has_positive_divisor = b.as_const() > Some(0);
    let same_as_floor = has_positive_divisor && Constraints::default().compute_interval(a).min >= 0;
    Some(match op {
        BinaryOp::Add => a + b,
        BinaryOp::Sub => a - b,
        BinaryOp::Mul => {
            Some(a * b).filter(|product| product.get_vars().iter().all(|var| a.uses_var(var) || b.uses_var(var)))?
        }
        BinaryOp::Min => a.clamp_max(b),
        BinaryOp::Max => a.clamp_min(b),
        BinaryOp::FloorDiv if has_positive_divisor => a / b,
        BinaryOp::FloorMod if has_positive_divisor => a % b,
        BinaryOp::Div if same_as_floor => a / b,
        BinaryOp::Rem if same_as_floor => a % b,
        _ => return None,
    })
}

/// An expression, or a number that takes the type of the other operand.
pub trait Operand {
    fn into_expr(self, dtype: DType) -> Expr;
}

impl Operand for Expr {
    fn into_expr(self, _: DType) -> Expr {
        self
    }
}

impl Operand for &Expr {
    fn into_expr(self, _: DType) -> Expr {
        self.clone()
    }
}

impl Operand for f64 {
    fn into_expr(self, dtype: DType) -> Expr {
        Expr::number(dtype, self)
    }
}

impl Operand for i64 {
    fn into_expr(self, dtype: DType) -> Expr {
        Scalar::from_int(dtype, self.into()).into()
    }
}

macro_rules! define_op_methods {
    (unary: $($unary:ident $unary_op:ident),*; $($constructor:ident: $($method:ident $op:expr),*;)*) => {
        impl Expr {
            $(pub fn $unary(&self) -> Expr {
                self.apply_unary(UnaryOp::$unary_op)
            })*
            $($(pub fn $method(&self, other: impl Operand) -> Expr {
                self.$constructor($op, &other.into_expr(self.dtype()))
            })*)*
        }
    };
}

define_op_methods! {
    unary: abs Abs, sqrt Sqrt, floor Floor, ceil Ceil, round Round, trunc Trunc, exp Exp, expm1 Expm1, log Log,
        log1p Log1p, tanh Tanh, sigmoid Sigmoid, erf Erf, sin Sin, cos Cos, atan Atan;
    apply_binary: min BinaryOp::Min, max BinaryOp::Max, pow BinaryOp::Pow, floor_div BinaryOp::FloorDiv,
        floor_mod BinaryOp::FloorMod;
    compare: equals CompareOp::Eq, not_equal CompareOp::Ne, less_than CompareOp::Lt, less_equal CompareOp::Le;
}

macro_rules! impl_operators {
    ($($trait:ident $method:ident $op:ident),*) => {
        $(impl_operators!(@binary $trait $method $op Expr, &Expr);)*
        impl_operators!(@unary Neg neg Expr, &Expr);
        impl_operators!(@unary Not not Expr, &Expr);
    };
    (@binary $trait:ident $method:ident $op:ident $($expr:ty),*) => {$(
        impl<T: Operand> ops::$trait<T> for $expr {
            type Output = Expr;
            fn $method(self, other: T) -> Expr {
                self.apply_binary(BinaryOp::$op, &other.into_expr(self.dtype()))
            }
        }

        impl ops::$trait<$expr> for f64 {
            type Output = Expr;
            fn $method(self, other: $expr) -> Expr {
                other.make_const(self).apply_binary(BinaryOp::$op, &other)
            }
        }
    )*};
    (@unary $trait:ident $method:ident $($expr:ty),*) => {$(
        impl ops::$trait for $expr {
            type Output = Expr;
            fn $method(self) -> Expr {
                self.apply_unary(UnaryOp::$trait)
            }
        }
    )*};
}

impl_operators! {
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem,
    BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor, Shl shl Shl, Shr shr Shr
}

impl From<Scalar> for Expr {
    fn from(value: Scalar) -> Expr {
        Expr::new(Const(value), value.dtype())
    }
}

impl From<Index> for Expr {
    fn from(index: Index) -> Expr {
        match index.as_const() {
            Some(value) => Scalar::from_int(DType::I64, value.into()).into(),
            None => Expr::new(ExprKind::Index(index), DType::I64),
        }
    }
}

impl From<&Index> for Expr {
    fn from(index: &Index) -> Expr {
        index.clone().into()
    }
}

impl From<Cond> for Expr {
    fn from(cond: Cond) -> Expr {
        match cond {
            Cond::Const(holds) => Scalar::from(holds).into(),
            _ => Expr::new(ExprKind::Cond(cond), DType::Bool),
        }
    }
}

impl From<Local> for Expr {
    fn from(local: Local) -> Expr {
        let dtype = local.dtype;
        Expr::new(ExprKind::Local(local), dtype)
    }
}

impl From<&Expr> for Expr {
    fn from(expr: &Expr) -> Expr {
        expr.clone()
    }
}

/// Whether `dtype` is float16, and `value` overflows or vanishes in it. Such an operation is not folded, since a model's
/// graph computes it in float32 later.
fn leaves_half_range(value: Scalar, dtype: DType) -> bool {
    let is_in_range = |value: f64| value.is_finite() && value != 0.0;
    dtype == DType::F16 && is_in_range(value.to_f64()) && !is_in_range(value.cast(dtype).to_f64())
}

fn fold_binary(op: BinaryOp, a: Scalar, b: Scalar) -> Option<Scalar> {
    let is_out_of_range =
        a.dtype() == DType::F16 && leaves_half_range(op.apply(a.cast(DType::F64), b.cast(DType::F64))?, DType::F16);
    if is_out_of_range { None } else { op.apply(a, b) }
}
