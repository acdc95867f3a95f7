//! Expressions as users write them, in script or in Python: literals take their dtypes from the other operands, mixed
//! dtypes are promoted, and misuse is an error instead of an invalid `Expr`.

use rustc_hash::FxHashMap;
use tilery_arith::{Atom, Op};

use crate::{Buffer, CheckedIndex, Cond, DType, Expr, ExprKind, Index, Scalar, Var};

/// Every pass recurses over expressions, so their depth is bounded.
pub const MAX_EXPRESSION_DEPTH: usize = 1000;
/// The maximum number of variables and operations in one index or condition, after expansion.
const MAX_INDEX_SIZE: usize = 512;
/// The maximum number of case splits over the operands of an index's minima and maxima.
const MAX_INDEX_CASES: usize = 64;
const MAX_RANK: usize = 64;

#[derive(Clone, Debug)]
pub enum Value {
    Int(i128),
    Float(f64),
    Typed { expr: Expr, depth: usize },
}

/// The indices of an element, and the checks that bind the data-dependent ones.
pub struct Subscript {
    pub indices: Vec<Index>,
    pub checks: Vec<CheckedIndex>,
}

/// Checks that `expr` is within the limits of a script.
pub fn check_limits(expr: &Expr) -> Result<(), String> {
    let (mut depths, mut result) = (FxHashMap::default(), Ok(()));
    expr.walk(&mut |node| {
        let depth = node.iter_operands().map(|operand| depths[&operand.get_address()] + 1).max().unwrap_or(0);
        depths.insert(node.get_address(), depth);
        let indices = node.as_load().map(|(_, indices)| indices).unwrap_or_default();
        if result.is_ok() {
            result = indices.iter().try_for_each(|index| check_node(&index.into(), 0)).and(check_node(node, depth));
        }
    });
    result
}

fn check_node(expr: &Expr, depth: usize) -> Result<(), String> {
    if depth > MAX_EXPRESSION_DEPTH {
        return Err(format!(
            "this expression is more than {MAX_EXPRESSION_DEPTH} operations deep; use a loop or a reduction"
        ));
    }
    if expr.is_data_independent() {
        let (mut size, mut max_cases) = (0, 0);
        expr.for_each_index(&mut |index| {
            (size, max_cases) = (size + index.count_atoms(), max_cases.max(count_cases(index)))
        });
        if size > MAX_INDEX_SIZE || max_cases > MAX_INDEX_CASES {
            return Err(format!(
                "this index has more than {MAX_INDEX_SIZE} parts, or more than {MAX_INDEX_CASES} cases of min and max"
            ));
        }
    }
    Ok(())
}

impl Value {
    /// `expr`, which was built from `operands`, unless it exceeds a limit.
    pub fn from_operation(expr: Expr, operands: &[Value]) -> Result<Value, String> {
        let operand_depth =
            operands.iter().map(|operand| if let Value::Typed { depth, .. } = operand { *depth } else { 0 }).max();
        let depth = if expr.iter_operands().next().is_some() { operand_depth.unwrap_or(0) + 1 } else { 0 };
        check_node(&expr, depth)?;
        Ok(Value::Typed { expr, depth })
    }

    /// The dtype of this value when no other operand determines one.
    pub fn dtype(&self) -> DType {
        match self {
            Value::Int(_) => DType::I64,
            Value::Float(_) => DType::F32,
            Value::Typed { expr, .. } => expr.dtype(),
        }
    }

    pub fn is_literal(&self) -> bool {
        !matches!(self, Value::Typed { .. })
    }

    pub fn is_data_independent(&self) -> bool {
        !matches!(self, Value::Typed { expr, .. } if !expr.is_data_independent())
    }

    pub fn to_expr(&self) -> Result<Expr, String> {
        self.cast(self.dtype())
    }

    /// Converts as a cast does, except that an integer literal must fit.
    pub fn cast(&self, dtype: DType) -> Result<Expr, String> {
        match self {
            Value::Int(value) if dtype.is_integer() && Scalar::from_int(dtype, *value).to_int() != *value => {
                Err(format!("{value} does not fit in {dtype}"))
            }
            Value::Int(value) => Ok(Scalar::from_int(dtype, *value).into()),
            Value::Float(value) => Ok(Expr::number(dtype, *value)),
            Value::Typed { expr, .. } => Ok(expr.cast(dtype)),
        }
    }

    /// Converts for a store. A fractional part is never truncated implicitly.
    pub fn convert_for_store(&self, dtype: DType) -> Result<Expr, String> {
        let is_integral = matches!(self, Value::Float(value) if Scalar::from_f64(dtype, *value).to_f64() == *value);
        if self.dtype().is_float() && !dtype.is_float() && !is_integral {
            return Err(format!("this {} value is stored as {dtype}; cast it first", self.dtype()));
        }
        self.cast(dtype)
    }

    /// The same bits as another type.
    pub fn reinterpret(&self, dtype: DType) -> Result<Value, String> {
        if self.dtype().byte_width() != dtype.byte_width() || [self.dtype(), dtype].contains(&DType::Bool) {
            return Err(format!("the bits of a {} cannot be read as a {dtype}", self.dtype()));
        }
        Value::from_operation(self.to_expr()?.bitcast(dtype), std::slice::from_ref(self))
    }

    pub fn as_index(&self) -> Option<Index> {
        let expr = self.to_expr().ok().filter(|expr| expr.dtype().is_integer())?;
        match expr.as_const() {
            Some(constant) => i64::try_from(constant.to_int()).ok().filter(|value| *value != i64::MIN).map(Index::from),
            None => expr.as_index(),
        }
    }

    pub fn to_index(&self) -> Result<Index, String> {
        self.as_index().ok_or_else(|| "expected an integer made of loop variables, sizes and constants".into())
    }

    pub fn to_condition(&self) -> Result<Expr, String> {
        match self.dtype() {
            DType::Bool => self.to_expr(),
            other => Err(format!("expected a condition, not a value of type {other}; compare it with something")),
        }
    }

    pub fn to_index_condition(&self) -> Result<Cond, String> {
        self.to_condition()?.as_cond().ok_or_else(|| "expected a condition on loop variables and sizes".into())
    }

    /// The element of `buffer` at `coordinates`.
    pub fn load_element(buffer: &Buffer, coordinates: &[Value]) -> Result<Value, String> {
        let Subscript { indices, checks } = Subscript::new(buffer, coordinates)?;
        Value::from_operation(
            checks.into_iter().rfold(buffer.at(indices), |body, check| Expr::new_checked(check, body)),
            coordinates,
        )
    }
}

impl Subscript {
    pub fn new(buffer: &Buffer, coordinates: &[Value]) -> Result<Subscript, String> {
        let name = buffer.name();
        if coordinates.len() != buffer.rank() {
            return Err(format!("{name} has {} axes, but is indexed with {}", buffer.rank(), coordinates.len()));
        }
        let mut subscript = Subscript { indices: Vec::new(), checks: Vec::new() };
        for (axis, (value, extent)) in coordinates.iter().zip(buffer.shape()).enumerate() {
            if !value.dtype().is_integer() {
                return Err(format!("axis {axis} of {name} is indexed with a {}, not an integer", value.dtype()));
            }
            if let Some(index) = value.as_index() {
                subscript.indices.push(index);
            } else {
                let (var, error_message) =
                    (Var::new("at"), format!("an index is out of range for axis {axis} of {name}").into());
                subscript.indices.push((&var).into());
                subscript.checks.push(CheckedIndex {
                    var,
                    value: value.to_expr()?,
                    extent: extent.clone(),
                    error_message,
                });
            }
        }
        Ok(subscript)
    }
}

/// Rejects a `shape` that is invalid for a buffer.
pub fn check_shape(shape: &[Index]) -> Result<(), String> {
    let is_invalid =
        |size: &&Index| size.as_const().is_some_and(i64::is_negative) || size.has_var_where(&mut |var| !var.is_size());
    match shape.iter().find(is_invalid) {
        Some(extent) => Err(format!("an extent is made of sizes and is not negative, unlike {extent}")),
        None if shape.len() > MAX_RANK => Err(format!("a shape has at most {MAX_RANK} axes")),
        None => Ok(()),
    }
}

/// The number of cases that a comparison splits into, over the minima and maxima of `index`.
fn count_cases(index: &Index) -> usize {
    let term_cases = index.terms().iter().map(|term| match term.as_atom() {
        Some(Atom::Op(Op::Min | Op::Max, operands)) => {
            count_cases(&operands.0).saturating_add(count_cases(&operands.1))
        }
        _ => 1,
    });
    term_cases.fold(1, usize::saturating_mul)
}

/// The type in which an operation on `values` is done.
pub fn infer_common_dtype(values: &[Value]) -> DType {
    let exprs = values.iter().filter_map(|value| if let Value::Typed { expr, .. } = value { Some(expr) } else { None });
    let (indices, typed): (Vec<&Expr>, Vec<&Expr>) = exprs.partition(|expr| matches!(expr.kind(), ExprKind::Index(_)));
    let has_fraction = values.iter().any(|value| matches!(value, Value::Float(_)));
    match typed.iter().map(|expr| expr.dtype()).reduce(promote_dtypes) {
        Some(dtype) if dtype.is_float() => dtype,
        _ if has_fraction => DType::F32,
        // TVM's loop variables are int32, and are promoted to any wider dtype.
        Some(dtype) if !indices.is_empty() && typed.iter().any(|expr| expr.as_const().is_none()) => {
            promote_dtypes(dtype, DType::I32)
        }
        Some(DType::Bool) if typed.len() < values.len() => DType::I64,
        Some(dtype) if indices.is_empty() => dtype,
        _ => DType::I64,
    }
}

fn promote_dtypes(a: DType, b: DType) -> DType {
    let rank = |dtype: DType| (dtype.is_float(), dtype != DType::Bool, dtype.bit_width(), dtype.is_unsigned());
    match rank(a).cmp(&rank(b)) {
        std::cmp::Ordering::Less => b,
        std::cmp::Ordering::Equal if a != b => DType::F32,
        _ => a,
    }
}

/// An expression built elsewhere, whose depth counts as zero.
impl From<Expr> for Value {
    fn from(expr: Expr) -> Value {
        Value::Typed { expr, depth: 0 }
    }
}

impl From<Index> for Value {
    fn from(index: Index) -> Value {
        index.as_const().map_or_else(|| Expr::from(index).into(), |value| Value::Int(value.into()))
    }
}
