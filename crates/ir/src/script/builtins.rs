//! The operators and functions that users apply to values, by their symbols and by TVM's names.

use std::f64::consts::{LN_2, LN_10};

use super::keywords::{DOT_PRODUCTS, FUNCTIONS, lookup_keyword};
use super::value::{Value, infer_common_dtype};
use crate::{BinaryOp, CompareOp, DType, Expr, Scalar, UnaryOp};

/// Applies an operator, such as `+`, or what script calls `T.name`.
pub fn call_builtin(name: &str, arguments: &[Value]) -> Result<Value, String> {
    let expr = match (name, arguments) {
        ("likely" | "+", [x]) => return Ok(x.clone()),
        ("-", [Value::Int(x)]) => return Ok(Value::Int(x.saturating_neg())),
        ("/", [Value::Int(a), Value::Int(b)]) if *b != 0 => return Ok(Value::Float(*a as f64 / *b as f64)),
        ("**", [Value::Int(a), Value::Int(b @ 0..128)]) => {
            return a.checked_pow(*b as u32).map(Value::Int).ok_or_else(|| "this power is too large".into());
        }
        ("Select" | "if_then_else", [cond, then, otherwise]) => {
            let (choose, dtype) =
                (if name == "Select" { Expr::select } else { Expr::if_then_else }, infer_common_dtype(&arguments[1..]));
            choose(cond.to_condition()?, then.cast(dtype)?, otherwise.cast(dtype)?)
        }
        ("not" | "Not", [x]) => !x.to_condition()?,
        ("and" | "And" | "or" | "Or", [a, b]) => {
            build_short_circuit(name.eq_ignore_ascii_case("and"), a.to_condition()?, b.to_condition()?)
        }
        _ => return apply_arithmetic(name, arguments),
    };
    Value::from_operation(expr, arguments)
}

fn apply_arithmetic(name: &str, arguments: &[Value]) -> Result<Value, String> {
    let operation = Operation::from_name(name, arguments.len());
    let operation = operation.ok_or_else(|| format!("there is no function {name} of {} values", arguments.len()))?;
    // Untyped literals give an untyped literal, at full precision.
    let are_all_literals = arguments.iter().all(Value::is_literal);
    let dtype = match infer_common_dtype(arguments) {
        dtype if are_all_literals && (dtype.is_float() || !operation.accepts_dtype(dtype)) => DType::F64,
        dtype => dtype,
    };
    if !operation.accepts_dtype(dtype) {
        let hint = if name == "/" { "use //, or cast to a float" } else { "cast the operands first" };
        return Err(format!("{name} does not take {dtype}; {hint}"));
    }
    let result =
        operation.apply(&arguments.iter().map(|argument| argument.cast(dtype)).collect::<Result<Vec<_>, _>>()?)?;
    match result.as_const().filter(|_| are_all_literals) {
        Some(number) if number.dtype().is_float() => Ok(Value::Float(number.to_f64())),
        Some(number) if number.dtype().is_integer() => Ok(Value::Int(number.to_int())),
        _ => Value::from_operation(result, arguments),
    }
}

/// As in Python, the first condition guards the reads of the second.
fn build_short_circuit(is_and: bool, first: Expr, second: Expr) -> Expr {
    match (is_and, second.is_data_independent()) {
        (true, true) => first & second,
        (false, true) => first | second,
        (true, false) => Expr::if_then_else(&first, second, first.make_const(0.0)),
        (false, false) => Expr::if_then_else(&first, first.make_const(1.0), second),
    }
}

enum Operation {
    Unary(UnaryOp),
    Binary(BinaryOp),
    /// Belongs to the index algebra where both operands do.
    IndexDivision(BinaryOp),
    TrueDivision,
    CeilDiv,
    /// Holds the comparison, and whether it takes its operands in reverse.
    Compare(CompareOp, bool),
    MulAdd,
    FloatFunction(fn(&Expr) -> Expr),
}

impl Operation {
    fn from_name(name: &str, arity: usize) -> Option<Operation> {
        use BinaryOp::*;
        use Operation::{Binary, CeilDiv, Compare, FloatFunction, IndexDivision, MulAdd, TrueDivision, Unary};
        Some(match (name, arity) {
            ("-", 1) => Unary(UnaryOp::Neg),
            ("~" | "bitwise_not", 1) => Unary(UnaryOp::Not),
            ("rsqrt", 1) => FloatFunction(|x| 1.0 / x.sqrt()),
            ("exp2", 1) => FloatFunction(|x| x.make_const(2.0).pow(x)),
            ("exp10", 1) => FloatFunction(|x| x.make_const(10.0).pow(x)),
            ("log2", 1) => FloatFunction(|x| compute_in_float64(x, |x| x.log() / LN_2)),
            ("log10", 1) => FloatFunction(|x| compute_in_float64(x, |x| x.log() / LN_10)),
            ("tan", 1) => FloatFunction(|x| x.sin() / x.cos()),
            ("sinh", 1) => FloatFunction(|x| compute_in_float64(x, |x| (x.expm1() - (-x).expm1()) * 0.5)),
            ("cosh", 1) => FloatFunction(|x| compute_in_float64(x, |x| (x.exp() + (-x).exp()) * 0.5)),
            ("isnan", 1) => FloatFunction(Expr::is_nan),
            ("isinf", 1) => FloatFunction(|x| x.abs().equals(f64::INFINITY)),
            ("isfinite", 1) => FloatFunction(|x| x.abs().less_than(f64::INFINITY)),
            (_, 1) => Unary(lookup_keyword(&FUNCTIONS, name)?),
            ("+" | "Add", 2) => Binary(Add),
            ("-" | "Sub", 2) => Binary(Sub),
            ("*" | "Mul", 2) => Binary(Mul),
            ("/", 2) => TrueDivision,
            ("div" | "Div" | "truncdiv", 2) => Binary(Div),
            ("fmod" | "Mod" | "truncmod", 2) => Binary(Rem),
            ("//" | "FloorDiv" | "indexdiv", 2) => IndexDivision(FloorDiv),
            ("%" | "FloorMod" | "indexmod", 2) => IndexDivision(FloorMod),
            ("floordiv", 2) => Binary(FloorDiv),
            ("floormod", 2) => Binary(FloorMod),
            ("ceildiv", 2) => CeilDiv,
            ("min" | "Min", 2) => Binary(Min),
            ("max" | "Max", 2) => Binary(Max),
            ("&" | "bitwise_and", 2) => Binary(And),
            ("|" | "bitwise_or", 2) => Binary(Or),
            ("^" | "bitwise_xor", 2) => Binary(Xor),
            ("<<" | "shift_left", 2) => Binary(Shl),
            (">>" | "shift_right", 2) => Binary(Shr),
            ("**" | "pow" | "power", 2) => Binary(Pow),
            ("==" | "EQ", 2) => Compare(CompareOp::Eq, false),
            ("!=" | "NE", 2) => Compare(CompareOp::Ne, false),
            ("<" | "LT", 2) => Compare(CompareOp::Lt, false),
            ("<=" | "LE", 2) => Compare(CompareOp::Le, false),
            (">" | "GT", 2) => Compare(CompareOp::Lt, true),
            (">=" | "GE", 2) => Compare(CompareOp::Le, true),
            (_, 2) => Binary(DotProduct(lookup_keyword(&DOT_PRODUCTS, name)?)),
            ("fma", 3) => MulAdd,
            _ => return None,
        })
    }

    fn accepts_dtype(&self, dtype: DType) -> bool {
        match self {
            Operation::Unary(op) => op.accepts_dtype(dtype),
            Operation::Binary(op) | Operation::IndexDivision(op) => op.accepts_dtype(dtype),
            Operation::CeilDiv => dtype.is_integer(),
            Operation::Compare(..) => true,
            Operation::MulAdd => matches!(dtype, DType::F32 | DType::F64),
            Operation::TrueDivision | Operation::FloatFunction(_) => dtype.is_float(),
        }
    }

    fn apply(&self, operands: &[Expr]) -> Result<Expr, String> {
        Ok(match self {
            Operation::Unary(op) => operands[0].apply_unary(*op),
            Operation::Binary(op) => operands[0].apply_binary(*op, &operands[1]),
            Operation::TrueDivision => &operands[0] / &operands[1],
            Operation::IndexDivision(op) => build_division(*op, &operands[0], &operands[1])?,
            Operation::CeilDiv => build_division(BinaryOp::FloorDiv, &(&operands[0] + &operands[1] - 1), &operands[1])?,
            Operation::Compare(op, false) => operands[0].compare(*op, &operands[1]),
            Operation::Compare(op, true) => operands[1].compare(*op, &operands[0]),
            Operation::MulAdd => operands[0].mul_add(&operands[1], &operands[2]),
            Operation::FloatFunction(function) => function(&operands[0]),
        })
    }
}

fn build_division(op: BinaryOp, a: &Expr, b: &Expr) -> Result<Expr, String> {
    if b.is_const_value(0.0) {
        return Err("this divides by zero".into());
    }
    let as_index = |x: &Expr| x.as_index().filter(|index| index.constant_term() != i64::MIN);
    Ok(match as_index(a).zip(as_index(b)) {
        Some((a, b)) => (if op == BinaryOp::FloorDiv { a / b } else { a % b }).into(),
        None => a.apply_binary(op, b),
    })
}

fn compute_in_float64(x: &Expr, function: fn(&Expr) -> Expr) -> Expr {
    function(&x.cast(DType::F64)).cast(x.dtype())
}

/// `min_value`, `max_value` or `infinity`. As in TVM, the first two are finite.
pub fn get_numeric_limit(name: &str, dtype: DType) -> Scalar {
    let limit = if name == "min_value" { Scalar::min_value(dtype) } else { Scalar::max_value(dtype) };
    if dtype.is_float() && name != "infinity" { Scalar::from_bits(dtype, limit.bits() - 1) } else { limit }
}
