//! Valid and unambiguous Python for the names and strings that users chose.

use rustc_hash::{FxHashMap, FxHashSet};
use unicode_normalization::UnicodeNormalization;

use crate::{Buffer, Cond, Index, Var};

const RESERVED_WORDS: [&str; 38] = [
    "False",
    "None",
    "T",
    "True",
    "__debug__",
    "and",
    "as",
    "assert",
    "async",
    "await",
    "break",
    "class",
    "continue",
    "def",
    "del",
    "elif",
    "else",
    "except",
    "finally",
    "for",
    "from",
    "global",
    "if",
    "import",
    "in",
    "is",
    "lambda",
    "nonlocal",
    "not",
    "or",
    "pass",
    "raise",
    "range",
    "return",
    "try",
    "while",
    "with",
    "yield",
];

/// The names in scope at one point of the printed script.
#[derive(Default)]
pub struct NameTable {
    /// Whether to ignore the names that users chose.
    pub anonymous: bool,
    used_names: FxHashSet<String>,
    /// For each stem, a suffix below which all are in use.
    suffixes: FxHashMap<String, usize>,
    /// Aliases that carry the printed names. They are created in binding order, which determines how terms sort.
    aliases: FxHashMap<Var, Var>,
    buffers: FxHashMap<Buffer, String>,
    bindings: Vec<Binding>,
}

struct Binding {
    var: Var,
    shadowed: Option<Var>,
    stem: String,
    suffix: usize,
}

impl NameTable {
    fn get_stem(&self, preferred_name: &str) -> String {
        if self.anonymous { "v".into() } else { to_identifier(preferred_name) }
    }

    fn reserve_name(&mut self, stem: &str) -> String {
        let suffix = self.suffixes.entry(stem.into()).or_default();
        loop {
            let name = if *suffix == 0 { stem.into() } else { format!("{stem}_{suffix}") };
            *suffix += 1;
            if self.used_names.insert(name.clone()) {
                return name;
            }
        }
    }

    /// Names `var` until the enclosing scope is left.
    pub fn bind_var(&mut self, var: &Var) -> String {
        let stem = self.get_stem(var.name());
        let suffix = self.suffixes.get(&stem).copied().unwrap_or_default();
        let name = self.reserve_name(&stem);
        let shadowed = self.aliases.insert(var.clone(), create_alias(var, &name));
        self.bindings.push(Binding { var: var.clone(), shadowed, stem, suffix });
        name
    }

    /// Starts a scope, and returns the marker that `exit_scope` takes.
    pub fn enter_scope(&self) -> usize {
        self.bindings.len()
    }

    pub fn exit_scope(&mut self, scope: usize) {
        for Binding { var, shadowed, stem, suffix } in self.bindings.drain(scope..).rev() {
            if let Some(alias) = self.aliases.remove(&var) {
                self.used_names.remove(alias.name());
            }
            self.aliases.extend(shadowed.map(|outer| (var, outer)));
            self.suffixes.insert(stem, suffix);
        }
    }

    /// An unbound variable, as in a fragment of a function, keeps one name throughout.
    pub fn get_var_name(&mut self, var: &Var) -> &str {
        if !self.aliases.contains_key(var) {
            let name = self.reserve_name(&self.get_stem(var.name()));
            self.aliases.insert(var.clone(), create_alias(var, &name));
        }
        self.aliases[var].name()
    }

    pub fn get_buffer_name(&mut self, buffer: &Buffer) -> String {
        if !self.buffers.contains_key(buffer) {
            let name = self.reserve_name(&self.get_stem(buffer.name()));
            self.buffers.insert(buffer.clone(), name);
        }
        self.buffers[buffer].clone()
    }

    fn rename_vars(&mut self, index: &Index) -> Index {
        for var in index.get_vars() {
            self.get_var_name(&var);
        }
        index.substitute(&|var| Some((&self.aliases[var]).into()))
    }

    pub fn format_index(&mut self, index: &Index) -> String {
        match index.as_var() {
            Some(var) => self.get_var_name(var).into(),
            None => self.rename_vars(index).to_string(),
        }
    }

    pub fn format_cond(&mut self, cond: &Cond) -> String {
        cond.map_indices(&mut |index| self.rename_vars(index)).to_string()
    }
}

fn create_alias(var: &Var, name: &str) -> Var {
    if var.is_size() { Var::size(name) } else { Var::new(name) }
}

/// The Python identifier closest to `name`.
pub fn to_identifier(name: &str) -> String {
    let mut text: String = name.nfkc().map(|c| if unicode_ident::is_xid_continue(c) { c } else { '_' }).collect();
    if !text.starts_with(|c| c == '_' || unicode_ident::is_xid_start(c)) {
        text.insert(0, '_');
    }
    if RESERVED_WORDS.contains(&text.as_str()) {
        text.push('_');
    }
    text
}

/// `text` as a Python string literal.
pub fn quote_string(text: &str) -> String {
    let mut literal = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => literal.extend(['\\', c]),
            _ if c.is_control() => literal += &format!("\\x{:02x}", u32::from(c)),
            _ => literal.push(c),
        }
    }
    literal + "\""
}
