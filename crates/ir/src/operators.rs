//! The operations on tensor values, and their semantics. Generated code must agree with `apply`.
//!
//! Integers wrap. Floats follow IEEE 754; the 16-bit ones compute in float32 and round after each operation.

use crate::{DType, PackedDot, Scalar};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    Neg,
    Abs,
    /// Logical on booleans, bitwise on integers.
    Not,
    Sqrt,
    Floor,
    Ceil,
    /// To the nearest integer, ties to even.
    Round,
    Trunc,
    Exp,
    Expm1,
    Log,
    Log1p,
    Tanh,
    Sigmoid,
    Erf,
    Sin,
    Cos,
    Atan,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    Add,
    Sub,
    Mul,
    /// Integers truncate.
    Div,
    /// Has the dividend's sign, as in C.
    Rem,
    /// Rounds down. Integers only.
    FloorDiv,
    /// Has the divisor's sign, as in Python. Integers only.
    FloorMod,
    /// NaN if either operand is. The sign of a zero result is unspecified.
    Min,
    Max,
    And,
    Or,
    Xor,
    /// A count below zero or past the width shifts every bit out.
    Shl,
    /// Arithmetic on signed integers.
    Shr,
    /// Floats only.
    Pow,
    /// Of the fields packed in two int32 values.
    DotProduct(PackedDot),
}

/// With a NaN operand, only `Ne` holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CompareOp {
    Eq,
    Ne,
    Lt,
    Le,
}

impl UnaryOp {
    pub fn accepts_dtype(self, dtype: DType) -> bool {
        match self {
            UnaryOp::Neg | UnaryOp::Abs => dtype != DType::Bool,
            UnaryOp::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }

    pub fn apply(self, operand: Scalar) -> Scalar {
        let (dtype, x) = (operand.dtype(), operand.to_f64());
        let value = match self {
            UnaryOp::Not if dtype == DType::Bool => return (!operand.is_true()).into(),
            UnaryOp::Not => return Scalar::from_bits(dtype, !operand.bits()),
            UnaryOp::Neg if dtype.is_integer() => return Scalar::from_int(dtype, -operand.to_int()),
            UnaryOp::Abs if dtype.is_integer() => return Scalar::from_int(dtype, operand.to_int().abs()),
            UnaryOp::Neg => -x,
            UnaryOp::Abs => x.abs(),
            UnaryOp::Sqrt => x.sqrt(),
            UnaryOp::Floor => x.floor(),
            UnaryOp::Ceil => x.ceil(),
            UnaryOp::Round => x.round_ties_even(),
            UnaryOp::Trunc => x.trunc(),
            UnaryOp::Exp => x.exp(),
            UnaryOp::Expm1 => x.exp_m1(),
            UnaryOp::Log => x.ln(),
            UnaryOp::Log1p => x.ln_1p(),
            UnaryOp::Tanh => x.tanh(),
            UnaryOp::Sigmoid if x < 0.0 => x.exp() / (1.0 + x.exp()),
            UnaryOp::Sigmoid => 1.0 / (1.0 + (-x).exp()),
            UnaryOp::Erf => libm::erf(x),
            UnaryOp::Sin => x.sin(),
            UnaryOp::Cos => x.cos(),
            UnaryOp::Atan => x.atan(),
        };
        Scalar::from_f64(dtype, value)
    }
}

impl BinaryOp {
    pub fn accepts_dtype(self, dtype: DType) -> bool {
        use BinaryOp::*;
        match self {
            Min | Max => true,
            Add | Sub | Mul | Div | Rem => dtype != DType::Bool,
            And | Or | Xor => !dtype.is_float(),
            FloorDiv | FloorMod | Shl | Shr => dtype.is_integer(),
            Pow => dtype.is_float(),
            DotProduct(_) => dtype == DType::I32,
        }
    }

    /// `None` on integer division by zero, or for a type that the operation does not accept.
    pub fn apply(self, left: Scalar, right: Scalar) -> Option<Scalar> {
        use BinaryOp::*;
        let dtype = left.dtype();
        if dtype.is_float() {
            let (a, b) = (left.to_f64(), right.to_f64());
            let value = match self {
                Add => a + b,
                Sub => a - b,
                Mul => a * b,
                Div => a / b,
                Rem => a % b,
                Min | Max if a.is_nan() || b.is_nan() => f64::NAN,
                Min => a.min(b),
                Max => a.max(b),
                Pow => a.powf(b),
                FloorDiv | FloorMod | And | Or | Xor | Shl | Shr | DotProduct(_) => return None,
            };
            return Some(Scalar::from_f64(dtype, value));
        }
        let (a, b) = (left.to_int(), right.to_int());
        let rounds_up = || Some(a.checked_rem(b)? != 0 && (a < 0) != (b < 0));
        let shift_count = if (0..64).contains(&b) { b } else { 64 };
        let value = match self {
            Add => a + b,
            Sub => a - b,
            Mul => a.wrapping_mul(b),
            Div => a.checked_div(b)?,
            Rem => a.checked_rem(b)?,
            FloorDiv => a.checked_div(b)? - i128::from(rounds_up()?),
            FloorMod => a.checked_rem(b)? + if rounds_up()? { b } else { 0 },
            Min => a.min(b),
            Max => a.max(b),
            And => a & b,
            Or => a | b,
            Xor => a ^ b,
            Shl => a << shift_count,
            Shr => a >> shift_count,
            DotProduct(dot) => dot.evaluate_words(a as i32, b as i32).into(),
            Pow => return None,
        };
        Some(Scalar::from_int(dtype, value))
    }
}

impl CompareOp {
    pub fn apply(self, left: Scalar, right: Scalar) -> bool {
        let order = match left.dtype().is_float() {
            true => left.to_f64().partial_cmp(&right.to_f64()),
            false => Some(left.to_int().cmp(&right.to_int())),
        };
        order.map_or(self == CompareOp::Ne, |order| match self {
            CompareOp::Eq => order.is_eq(),
            CompareOp::Ne => order.is_ne(),
            CompareOp::Lt => order.is_lt(),
            CompareOp::Le => order.is_le(),
        })
    }
}
