//! The symbol table of a script.

use rustc_hash::FxHashMap;

use crate::script::Value;
use crate::{Annotation, Buffer, Expr, Index, Scalar, Var};

#[derive(Clone)]
pub enum Symbol {
    Value(Value),
    /// The name denotes `start + var`, where `var` counts from zero.
    Loop {
        var: Var,
        start: Index,
        extent: Index,
    },
    /// The name denotes the view of `buffer` that starts at `origin`, along its last `rank` axes.
    Buffer {
        buffer: Buffer,
        origin: Vec<Index>,
        rank: usize,
    },
    /// The parameter at this index, which `T.match_buffer` will describe.
    Handle(usize),
    Text(String),
    List(Vec<Symbol>),
}

impl From<&Annotation> for Symbol {
    fn from(constant: &Annotation) -> Symbol {
        match constant {
            Annotation::Bool(value) => Symbol::Value(Expr::from(Scalar::from(*value)).into()),
            Annotation::Int(value) => Symbol::Value(Value::Int((*value).into())),
            Annotation::Float(value) => Symbol::Value(Value::Float(*value)),
            Annotation::Text(text) => Symbol::Text(text.clone()),
            Annotation::List(items) => Symbol::List(items.iter().map(Symbol::from).collect()),
        }
    }
}

impl From<Buffer> for Symbol {
    fn from(buffer: Buffer) -> Symbol {
        Symbol::Buffer { origin: vec![Index::ZERO; buffer.rank()], rank: buffer.rank(), buffer }
    }
}

#[derive(Default)]
pub struct SymbolTable {
    /// The symbols of each name, innermost last, with the depth of the suite that defined each.
    symbols: FxHashMap<String, Vec<(usize, Symbol)>>,
    /// The names that each open suite defined.
    suites: Vec<Vec<String>>,
    /// The values that `:=` bound in the current statement.
    pub inline_bindings: FxHashMap<String, Value>,
}

impl SymbolTable {
    pub fn enter_scope(&mut self) {
        self.suites.push(Vec::new());
    }

    pub fn exit_scope(&mut self) {
        for name in self.suites.pop().unwrap_or_default() {
            self.symbols.get_mut(&name).and_then(Vec::pop);
        }
    }

    pub fn define_symbol(&mut self, name: &str, symbol: Symbol) {
        self.inline_bindings.remove(name);
        self.symbols.entry(name.into()).or_default().push((self.suites.len(), symbol));
        if let Some(names) = self.suites.last_mut() {
            names.push(name.into());
        }
    }

    pub fn lookup_symbol(&self, name: &str) -> Option<&Symbol> {
        Some(&self.symbols.get(name)?.last()?.1)
    }

    /// Whether an enclosing suite of the function, and not the current one, defined `name`.
    pub fn is_defined_in_outer_scope(&self, name: &str) -> bool {
        let innermost = self.symbols.get(name).and_then(|symbols| symbols.last());
        innermost.is_some_and(|(depth, _)| (1..self.suites.len()).contains(depth))
    }
}
