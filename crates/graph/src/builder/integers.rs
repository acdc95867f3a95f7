//! The contents of tensors as operators need them: as indices, which host steps can read, or as constants.

use tilery_ir::te::{Source, Tensor, sort_topologically};
use tilery_ir::{BinaryOp, Cond, DType, Expr, ExprKind, Index, Scalar, UnaryOp};
use tilery_ops::{SizeAnalyzer, literal};

use super::Builder;
use super::evaluate::enumerate_indices;
use crate::{Action, Error, ErrorKind, Result, Value};

/// The maximum element count of a list such as sizes or axes.
const MAX_LIST_LENGTH: i64 = 1 << 16;
/// Floats with a larger denominator are not converted to indices.
const MAX_DENOMINATOR: i64 = 1 << 10;
/// Integers that a host step reads are clamped to this magnitude, which exceeds every extent.
const MAX_READ_MAGNITUDE: i64 = 1 << 40;

/// The exact value of an expression, except for the rounding of a final division.
struct Ratio {
    numerator: Index,
    denominator: i64,
}

impl Builder {
    /// The value that `index` has in every call that this variant accepts. `role` names it in the error.
    pub fn specialize_index(&self, role: &str, index: &Index) -> Result<i64> {
        let index = self.simplify(index);
        if let Some(value) = index.as_const() {
            return Ok(value);
        }
        if index.has_var_where(&mut |var| self.is_data_size(var)) {
            return Err(Error::new_unsupported(format!("{role} must be known when compiling, but depends on data")));
        }
        let value = index.evaluate(&|var| self.input_sizes.borrow().get_sample_value(var));
        let value = value.filter(|value| self.try_assume_condition(&index.equals(*value)));
        value.ok_or_else(|| Error::new_needs_call(format!("{role} depends on the inputs' shapes")))
    }

    /// Whether `cond`, which usually fails, holds in every call that this variant accepts.
    pub fn specialize_cond(&self, role: &str, cond: &Cond) -> Result<bool> {
        match self.decide_cond(cond) {
            Some(holds) => Ok(holds),
            None if !cond.has_var_where(&mut |var| self.is_data_size(var)) => {
                Err(Error::new_needs_call(format!("{role} depends on the inputs' shapes")))
            }
            None if self.try_assume_condition(&!cond) => Ok(false),
            None => Err(Error::new_unsupported(format!("{role} must be known when compiling, but depends on data"))),
        }
    }

    /// The elements of a short list, in row-major order, folded as far as they can be.
    pub fn fold_elements(&self, role: &str, list: &Tensor) -> Result<Vec<Expr>> {
        let fixed = |extent| self.specialize_index(&format!("the length of {role}"), extent).map(Index::from);
        let shape = list.shape().iter().map(fixed).collect::<Result<Vec<_>>>()?;
        let too_long = || {
            Error::new_invalid_model(format!("{role} has shape {shape:?}, but the limit is {MAX_LIST_LENGTH} elements"))
        };
        Ok(enumerate_indices(&shape, MAX_LIST_LENGTH)
            .ok_or_else(too_long)?
            .map(|indices| self.fold_element(list, &indices))
            .collect())
    }

    /// The elements of a list that must be known at compile time.
    pub fn require_constants(&self, role: &str, list: &Tensor) -> Result<Vec<Scalar>> {
        let constant = |element: Expr| {
            if !element.collect_loads().is_empty() {
                return Err(self.build_data_dependence_error(role, list));
            }
            let mut vars = Vec::new();
            element.for_each_index(&mut |index| index.collect_vars(&mut vars));
            let mut fixed = element;
            for var in vars {
                fixed = fixed.replace_var(&var, &self.specialize_index(role, &(&var).into())?.into());
            }
            fixed.as_const().ok_or_else(|| Error::new(ErrorKind::Operands, format!("{role} has no valid value")))
        };
        self.fold_elements(role, list)?.into_iter().map(constant).collect()
    }

    /// The error that requests the contents of the inputs that `tensor` is computed from, if they are short lists and
    /// its only sources.
    pub(super) fn build_data_dependence_error(&self, role: &str, tensor: &Tensor) -> Error {
        let sources = |roots: &[Tensor]| {
            let upstream = sort_topologically(roots, |_| false).into_iter();
            upstream
                .filter(|tensor| matches!(tensor.source(), Source::Placeholder))
                .map(Value::from)
                .collect::<Vec<_>>()
        };
        let mut placeholders = sources(std::slice::from_ref(tensor));
        for scope in self.scopes.borrow().iter().rev() {
            let outer = |inner: &Value| scope.captured.iter().find(|outer| scope.placeholders[outer] == *inner);
            let roots = placeholders.iter().filter_map(|inner| outer(inner).unwrap_or(inner).as_tensor().cloned());
            placeholders = sources(&roots.collect::<Vec<_>>());
        }
        let short_input = |placeholder: &Value| {
            let count = placeholder
                .as_tensor()?
                .count_elements()
                .evaluate(&|var| self.input_sizes.borrow().get_sample_value(var));
            let input = self.inputs.iter().find(|input| input.value == *placeholder)?;
            (count <= Some(MAX_LIST_LENGTH)).then(|| input.name.clone())
        };
        match placeholders.iter().map(short_input).collect::<Option<Vec<_>>>() {
            Some(names) if !names.is_empty() => {
                let message = format!("{role} depends on the contents of {names:?}");
                Error::new(ErrorKind::NeedsCall { contents_of: names }, message)
            }
            _ => Error::new_unsupported(format!("{role} must be known when compiling, but depends on data")),
        }
    }

    /// Integers of either sign as indices. Those that depend on data are read by a host step.
    pub fn read_integers(&self, values: &[Expr]) -> Vec<Index> {
        self.read_indices(values, true)
    }

    /// Like [`Builder::read_integers`], for values that are invalid if negative.
    pub fn read_counts(&self, role: &str, values: &[Expr]) -> Result<Vec<Index>> {
        let counts = self.read_indices(values, false);
        let are_valid = Cond::all(counts.iter().map(|count| count.greater_equal(0)));
        self.require(&are_valid, &|| format!("{role} must not be negative, but is {counts:?}"))?;
        Ok(counts)
    }

    fn read_indices(&self, values: &[Expr], signed: bool) -> Vec<Index> {
        let (mut sizes, mut sources) = (Vec::new(), Vec::new());
        let mut read = |value: Expr| {
            let size = self.declare_size("count", signed);
            sizes.push(size.clone());
            sources.push(value.min(MAX_READ_MAGNITUDE));
            Index::from(size)
        };
        let mut index = |value: &Expr| {
            self.as_index(value).unwrap_or_else(|| {
                let as_i64 = value.cast(DType::I64);
                let index = if signed {
                    read(as_i64.max(0_i64)) - read(-as_i64.min(0_i64).max(-MAX_READ_MAGNITUDE))
                } else {
                    read(as_i64.clone())
                };
                self.get_current_scope().reads.insert(as_i64, index.clone());
                index
            })
        };
        let indices = values.iter().map(&mut index).collect();
        if !sizes.is_empty() {
            let list = literal("sizes", &[sizes.len().into()], &sources);
            self.add_step(Action::ReadSizes(sizes), vec![list.into()], Vec::new());
        }
        indices
    }

    /// A new size that equals `extent`.
    pub(super) fn bind_extent_to_size(&self, extent: &Index) -> Index {
        if let Some(known) = self.get_current_scope().reads.get(&extent.into()) {
            return known.clone();
        }
        let size = self.declare_size("extent", false);
        let list = literal("sizes", &[Index::ONE], &[extent.into()]);
        self.add_step(Action::ReadSizes(vec![size.clone()]), vec![list.into()], Vec::new());
        self.get_current_scope().reads.insert(extent.into(), (&size).into());
        size.into()
    }

    /// Whether expressions may rely on a data-dependent boolean that is usually true.
    pub fn assume_value(&self, holds: &Expr) -> bool {
        match holds.as_cond() {
            Some(cond) => self.try_assume_condition(&cond),
            None => {
                !self.disable_speculation
                    && self.try_assume_condition(&self.read_indices(&[(!holds).cast(DType::I64)], false)[0].equals(0))
            }
        }
    }

    /// `value`, truncated, as an index, if that takes no new host step.
    pub fn as_index(&self, value: &Expr) -> Option<Index> {
        let as_i64 = value.cast(DType::I64);
        let index = as_i64.as_index().or_else(|| Some(self.simplify(&self.to_ratio(&as_i64)?.numerator)));
        index.filter(|index| !index.has_var_where(&mut |var| !var.is_size()))
    }

    /// Converts arithmetic on narrow integers and floats to a ratio, assuming that it stays in the range where they are
    /// exact.
    fn to_ratio(&self, value: &Expr) -> Option<Ratio> {
        let from_integer = |numerator: Index| Ratio { numerator, denominator: 1 };
        let dtype = value.dtype();
        if let Some(index) = self.get_current_scope().reads.get(&value.cast(DType::I64)).filter(|_| !dtype.is_float()) {
            return Some(from_integer(index.clone()));
        }
        let ratio = match value.kind() {
            ExprKind::Const(number) if dtype.is_float() => {
                let mut powers =
                    std::iter::successors(Some(1), |power| (*power < MAX_DENOMINATOR).then_some(power * 2));
                let denominator = powers.find(|&power| (number.to_f64() * power as f64).fract() == 0.0)?;
                Ratio { numerator: ((number.to_f64() * denominator as f64) as i64).into(), denominator }
            }
            ExprKind::Const(number) => return Some(from_integer(i64::try_from(number.to_int()).ok()?.into())),
            ExprKind::Index(index) => return Some(from_integer(index.clone())),
            ExprKind::Cast(operand) if dtype.is_float() => self.to_exact_ratio(operand)?,
            ExprKind::Cast(operand) if dtype.is_integer() => {
                from_integer(self.truncate_ratio(self.to_ratio(operand)?)?)
            }
            ExprKind::Unary(UnaryOp::Floor, operand) => {
                from_integer(self.to_ratio(operand).map(|operand| operand.numerator / operand.denominator)?)
            }
            ExprKind::Unary(UnaryOp::Ceil, operand) => {
                from_integer(self.to_ratio(operand).map(|operand| operand.numerator.div_ceil(operand.denominator))?)
            }
            ExprKind::Unary(UnaryOp::Neg, operand) => {
                self.to_ratio(operand).map(|operand| Ratio { numerator: -operand.numerator, ..operand })?
            }
            ExprKind::Binary(op, [a, b]) => {
                self.combine_ratios(*op, self.to_exact_ratio(a)?, self.to_exact_ratio(b)?, dtype)?
            }
            ExprKind::Select([cond, then, otherwise]) => {
                let cond = cond.as_cond()?;
                // An equation is the special case.
                let likely_value = !matches!(cond, Cond::Zero(_));
                let holds = [likely_value, !likely_value]
                    .into_iter()
                    .find(|&holds| self.try_assume_condition(&if holds { cond.clone() } else { !&cond }))?;
                self.to_ratio(if holds { then } else { otherwise })?
            }
            _ => return None,
        };
        let (min, max) = match dtype {
            DType::I64 | DType::F64 => return Some(ratio),
            DType::F32 => (-(1 << f32::MANTISSA_DIGITS), 1 << f32::MANTISSA_DIGITS),
            DType::I32 => (i32::MIN, i32::MAX),
            _ => return None,
        };
        let fits = ratio.numerator.greater_equal(min) & ratio.numerator.less_equal(max);
        self.try_assume_condition(&fits).then_some(ratio)
    }

    fn to_exact_ratio(&self, value: &Expr) -> Option<Ratio> {
        self.to_ratio(value).filter(|ratio| ratio.denominator.count_ones() == 1 && ratio.denominator <= MAX_DENOMINATOR)
    }

    fn truncate_ratio(&self, Ratio { numerator, denominator }: Ratio) -> Option<Index> {
        (denominator == 1 || self.try_assume_condition(&numerator.greater_equal(0))).then(|| numerator / denominator)
    }

    fn combine_ratios(&self, op: BinaryOp, a: Ratio, b: Ratio, dtype: DType) -> Option<Ratio> {
        use BinaryOp::*;
        let denominator = a.denominator.max(b.denominator);
        let [left, right] = [&a, &b].map(|x| &x.numerator * (denominator / x.denominator));
        let numerator = match op {
            Add => left + right,
            Sub => left - right,
            Min => left.clamp_max(right),
            Max => left.clamp_min(right),
            Mul => {
                return Some(Ratio {
                    numerator: a.numerator * b.numerator,
                    denominator: a.denominator * b.denominator,
                });
            }
            Div if dtype.is_float() => {
                return Some(Ratio { numerator: left, denominator: right.as_const().filter(|divisor| *divisor > 0)? });
            }
            Div | Rem | FloorDiv | FloorMod
                if dtype.is_integer()
                    && self.try_assume_condition(&(left.greater_equal(0) & right.greater_than(0))) =>
            {
                if matches!(op, Div | FloorDiv) { left / right } else { left % right }
            }
            _ => return None,
        };
        Some(Ratio { numerator, denominator })
    }
}
