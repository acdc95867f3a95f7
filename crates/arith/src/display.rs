//! Indices and conditions in TensorIR script's Python syntax.

use std::fmt;

use crate::{Atom, Cond, Index, Op, Term, Var};

type VarNamer<'a> = &'a dyn Fn(&Var) -> String;

impl Index {
    /// The script text of this index, with variables named by `name`.
    pub fn to_script(&self, name: VarNamer) -> String {
        if let Some(Atom::Op(op @ (Op::Min | Op::Max), operands)) = self.with_constant_term(0).as_atom() {
            let [a, b] = [&operands.0, &operands.1].map(|operand| (operand + self.constant_term()).to_script(name));
            return format!("T.{}({a}, {b})", if *op == Op::Min { "min" } else { "max" });
        }
        let mut parts: Vec<(bool, String)> =
            self.terms().iter().map(|term| (term.coefficient < 0, format_term_magnitude(term, name))).collect();
        if self.constant_term() != 0 || parts.is_empty() {
            parts.push((self.constant_term() < 0, self.constant_term().unsigned_abs().to_string()));
        }
        parts.sort_by_key(|(negative, _)| *negative);
        let mut text = String::new();
        for (part_index, (negative, part)) in parts.iter().enumerate() {
            text += &match (part_index, negative) {
                (0, false) => part.clone(),
                (0, true) if part.contains(['/', '%']) => format!("-({part})"),
                (0, true) => format!("-{part}"),
                (_, false) => format!(" + {part}"),
                (_, true) => format!(" - {part}"),
            };
        }
        text
    }

    fn format_operand(&self, name: VarNamer) -> String {
        let is_primary =
            self.as_const() >= Some(0) || !matches!(self.as_atom(), None | Some(Atom::Op(Op::Div | Op::Mod, _)));
        if is_primary { self.to_script(name) } else { format!("({})", self.to_script(name)) }
    }
}

fn format_term_magnitude(term: &Term, name: VarNamer) -> String {
    let format_factor = |(factor_index, atom): (usize, &Atom)| match atom {
        Atom::Var(var) => name(var),
        Atom::Op(op @ (Op::Div | Op::Mod), operands) if factor_index == 0 => {
            let symbol = if *op == Op::Div { "//" } else { "%" };
            format!("{} {symbol} {}", operands.0.format_operand(name), operands.1.format_operand(name))
        }
        Atom::Op(..) => Index::from(atom.clone()).format_operand(name),
    };
    let mut factors: Vec<String> = term.factors.iter().enumerate().map(format_factor).collect();
    if term.coefficient.abs() != 1 {
        factors.push(term.coefficient.abs().to_string());
    }
    factors.join(" * ")
}

impl Cond {
    /// The script text of this condition, with variables named by `name`.
    pub fn to_script(&self, name: VarNamer) -> String {
        let split_sides = |index: &Index| {
            let (positive, rest) = index.partition_terms(|term| term.coefficient > 0);
            (positive, -rest)
        };
        let format_comparison =
            |(a, b): (Index, Index), symbol| format!("{} {symbol} {}", a.to_script(name), b.to_script(name));
        let join_parts = |parts: &[Cond], separator| {
            let format_part = |part: &Cond| match part {
                Cond::Any(_) => format!("({})", part.to_script(name)),
                _ => part.to_script(name),
            };
            parts.iter().map(format_part).collect::<Vec<_>>().join(separator)
        };
        match self {
            Cond::Const(holds) => (if *holds { "True" } else { "False" }).into(),
            Cond::NonNegative(index) if index.constant_term() == 0 => format_comparison(split_sides(index), ">="),
            Cond::NonNegative(index) => match split_sides(index) {
                (positive, bound) if bound.as_const().is_some() => format_comparison((positive, bound), ">="),
                (positive, rest) => {
                    format_comparison((rest.with_constant_term(0), positive + index.constant_term() + 1), "<")
                }
            },
            Cond::Zero(index) => format_comparison(split_sides(index), "=="),
            Cond::NonZero(index) => format_comparison(split_sides(index), "!="),
            Cond::All(parts) => join_parts(parts, " and "),
            Cond::Any(parts) => join_parts(parts, " or "),
        }
    }
}

macro_rules! impl_script_format {
    ($($trait:ident for $type:ty),*) => {$(
        impl fmt::$trait for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.to_script(&|var| var.name().into()))
            }
        }
    )*};
}

impl_script_format!(Display for Index, Debug for Index, Display for Cond, Debug for Cond);
