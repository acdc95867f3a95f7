//! A trace as the text of a Python function.

use std::fmt::{self, Display, Formatter};

use tilery_ir::{quote_string, to_identifier};

use super::{Arg, Step, TaggedArg, Trace};

/// The methods that take loops as separate arguments in Python, and as one list in Rust.
const VARIADIC_METHODS: [&str; 4] = ["flatten_loops", "fuse", "merge", "reorder"];

impl Display for Trace {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "def apply_trace(s):")?;
        if self.steps.is_empty() {
            return writeln!(f, "    pass");
        }
        self.steps.iter().try_for_each(|step| writeln!(f, "    {step}"))
    }
}

impl Display for Step {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match &self.result {
            Arg::List(handles) if handles.len() > 1 => write!(f, "{} = ", join_args(handles, ", "))?,
            Arg::List(_) | Arg::Named(TaggedArg::Loop(_) | TaggedArg::Block(_)) => write!(f, "{} = ", self.result)?,
            _ => {}
        }
        let args = match &self.args[..] {
            [Arg::List(loops)] if VARIADIC_METHODS.contains(&&*self.name) => loops,
            args => args,
        };
        write!(f, "s.{}({})", to_identifier(&self.name), join_args(args, ", "))
    }
}

impl Display for Arg {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Arg::None => f.write_str("None"),
            Arg::Bool(flag) => f.write_str(if *flag { "True" } else { "False" }),
            Arg::Int(number) => write!(f, "{number}"),
            Arg::Float(number) => write!(f, "{number:?}"),
            Arg::Text(text) => f.write_str(&quote_string(text)),
            Arg::List(items) => write!(f, "[{}]", join_args(items, ", ")),
            Arg::Named(named) => named.fmt(f),
        }
    }
}

impl Display for TaggedArg {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        // An extremum is a method of whichever operand is not an integer literal.
        let method = |name: &str, [a, b]: &[Arg; 2]| match a {
            Arg::Int(_) => format!("{b}.{name}({a})"),
            _ => format!("{a}.{name}({b})"),
        };
        match self {
            TaggedArg::Loop(number) => write!(f, "l{number}"),
            TaggedArg::Block(number) => write!(f, "b{number}"),
            TaggedArg::Buffer(index) => write!(f, "s.buffers[{index}]"),
            TaggedArg::NonFinite(text) => write!(f, "float({})", quote_string(text)),
            TaggedArg::Size(index) => write!(f, "s.sizes[{index}]"),
            TaggedArg::Counter(number) => write!(f, "l{number}.var"),
            TaggedArg::Coordinate(axis) => write!(f, "i{axis}"),
            TaggedArg::Sum(terms) => write!(f, "({})", join_args(terms, " + ")),
            TaggedArg::Product(factors) => write!(f, "({})", join_args(factors, " * ")),
            TaggedArg::Div(operands) => write!(f, "({})", join_args(&operands[..], " // ")),
            TaggedArg::Mod(operands) => write!(f, "({})", join_args(&operands[..], " % ")),
            TaggedArg::Min(operands) => f.write_str(&method("at_most", operands)),
            TaggedArg::Max(operands) => f.write_str(&method("at_least", operands)),
            TaggedArg::Map { coordinates, indices } => {
                write!(f, "lambda {}: [{}]", join_args(coordinates, ", "), join_args(indices, ", "))
            }
            TaggedArg::Read(index) => write!(f, "(\"read\", {index})"),
            TaggedArg::Write(index) => write!(f, "(\"write\", {index})"),
            TaggedArg::Intrinsic { name, description, implementation } => {
                let [name, description, implementation] =
                    [name, description, implementation].map(|text| quote_string(text));
                write!(f, "tilery.Intrinsic({name}, tilery.parse({description}), tilery.parse({implementation}))")
            }
        }
    }
}

fn join_args(args: &[Arg], separator: &str) -> String {
    args.iter().map(Arg::to_string).collect::<Vec<_>>().join(separator)
}
