//! Prints expressions. A subexpression used twice is written once, as `(t := ...)`.

use std::fmt;

use rustc_hash::FxHashMap;

use super::keywords::{DOT_PRODUCTS, FUNCTIONS, get_keyword};
use super::names::{NameTable, quote_string};
use crate::{BinaryOp, Buffer, CheckedIndex, CompareOp, DType, Expr, ExprKind, Index, Scalar, UnaryOp, Var};

/// Python's operator precedences, lowest first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Precedence {
    Or,
    Not,
    Comparison,
    BitOr,
    BitXor,
    BitAnd,
    Shift,
    Sum,
    Product,
    Sign,
    Primary,
}

enum OperatorSyntax {
    /// The symbol, its precedence, and the precedences that its operands require.
    Infix(&'static str, Precedence, [Precedence; 2]),
    Prefix(&'static str, Precedence),
    Call(&'static str),
}

struct ExprPrinter<'a> {
    names: &'a mut NameTable,
    use_counts: FxHashMap<&'a Expr, usize>,
    shared_names: FxHashMap<&'a Expr, String>,
    text: String,
}

impl NameTable {
    pub fn format_expr(&mut self, expr: &Expr) -> String {
        fn count_uses<'a>(expr: &'a Expr, use_counts: &mut FxHashMap<&'a Expr, usize>) {
            let seen = use_counts.entry(expr).or_default();
            *seen += 1;
            if *seen == 1 {
                expr.iter_operands().for_each(|operand| count_uses(operand, use_counts));
            }
        }
        // Tuning records are keyed by fingerprints, in which a dot product is spelled as its definition.
        let expr = &if self.anonymous { expr.expand_dots() } else { expr.clone() };
        let (scope, mut use_counts) = (self.enter_scope(), FxHashMap::default());
        count_uses(expr, &mut use_counts);
        let mut printer =
            ExprPrinter { names: self, use_counts, shared_names: FxHashMap::default(), text: String::new() };
        printer.print_operand(expr, Precedence::Or);
        let text = printer.text;
        self.exit_scope(scope);
        text
    }

    pub fn format_element(&mut self, buffer: &Buffer, indices: &[Index]) -> String {
        let indices = indices.iter().map(|index| self.format_index(index)).collect();
        self.format_subscript(buffer, indices)
    }

    pub fn format_subscript(&mut self, buffer: &Buffer, parts: Vec<String>) -> String {
        format!("{}[{}]", self.get_buffer_name(buffer), if parts.is_empty() { "()".into() } else { parts.join(", ") })
    }
}

impl<'a> ExprPrinter<'a> {
    fn print_operand(&mut self, expr: &'a Expr, min_precedence: Precedence) {
        if let Some(name) = self.shared_names.get(expr) {
            self.text += name;
        } else if self.use_counts[expr] > 1 && expr.iter_operands().next().is_some() {
            let name = self.names.bind_var(&Var::new("t"));
            self.text += &format!("({name} := ");
            self.print_node(expr, Precedence::Or);
            self.text.push(')');
            self.shared_names.insert(expr, name);
        } else {
            self.print_node(expr, min_precedence);
        }
    }

    fn print_node(&mut self, expr: &'a Expr, min_precedence: Precedence) {
        let syntax = match expr.kind() {
            ExprKind::Const(value) => return self.text += &format_constant(*value),
            ExprKind::Local(local) => return self.text += self.names.get_var_name(&local.id),
            ExprKind::Load(buffer, indices) => return self.text += &self.names.format_element(buffer, indices),
            ExprKind::Index(index) => {
                let (text, needs_parentheses) =
                    (self.names.format_index(index), index.as_var().is_none() && min_precedence > Precedence::Sum);
                return self.print_parenthesized(needs_parentheses, |this| this.text += &text);
            }
            ExprKind::Cond(cond) => {
                let text = self.names.format_cond(cond);
                return self.print_parenthesized(min_precedence > Precedence::Or, |this| this.text += &text);
            }
            ExprKind::Checked(index, body) => return self.print_checked(index, body),
            ExprKind::Sum(var, extent, term) => {
                self.text += &format!("T.inline_sum({}, ", self.names.format_index(extent));
                return self.print_lambda_argument(var, term);
            }
            ExprKind::Unary(UnaryOp::Neg, _) => OperatorSyntax::Prefix("-", Precedence::Sign),
            ExprKind::Unary(UnaryOp::Not, _) if expr.dtype() == DType::Bool => {
                OperatorSyntax::Prefix("not ", Precedence::Not)
            }
            ExprKind::Unary(UnaryOp::Not, _) => OperatorSyntax::Prefix("~", Precedence::Sign),
            ExprKind::Unary(op, _) => OperatorSyntax::Call(get_keyword(&FUNCTIONS, *op)),
            ExprKind::Binary(op, operands) => get_binary_syntax(*op, operands),
            ExprKind::Compare(op, _) => {
                OperatorSyntax::Infix(get_comparison_symbol(*op), Precedence::Comparison, [Precedence::BitOr; 2])
            }
            ExprKind::MulAdd(_) => OperatorSyntax::Call("fma"),
            ExprKind::Cast(_) => OperatorSyntax::Call("Cast"),
            ExprKind::Bitcast(_) => OperatorSyntax::Call("reinterpret"),
            ExprKind::Select(_) => OperatorSyntax::Call("Select"),
            ExprKind::IfThenElse(_) => OperatorSyntax::Call("if_then_else"),
        };
        match syntax {
            OperatorSyntax::Infix(symbol, precedence, sides) => {
                self.print_parenthesized(min_precedence > precedence, |this| {
                    this.print_operands(expr, symbol, |operand_index| sides[operand_index])
                });
            }
            OperatorSyntax::Prefix(symbol, precedence) => {
                self.print_parenthesized(min_precedence > precedence, |this| {
                    this.text += symbol;
                    this.print_operands(expr, "", |_| precedence);
                })
            }
            OperatorSyntax::Call(name) => {
                self.text.extend(["T.", name, "("]);
                if matches!(expr.kind(), ExprKind::Cast(_) | ExprKind::Bitcast(_)) {
                    self.text.extend(["\"", expr.dtype().as_str(), "\", "]);
                }
                self.print_operands(expr, ", ", |_| Precedence::Or);
                self.text.push(')');
            }
        }
    }

    fn print_operands(&mut self, expr: &'a Expr, separator: &str, min_precedence: impl Fn(usize) -> Precedence) {
        for (operand_index, operand) in expr.iter_operands().enumerate() {
            if operand_index > 0 {
                self.text += separator;
            }
            self.print_operand(operand, min_precedence(operand_index));
        }
    }

    fn print_parenthesized(&mut self, needs_parentheses: bool, print: impl FnOnce(&mut Self)) {
        self.text.extend(needs_parentheses.then_some('('));
        print(self);
        self.text.extend(needs_parentheses.then_some(')'));
    }

    fn print_checked(&mut self, index: &'a CheckedIndex, body: &'a Expr) {
        self.text += "T.checked(";
        self.print_operand(&index.value, Precedence::Or);
        self.text += &format!(", {}, {}, ", self.names.format_index(&index.extent), quote_string(&index.error_message));
        self.print_lambda_argument(&index.var, body);
    }

    /// Prints the last argument of a call, and closes the call.
    fn print_lambda_argument(&mut self, var: &Var, body: &'a Expr) {
        self.text += &format!("lambda {}: ", self.names.bind_var(var));
        self.print_operand(body, Precedence::Or);
        self.text.push(')');
        // Another node may bind the same variable to another value.
        self.shared_names.retain(|expr, _| !expr.has_free_var(var));
    }
}

fn get_binary_syntax(op: BinaryOp, [a, b]: &[Expr; 2]) -> OperatorSyntax {
    use Precedence::*;
    let is_float = a.dtype().is_float();
    // Between indices, `//` and `%` mean the index algebra's, whose divisor must be proved not to be zero.
    let between_indices = a.as_index().is_some() && b.as_index().is_some();
    let infix = |symbol, precedence, tighter| OperatorSyntax::Infix(symbol, precedence, [precedence, tighter]);
    match op {
        BinaryOp::Add => infix(" + ", Sum, Product),
        BinaryOp::Sub => infix(" - ", Sum, Product),
        BinaryOp::Mul => infix(" * ", Product, Sign),
        BinaryOp::Div if is_float => infix(" / ", Product, Sign),
        BinaryOp::Div => OperatorSyntax::Call("truncdiv"),
        BinaryOp::Rem => OperatorSyntax::Call(if is_float { "fmod" } else { "truncmod" }),
        BinaryOp::FloorDiv if between_indices => OperatorSyntax::Call("floordiv"),
        BinaryOp::FloorDiv => infix(" // ", Product, Sign),
        BinaryOp::FloorMod if between_indices => OperatorSyntax::Call("floormod"),
        BinaryOp::FloorMod => infix(" % ", Product, Sign),
        BinaryOp::Min => OperatorSyntax::Call("min"),
        BinaryOp::Max => OperatorSyntax::Call("max"),
        BinaryOp::And => infix(" & ", BitAnd, Shift),
        BinaryOp::Or => infix(" | ", BitOr, BitXor),
        BinaryOp::Xor => infix(" ^ ", BitXor, BitAnd),
        BinaryOp::Shl => infix(" << ", Shift, Primary),
        BinaryOp::Shr => infix(" >> ", Shift, Primary),
        BinaryOp::Pow => OperatorSyntax::Call("pow"),
        BinaryOp::DotProduct(dot) => OperatorSyntax::Call(get_keyword(&DOT_PRODUCTS, dot)),
    }
}

fn get_comparison_symbol(op: CompareOp) -> &'static str {
    match op {
        CompareOp::Eq => " == ",
        CompareOp::Ne => " != ",
        CompareOp::Lt => " < ",
        CompareOp::Le => " <= ",
    }
}

/// The shortest text that parses back to the same bits.
pub fn format_constant(value: Scalar) -> String {
    let (dtype, number) = (value.dtype(), value.to_f64());
    match dtype {
        DType::Bool => format!("T.bool({})", if value.is_true() { "True" } else { "False" }),
        _ if dtype.is_integer() => format!("T.{dtype}({})", value.to_int()),
        _ if number.is_infinite() => format!("T.{dtype}(\"{number}\")"),
        _ if value == Scalar::from_f64(dtype, f64::NAN) => format!("T.{dtype}(\"nan\")"),
        _ if number.is_nan() => format!("T.reinterpret(\"{dtype}\", T.uint{}({:#x}))", dtype.bit_width(), value.bits()),
        _ => {
            let short = format!("{:?}", number as f32);
            let round_trips = short.parse().is_ok_and(|read| Scalar::from_f64(dtype, read) == value);
            if round_trips { format!("T.{dtype}({short})") } else { format!("T.{dtype}({number:?})") }
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&NameTable::default().format_expr(self))
    }
}
