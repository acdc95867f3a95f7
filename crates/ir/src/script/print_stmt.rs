//! Prints functions and statements.

use std::fmt;

use super::keywords::{AXES, LOOPS, get_keyword};
use super::names::{NameTable, quote_string, to_identifier};
use super::print_expr::format_constant;
use crate::{
    Annotation, Annotations, Axis, AxisKind, Block, BlockId, Buffer, CallArgument, DType, Func, Index, Loop, LoopKind,
    Region, Scalar, Scope, Span, Stmt, Var,
};

const INDENT: &str = "    ";

#[derive(Default)]
struct Printer<'a> {
    names: NameTable,
    /// Selects the statements to underline.
    underline_filter: Option<&'a dyn Fn(&Stmt) -> bool>,
    underline_next: bool,
    loops: Vec<(Var, Index)>,
    depth: usize,
    text: String,
}

impl Func {
    /// The script, with the first line of each statement that `should_underline` selects underlined.
    pub fn format_underlined(&self, should_underline: &dyn Fn(&Stmt) -> bool) -> String {
        Printer { underline_filter: Some(should_underline), ..Printer::default() }.print_func(self)
    }

    pub fn format_with_loop_underlined(&self, var: &Var) -> String {
        self.format_underlined(&|stmt| matches!(stmt, Stmt::Loop(inner) if inner.var == *var))
    }

    pub fn format_with_block_underlined(&self, id: &BlockId) -> String {
        self.format_underlined(&|stmt| matches!(stmt, Stmt::Block(block) if block.id == *id))
    }

    /// The script without names or declared regions. Functions with the same one compile to the same code.
    pub fn compute_fingerprint(&self) -> String {
        let mut printer = Printer::default();
        printer.names.anonymous = true;
        printer.print_func(self)
    }
}

/// Whether two functions differ only in names and declared regions. Indices compare by their normal forms.
pub fn structural_equal(a: &Func, b: &Func) -> bool {
    let sizes_in_order_of_use = |func: &Func| {
        let mut sizes = Vec::new();
        func.params.iter().flat_map(Buffer::shape).for_each(|extent| extent.collect_vars(&mut sizes));
        func.sizes.iter().for_each(|size| Index::from(size).collect_vars(&mut sizes));
        Func { sizes, ..func.clone() }
    };
    sizes_in_order_of_use(a).compute_fingerprint() == sizes_in_order_of_use(b).compute_fingerprint()
}

impl fmt::Display for Func {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Printer::default().print_func(self))
    }
}

impl fmt::Display for Stmt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut printer = Printer::default();
        printer.print_stmts(std::slice::from_ref(self));
        f.write_str(&printer.text)
    }
}

impl Printer<'_> {
    fn print_line(&mut self, line: &str) {
        self.text.extend(std::iter::repeat_n(INDENT, self.depth).chain([line, "\n"]));
        if std::mem::take(&mut self.underline_next) {
            self.print_line(&"^".repeat(line.chars().count()));
        }
    }

    fn is_underlined(&self, stmt: &Stmt) -> bool {
        self.underline_filter.is_some_and(|should_underline| should_underline(stmt))
    }

    /// `header:` and, indented, what `body` prints.
    fn print_suite(&mut self, header: &str, body: impl FnOnce(&mut Self)) {
        self.print_line(&format!("{header}:"));
        self.depth += 1;
        let (start, scope) = (self.text.len(), self.names.enter_scope());
        body(self);
        if self.text.len() == start {
            self.print_line("pass");
        }
        self.names.exit_scope(scope);
        self.depth -= 1;
    }

    fn print_func(mut self, func: &Func) -> String {
        let sizes: Vec<String> = func.sizes.iter().map(|size| self.names.bind_var(size)).collect();
        let mut param = |buffer| {
            format!("{}: T.Buffer({})", self.names.get_buffer_name(buffer), self.format_buffer_type(buffer, true))
        };
        let params = func.params.iter().map(&mut param).collect::<Vec<_>>().join(", ");
        let name = to_identifier(if self.names.anonymous { "main" } else { &func.name });
        self.print_line("@T.prim_func");
        self.print_suite(&format!("def {name}({params})"), |this| {
            if !func.annotations.is_empty() {
                this.print_line(&format!("T.func_attr({})", format_annotations(&func.annotations)));
            }
            sizes.iter().for_each(|size| this.print_line(&format!("{size} = T.int64()")));
            for temp in &func.temps {
                let line = format!(
                    "{} = T.alloc_buffer({})",
                    this.names.get_buffer_name(temp),
                    this.format_buffer_type(temp, false)
                );
                this.print_line(&line);
            }
            this.print_stmts(&func.body);
        });
        self.text
    }

    /// Python evaluates a signature before the sizes in it exist, so there they are strings.
    fn format_buffer_type(&mut self, buffer: &Buffer, in_signature: bool) -> String {
        let mut extent = |extent: &Index| match self.names.format_index(extent) {
            text if in_signature && extent.as_const().is_none() => quote_string(&text),
            text => text,
        };
        let shape = buffer.shape().iter().map(&mut extent).collect::<Vec<_>>().join(", ");
        let mut text = format!("({shape}{}), \"{}\"", if buffer.rank() == 1 { "," } else { "" }, buffer.dtype());
        if buffer.scope() != Scope::Global {
            text += &format!(", scope=\"{}\"", buffer.scope());
        }
        if !buffer.alignments().is_empty() {
            let triples: Vec<_> = buffer
                .alignments()
                .iter()
                .map(|alignment| (alignment.axis, alignment.factor, alignment.offset))
                .collect();
            text += &format!(", storage_align={triples:?}");
        }
        text
    }

    fn print_stmts(&mut self, stmts: &[Stmt]) {
        for (stmt_index, stmt) in stmts.iter().enumerate() {
            let scope = self.names.enter_scope();
            self.underline_next = self.is_underlined(stmt);
            self.print_stmt(stmt, stmt_index + 1 == stmts.len());
            self.names.exit_scope(scope);
        }
    }

    fn print_stmt(&mut self, stmt: &Stmt, is_last: bool) {
        match stmt {
            Stmt::Loop(inner) => self.print_loop_nest(inner),
            Stmt::Block(inner) => {
                let name = if self.names.anonymous { "" } else { &inner.name };
                self.print_suite(&format!("with T.block({})", quote_string(name)), |this| this.print_block(inner));
            }
            Stmt::Store(inner) => {
                let line = format!(
                    "{} = {}",
                    self.names.format_element(&inner.buffer, &inner.indices),
                    self.names.format_expr(&inner.value)
                );
                self.print_line(&line);
            }
            Stmt::If(inner) => {
                let cond = self.names.format_expr(&inner.cond);
                self.print_suite(&format!("if {cond}"), |this| this.print_stmts(&inner.then));
                if !inner.otherwise.is_empty() {
                    self.print_suite("else", |this| this.print_stmts(&inner.otherwise));
                }
            }
            Stmt::Let(inner) => {
                let (value, name) = (self.names.format_expr(&inner.value), self.names.bind_var(&inner.local.id));
                // An assignment holds to the end of its suite, and only names a value that reads no memory.
                if is_last && !inner.value.is_data_independent() {
                    self.print_line(&format!("{name}: T.{} = {value}", inner.local.dtype));
                    self.print_stmts(&inner.body);
                } else {
                    self.print_suite(&format!("with T.LetStmt({value}) as {name}"), |this| {
                        this.print_stmts(&inner.body)
                    });
                }
            }
            Stmt::Checked(inner) => {
                let (value, extent) =
                    (self.names.format_expr(&inner.index.value), self.names.format_index(&inner.index.extent));
                let (error_message, name) =
                    (quote_string(&inner.index.error_message), self.names.bind_var(&inner.index.var));
                self.print_suite(&format!("with T.checked({value}, {extent}, {error_message}) as {name}"), |this| {
                    this.print_stmts(&inner.body)
                });
            }
            Stmt::Call(inner) => {
                let mut parts = vec![quote_string(&inner.import.library), quote_string(&inner.import.symbol)];
                parts.extend(inner.arguments.iter().map(|argument| match argument {
                    CallArgument::Input(buffer) => format!("T.input({})", self.names.get_buffer_name(buffer)),
                    CallArgument::Output(buffer) => format!("T.output({})", self.names.get_buffer_name(buffer)),
                    CallArgument::Value(value) => self.names.format_expr(value),
                }));
                self.print_line(&format!("T.call_extern({})", parts.join(", ")));
            }
            Stmt::Prefetch(inner) => {
                let line = format!(
                    "T.prefetch({}, {})",
                    self.names.get_buffer_name(&inner.buffer),
                    self.names.format_index(&inner.offset)
                );
                self.print_line(&line);
            }
        }
    }

    fn print_loop_nest(&mut self, outermost: &Loop) {
        let is_unannotated_serial =
            |loop_stmt: &Loop| loop_stmt.kind == LoopKind::Serial && loop_stmt.annotations.is_empty();
        let (mut nest, mut body) = (vec![outermost], &outermost.body);
        while let [stmt @ Stmt::Loop(inner)] = &body[..]
            && is_unannotated_serial(outermost)
            && is_unannotated_serial(inner)
            && !(self.underline_next || self.is_underlined(stmt))
            && nest.iter().all(|outer| !inner.extent.uses_var(&outer.var))
        {
            nest.push(inner);
            body = &inner.body;
        }
        let mut arguments =
            nest.iter().map(|loop_stmt| self.names.format_index(&loop_stmt.extent)).collect::<Vec<_>>().join(", ");
        let vars = nest.iter().map(|loop_stmt| self.names.bind_var(&loop_stmt.var)).collect::<Vec<_>>().join(", ");
        let function = match outermost.kind {
            _ if nest.len() > 1 => "T.grid".into(),
            _ if is_unannotated_serial(outermost) => "range".into(),
            LoopKind::Bound(thread) => {
                arguments += &format!(", thread=\"{thread}\"");
                "T.thread_binding".into()
            }
            kind => format!("T.{}", get_keyword(&LOOPS, kind)),
        };
        if !outermost.annotations.is_empty() {
            arguments += &format!(", annotations={}", format_annotations(&outermost.annotations));
        }
        self.loops.extend(nest.iter().map(|loop_stmt| (loop_stmt.var.clone(), loop_stmt.extent.clone())));
        self.print_suite(&format!("for {vars} in {function}({arguments})"), |this| this.print_stmts(body));
        self.loops.truncate(self.loops.len() - nest.len());
    }

    fn print_block(&mut self, block: &Block) {
        self.print_axes(&block.axes);
        if !block.predicate.is_true() {
            let line = format!("T.where({})", self.names.format_cond(&block.predicate));
            self.print_line(&line);
        }
        for (function, regions) in [("reads", &block.reads), ("writes", &block.writes)] {
            if let (Some(regions), false) = (regions, self.names.anonymous) {
                let regions: Vec<String> = regions.iter().map(|region| self.format_region(region)).collect();
                self.print_line(&format!("T.{function}({})", regions.join(", ")));
            }
        }
        if !block.annotations.is_empty() {
            self.print_line(&format!("T.block_attr({})", format_annotations(&block.annotations)));
        }
        if !block.init.is_empty() {
            self.print_suite("with T.init()", |this| this.print_stmts(&block.init));
        }
        self.print_stmts(&block.body);
    }

    /// Adjacent axes that are each bound directly to a loop share a line.
    fn print_axes(&mut self, axes: &[Axis]) {
        let has_trivial_binding = |axis: &Axis| {
            let is_bound_loop =
                |(var, extent): &(Var, Index)| axis.binding.as_var() == Some(var) && axis.extent == *extent;
            axis.kind != AxisKind::Ordered && self.loops.iter().any(is_bound_loop)
        };
        let groups: Vec<&[Axis]> = axes.chunk_by(|a, b| has_trivial_binding(a) && has_trivial_binding(b)).collect();
        for group in groups {
            let bindings =
                group.iter().map(|axis| self.names.format_index(&axis.binding)).collect::<Vec<_>>().join(", ");
            let value = if let [axis] = group {
                format!("{}({}, {bindings})", get_keyword(&AXES, axis.kind), self.names.format_index(&axis.extent))
            } else {
                let letter = |axis: &Axis| if axis.kind == AxisKind::Spatial { 'S' } else { 'R' };
                format!("remap(\"{}\", [{bindings}])", group.iter().map(letter).collect::<String>())
            };
            let vars = group.iter().map(|axis| self.names.bind_var(&axis.var)).collect::<Vec<_>>().join(", ");
            self.print_line(&format!("{vars} = T.axis.{value}"));
        }
    }

    fn format_region(&mut self, region: &Region) -> String {
        let mut span = |span: &Span| match self.names.format_index(&span.min) {
            min if span.extent.is_const(1) => min,
            min => format!("{min}:{}", self.names.format_index(&(&span.min + &span.extent))),
        };
        let spans = region.spans.iter().map(&mut span).collect();
        self.names.format_subscript(&region.buffer, spans)
    }
}

fn format_annotations(annotations: &Annotations) -> String {
    let entries: Vec<String> =
        annotations.iter().map(|(key, value)| format!("{}: {value}", quote_string(key))).collect();
    format!("{{{}}}", entries.join(", "))
}

/// As a Python literal.
impl fmt::Display for Annotation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Annotation::Bool(value) => f.write_str(if *value { "True" } else { "False" }),
            Annotation::Int(value) => write!(f, "{value}"),
            Annotation::Float(value) if value.is_finite() => write!(f, "{value:?}"),
            Annotation::Float(value) => f.write_str(&format_constant(Scalar::from_f64(DType::F64, *value))),
            Annotation::Text(text) => f.write_str(&quote_string(text)),
            Annotation::List(items) => {
                write!(f, "[{}]", items.iter().map(Annotation::to_string).collect::<Vec<_>>().join(", "))
            }
        }
    }
}
