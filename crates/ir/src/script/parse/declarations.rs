//! Modules, functions, sizes and buffers.

use ruff_python_ast::{self as ast, Expr as Node};
use ruff_text_size::TextRange;

use super::scope::Symbol;
use super::syntax::{self, bind_arguments, get_builtin_name, get_items, match_builtin_call};
use super::{ParseError, ParseResult, Parser, WithLocation};
use crate::{Annotation, Buffer, Cond, DType, Func, Index, Scope, Stmt, StrideAlignment, Var};

/// The attributes that TVM prints for every function, and that Tilery assumes.
const IMPLIED_ATTRIBUTES: [&str; 3] = ["global_symbol", "tir.noalias", "tirx.noalias"];

impl Parser {
    pub fn parse_module(mut self, body: &[ast::Stmt]) -> ParseResult<Func> {
        let mut functions = Vec::new();
        for stmt in body
            .iter()
            .flat_map(|inner| inner.as_class_def_stmt().map_or(std::slice::from_ref(inner), |class| &class.body))
        {
            match stmt {
                ast::Stmt::FunctionDef(function) => functions.push(function),
                ast::Stmt::Import(_) | ast::Stmt::ImportFrom(_) => {}
                ast::Stmt::Expr(inner) if inner.value.is_string_literal_expr() => {}
                ast::Stmt::Assign(inner) if let [target] = &inner.targets[..] => {
                    self.parse_global(target, &inner.value)?
                }
                _ => return Err(ParseError::new(stmt, "expected a function under @T.prim_func")),
            }
        }
        match (&functions[..], functions.iter().find(|function| function.name.as_str() == "main")) {
            ([function], _) | (_, Some(function)) => self.parse_function(function),
            ([], _) => Err(ParseError::new(TextRange::default(), "the script defines no function")),
            ([_, second, ..], _) => Err(ParseError::new(&second.name, "of several functions, one must be called main")),
        }
    }

    fn parse_global(&mut self, target: &Node, node: &Node) -> ParseResult<()> {
        if !self.try_declare_sizes(target, node)? {
            let symbol = self.parse_literal(node)?.map_or_else(|| self.parse_value(node).map(Symbol::Value), Ok)?;
            self.scope.define_symbol(syntax::parse_name(target)?, symbol);
        }
        Ok(())
    }

    fn parse_function(mut self, function: &ast::StmtFunctionDef) -> ParseResult<Func> {
        let params = &function.parameters.args;
        if params.len() != function.parameters.len() || params.iter().any(|param| param.default.is_some()) {
            return Err(ParseError::new(&*function.parameters, "expected plain parameters, with no defaults"));
        }
        self.scope.enter_scope();
        self.in_signature = true;
        for (param_index, param) in params.iter().enumerate() {
            if params[..param_index].iter().any(|earlier| earlier.name().id == param.name().id) {
                return Err(ParseError::new(param.name(), "an earlier parameter has this name"));
            }
            self.parse_parameter(&param.parameter)?;
        }
        self.in_signature = false;
        let mut body = self.parse_statements(&function.body)?;
        if let [Stmt::Block(root)] = &body[..]
            && (root.name.as_str(), root.axes.len(), root.init.len(), &root.predicate) == ("root", 0, 0, &Cond::TRUE)
        {
            self.annotations.extend(root.annotations.clone());
            body = root.body.clone();
        }
        let name = match self.annotations.get("global_symbol") {
            Some(Annotation::Text(symbol)) => symbol.clone(),
            _ => function.name.to_string(),
        };
        self.annotations.retain(|key, _| !IMPLIED_ATTRIBUTES.contains(&key.as_str()));
        let require_buffer = |(buffer, param): (Option<Buffer>, _)| {
            buffer.ok_or("no T.match_buffer describes this").with_location(param)
        };
        let params = self.params.into_iter().zip(params).map(require_buffer).collect::<ParseResult<_>>()?;
        Ok(Func { name, params, sizes: self.sizes, temps: self.temps, annotations: self.annotations, body })
    }

    fn parse_parameter(&mut self, param: &ast::Parameter) -> ParseResult<()> {
        let name = param.name.as_str();
        let buffer = match param.annotation.as_deref() {
            Some(node) if get_builtin_name(node).is_some_and(|kind| kind == "handle") => None,
            Some(node)
                if let Some(("Buffer", call)) =
                    match_builtin_call(node).as_ref().map(|(kind, call)| (&**kind, call)) =>
            {
                Some(self.parse_buffer_type(name, call, 0)?)
            }
            Some(Node::Subscript(old)) if get_builtin_name(&old.value).is_some_and(|kind| kind == "Buffer") => {
                let [shape, dtype] = get_items(&old.slice) else {
                    return Err(ParseError::new(old, "expected a shape and a dtype"));
                };
                Some(Buffer::new(name, self.parse_dtype(dtype)?, self.parse_shape(shape)?))
            }
            _ => {
                return Err(ParseError::new(
                    param,
                    "expected T.Buffer(shape, dtype) or T.handle; a scalar is a buffer of shape ()",
                ));
            }
        };
        self.scope.define_symbol(name, buffer.clone().map_or(Symbol::Handle(self.params.len()), Symbol::from));
        self.params.push(buffer);
        Ok(())
    }

    pub fn declare_size(&mut self, name: &str) -> Var {
        let size = Var::size(name);
        self.scope.define_symbol(name, Symbol::Value(Index::from(&size).into()));
        self.sizes.push(size.clone());
        size
    }

    /// Parses a size declaration such as `n = T.int64()`. Returns whether `node` was one.
    fn try_declare_sizes(&mut self, target: &Node, node: &Node) -> ParseResult<bool> {
        let is_size = |node: &Node| {
            match_builtin_call(node).is_some_and(|(name, call)| {
                let is_bare_integer = name.parse().is_ok_and(DType::is_integer) && call.arguments.args.is_empty();
                is_bare_integer || ["var", "Var", "SizeVar", "TypeVar"].contains(&name.as_str())
            })
        };
        if get_items(node).is_empty() || !get_items(node).iter().all(is_size) {
            return Ok(false);
        }
        for name in syntax::parse_target_names(target, get_items(node).len())? {
            // The signature has often used it already. Declarations give the order in which sizes are passed.
            match self.sizes.iter().position(|size| size.name() == name) {
                Some(size_index) => self.sizes[size_index..].rotate_left(1),
                None => drop(self.declare_size(name)),
            }
        }
        Ok(true)
    }

    /// Parses an assignment that declares sizes or a buffer. Returns whether `node` was one.
    pub fn try_parse_declaration(&mut self, target: &Node, node: &Node) -> ParseResult<bool> {
        let symbol = match match_builtin_call(node) {
            Some((kind, call)) if kind == "alloc_buffer" => {
                let buffer = self.parse_buffer_type(syntax::parse_name(target)?, call, 0)?;
                self.temps.push(buffer.clone());
                buffer.into()
            }
            Some((kind, call)) if kind == "match_buffer" => {
                self.parse_match_buffer(syntax::parse_name(target)?, call)?
            }
            _ => return self.try_declare_sizes(target, node),
        };
        self.scope.define_symbol(syntax::parse_name(target)?, symbol);
        Ok(true)
    }

    fn parse_match_buffer(&mut self, name: &str, call: &ast::ExprCall) -> ParseResult<Symbol> {
        let source = call.arguments.args.first().ok_or("expected a parameter or a region").with_location(call)?;
        let declared = self.parse_buffer_type(name, call, 1)?;
        if let Node::Subscript(subscript) = source {
            let region = self.parse_region(subscript)?;
            let extents: Vec<Index> = region.spans.iter().map(|span| span.extent.clone()).collect();
            if declared.dtype() != region.buffer.dtype() || !extents.ends_with(declared.shape()) {
                return Err(ParseError::new(call, format!("the region is {}{extents:?}", region.buffer.dtype())));
            }
            let origin = region.spans.into_iter().map(|span| span.min).collect();
            return Ok(Symbol::Buffer { buffer: region.buffer, origin, rank: declared.rank() });
        }
        match self.scope.lookup_symbol(syntax::parse_name(source)?) {
            Some(&Symbol::Handle(param_index)) if self.params[param_index].is_none() => {
                Ok(self.params[param_index].insert(declared).clone().into())
            }
            _ => Err(ParseError::new(source, "expected a T.handle parameter that has no buffer yet")),
        }
    }

    /// The buffer that `call` describes, after its first `skipped` arguments.
    fn parse_buffer_type(&mut self, name: &str, call: &ast::ExprCall, skipped: usize) -> ParseResult<Buffer> {
        // Buffers are dense and need no alignment, so TVM's alignment and offset hints are ignored.
        let options = ["dtype", "scope", "storage_align", "align", "offset_factor"];
        let (shape, [dtype, scope, alignments, ..]) = match skipped {
            0 => bind_arguments(call, ["shape"], options).map(|([shape], options)| (shape, options))?,
            _ => bind_arguments(call, ["param", "shape"], options).map(|([_, shape], options)| (shape, options))?,
        };
        let shape = self.parse_shape(shape)?;
        let dtype = dtype.map_or(Ok(DType::F32), |node| self.parse_dtype(node))?;
        let scope =
            scope.map_or(Ok(Scope::Global), |node| self.parse_string(node)?.parse::<Scope>().with_location(node))?;
        let alignments =
            alignments.map_or(&[][..], get_items).iter().map(|node| self.parse_alignment(node, shape.len()));
        Ok(Buffer::with_storage(name, dtype, shape.clone(), scope, alignments.collect::<ParseResult<_>>()?))
    }

    fn parse_alignment(&mut self, node: &Node, rank: usize) -> ParseResult<StrideAlignment> {
        match get_items(node).iter().map(|item| self.parse_integer(item)).collect::<ParseResult<Vec<_>>>()?[..] {
            [axis, factor, offset] if (0..rank as i64).contains(&axis) && factor > 0 && offset >= 0 => {
                Ok(StrideAlignment { axis: axis as usize, factor, offset })
            }
            _ => Err(ParseError::new(
                node,
                "expected (axis, factor, offset), with an axis of the buffer and a positive factor",
            )),
        }
    }
}
