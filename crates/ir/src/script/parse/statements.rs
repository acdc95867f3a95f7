//! Loops, stores, conditions and named values.

use ruff_python_ast::{self as ast, Expr as Node};
use ruff_text_size::Ranged;

use super::scope::Symbol;
use super::syntax::{self, bind_arguments, get_positional_arguments, match_builtin_call};
use super::{ParseError, ParseResult, Parser, WithLocation};
use crate::script::keywords::{LOOPS, lookup_keyword};
use crate::script::{Subscript, Value, call_builtin};
use crate::{
    Annotations, Call, CallArgument, Checked, Expr, If, Import, Index, Let, Local, Loop, LoopKind, Prefetch, Stmt,
    Store, Thread, Var,
};

/// Every pass recurses over statements, so their depth is bounded.
pub const MAX_STATEMENT_DEPTH: usize = 500;

/// `count` steps of `step` from `start`.
struct LoopRange {
    start: Index,
    count: Index,
    step: i64,
}

impl Parser {
    /// Runs `parse` at a statement depth that is greater by `levels`.
    pub fn with_nested_stmts<T>(
        &mut self,
        levels: usize,
        location: impl Ranged,
        parse: impl FnOnce(&mut Parser) -> ParseResult<T>,
    ) -> ParseResult<T> {
        self.statement_depth += levels;
        if self.statement_depth > MAX_STATEMENT_DEPTH {
            let message =
                format!("loops, blocks, conditions and named values nest more than {MAX_STATEMENT_DEPTH} deep");
            return Err(ParseError::new(location, message));
        }
        let result = parse(self);
        self.statement_depth -= levels;
        result
    }

    /// As `with_nested_stmts`, in a new scope for the names that `parse` defines.
    pub fn with_nested_scope<T>(
        &mut self,
        levels: usize,
        location: impl Ranged,
        parse: impl FnOnce(&mut Parser) -> ParseResult<T>,
    ) -> ParseResult<T> {
        self.scope.enter_scope();
        let result = self.with_nested_stmts(levels, location, parse);
        self.scope.exit_scope();
        result
    }

    pub fn parse_statements(&mut self, source: &[ast::Stmt]) -> ParseResult<Vec<Stmt>> {
        let mut stmts = Vec::new();
        for (stmt_index, stmt) in source.iter().enumerate() {
            self.scope.inline_bindings.clear();
            if let Some((local, value)) = self.parse_statement(stmt, &mut stmts)? {
                let body = self.with_nested_stmts(1, stmt, |this| this.parse_statements(&source[stmt_index + 1..]))?;
                stmts.push(Let { local, value, body }.into());
                break;
            }
        }
        Ok(stmts)
    }

    /// Appends to `stmts`, or returns a value that the rest of the suite may use.
    pub fn parse_statement(&mut self, stmt: &ast::Stmt, stmts: &mut Vec<Stmt>) -> ParseResult<Option<(Local, Expr)>> {
        match stmt {
            ast::Stmt::Pass(_) => {}
            ast::Stmt::For(inner) if inner.orelse.is_empty() && !inner.is_async => stmts.extend(self.parse_for(inner)?),
            ast::Stmt::If(inner) => stmts.push(self.parse_if(&inner.test, &inner.body, &inner.elif_else_clauses)?),
            ast::Stmt::With(inner) if let [item] = &inner.items[..] => {
                stmts.push(self.with_nested_scope(1, item, |this| this.parse_with_statement(item, &inner.body))?)
            }
            ast::Stmt::Expr(inner) => stmts.extend(self.parse_expr_statement(&inner.value)?),
            ast::Stmt::AugAssign(inner) => stmts.push(self.parse_store(&inner.target, Some(inner.op), &inner.value)?),
            ast::Stmt::AnnAssign(inner) if let Some(value) = &inner.value => {
                return self.parse_assignment(&inner.target, Some(&inner.annotation), value);
            }
            ast::Stmt::Assign(inner) if let [target] = &inner.targets[..] => match target {
                Node::Subscript(_) => stmts.push(self.parse_store(target, None, &inner.value)?),
                _ => return self.parse_assignment(target, None, &inner.value),
            },
            _ => return Err(ParseError::new(stmt, "script has no such statement; use for, if, with or an assignment")),
        }
        Ok(None)
    }

    fn parse_expr_statement(&mut self, node: &Node) -> ParseResult<Option<Stmt>> {
        match match_builtin_call(node).as_ref().map(|(name, call)| (name.as_str(), *call)) {
            None if node.is_string_literal_expr() || node.is_ellipsis_literal_expr() => {}
            Some(("evaluate", call)) => drop(self.parse_integer(bind_arguments(call, ["value"], [])?.0[0])?),
            Some(("func_attr", call)) => {
                let annotations = self.parse_annotations(bind_arguments(call, ["attributes"], [])?.0[0])?;
                self.annotations.extend(annotations);
            }
            Some(("prefetch", call)) => {
                let ([buffer, offset], _) = bind_arguments(call, ["buffer", "offset"], [])?;
                return Ok(Some(
                    Prefetch { buffer: self.resolve_buffer(buffer)?.0, offset: self.parse_index(offset)? }.into(),
                ));
            }
            Some(("call_extern", call)) => {
                let [library, symbol, rest @ ..] = get_positional_arguments(call)? else {
                    return Err(ParseError::new(call, "expected a library, a symbol, and then the arguments"));
                };
                let import = Import::new(&self.parse_string(library)?, &self.parse_string(symbol)?);
                let arguments = rest.iter().map(|node| self.parse_call_argument(node)).collect::<ParseResult<_>>()?;
                return Ok(Some(Call { import, arguments }.into()));
            }
            Some(("reads" | "writes" | "where" | "block_attr", _)) => return Err(build_block_header_error(node)),
            _ => return Err(ParseError::new(node, "this does nothing; store its value in a buffer")),
        }
        Ok(None)
    }

    fn parse_call_argument(&mut self, node: &Node) -> ParseResult<CallArgument> {
        let (kind, call): (fn(_) -> _, _) = match match_builtin_call(node) {
            Some((name, call)) if name == "input" => (CallArgument::Input, call),
            Some((name, call)) if name == "output" => (CallArgument::Output, call),
            _ => return self.parse_value(node)?.to_expr().map(CallArgument::Value).with_location(node),
        };
        let ([name], _) = bind_arguments(call, ["buffer"], [])?;
        match self.resolve_buffer(name)? {
            (buffer, origin, rank) if rank == buffer.rank() && origin.iter().all(|start| start.is_const(0)) => {
                Ok(kind(buffer))
            }
            _ => Err(ParseError::new(name, "an external call takes whole buffers")),
        }
    }

    fn parse_assignment(
        &mut self,
        target: &Node,
        dtype: Option<&Node>,
        node: &Node,
    ) -> ParseResult<Option<(Local, Expr)>> {
        if match_builtin_call(node).is_some_and(|(name, _)| name.starts_with("axis.")) {
            return Err(build_block_header_error(node));
        }
        if self.try_parse_declaration(target, node)? {
            return Ok(None);
        }
        let name = syntax::parse_name(target)?;
        if self.scope.is_defined_in_outer_scope(name) {
            return Err(build_reassignment_error(target));
        }
        if let Some(symbol) = self.parse_literal(node)? {
            self.scope.define_symbol(name, symbol);
            return Ok(None);
        }
        let mut value = self.parse_value(node)?;
        if let Some(dtype) = dtype.map(|dtype| self.parse_dtype(dtype)).transpose()?
            && !(dtype.is_signed() && dtype.bit_width() >= 32 && value.as_index().is_some())
        {
            value = value.convert_for_store(dtype).with_location(node)?.into();
        }
        if value.is_data_independent() {
            self.scope.define_symbol(name, Symbol::Value(value));
            return Ok(None);
        }
        self.define_local(name, &value).map(Some).with_location(node)
    }

    fn define_local(&mut self, name: &str, value: &Value) -> Result<(Local, Expr), String> {
        let local = Local::new(name, value.dtype());
        self.scope.define_symbol(name, Symbol::Value(Expr::from(local.clone()).into()));
        Ok((local, value.to_expr()?))
    }

    fn parse_store(&mut self, target: &Node, update: Option<ast::Operator>, node: &Node) -> ParseResult<Stmt> {
        let (buffer, coordinates) =
            self.parse_element(target.as_subscript_expr().ok_or_else(|| build_reassignment_error(target))?)?;
        let Subscript { indices, checks } = Subscript::new(&buffer, &coordinates).with_location(target)?;
        let mut value = self.parse_value(node)?;
        if let Some(op) = update {
            value = call_builtin(op.as_str(), &[buffer.at(&indices).into(), value]).with_location(node)?;
        }
        let store = Store { value: value.convert_for_store(buffer.dtype()).with_location(node)?, buffer, indices };
        Ok(checks.into_iter().rfold(store.into(), |body, index| Checked { index, body: vec![body] }.into()))
    }

    fn parse_if(&mut self, test: &Node, body: &[ast::Stmt], rest: &[ast::ElifElseClause]) -> ParseResult<Stmt> {
        let cond = self.parse_value(test)?.to_condition().with_location(test)?;
        let then = self.with_nested_scope(1, test, |this| this.parse_statements(body))?;
        self.scope.inline_bindings.clear();
        let otherwise = self.with_nested_scope(1, test, |this| match rest {
            [] => Ok(Vec::new()),
            [ast::ElifElseClause { test: None, body, .. }, ..] => this.parse_statements(body),
            [ast::ElifElseClause { test: Some(test), body, .. }, rest @ ..] => {
                Ok(vec![this.parse_if(test, body, rest)?])
            }
        })?;
        Ok(If { cond, then, otherwise }.into())
    }

    fn parse_with_statement(&mut self, item: &ast::WithItem, body: &[ast::Stmt]) -> ParseResult<Stmt> {
        let (node, name) = (&item.context_expr, item.optional_vars.as_deref().map(syntax::parse_name).transpose()?);
        match (match_builtin_call(node).as_ref().map(|(kind, call)| (kind.as_str(), *call)), name) {
            (Some(("block", call)), None) => self.parse_block(call, body),
            (Some(("init", _)), None) => Err(build_block_header_error(node)),
            (Some(("LetStmt", call)), Some(name)) => {
                let value = self.parse_value(bind_arguments(call, ["value"], [])?.0[0])?;
                let (local, value) = self.define_local(name, &value).with_location(node)?;
                Ok(Let { local, value, body: self.parse_statements(body)? }.into())
            }
            (Some(("checked", call)), Some(name)) => {
                let (index, _) =
                    self.parse_checked_index(name, bind_arguments(call, ["value", "extent", "fault"], [])?.0)?;
                Ok(Checked { index, body: self.parse_statements(body)? }.into())
            }
            _ => Err(ParseError::new(item, "expected T.block(name), T.LetStmt(value) as x, or T.checked(...) as x")),
        }
    }

    fn parse_for(&mut self, source: &ast::StmtFor) -> ParseResult<Vec<Stmt>> {
        let (ranges, kind, annotations) = self.parse_loop_iterator(&source.iter)?;
        let names = syntax::parse_target_names(&source.target, ranges.len())?;
        let vars: Vec<Var> = names.iter().map(|name| Var::new(name)).collect();
        let body = self.with_nested_scope(ranges.len(), &*source.iter, |this| {
            for (var, LoopRange { start, count, step }) in vars.iter().zip(&ranges) {
                let symbol = match step {
                    1 => Symbol::Loop { var: var.clone(), start: start.clone(), extent: count.clone() },
                    _ => Symbol::Value((start + var * *step).into()),
                };
                this.scope.define_symbol(var.name(), symbol);
            }
            this.parse_statements(&source.body)
        })?;
        Ok(vars.into_iter().zip(ranges).rfold(body, |body, (var, range)| {
            vec![Loop { var, extent: range.count, kind, annotations: annotations.clone(), body }.into()]
        }))
    }

    fn parse_loop_iterator(&mut self, node: &Node) -> ParseResult<(Vec<LoopRange>, LoopKind, Annotations)> {
        let expected = "expected range, T.grid, T.serial, T.parallel, T.vectorized, T.unroll or T.thread_binding";
        let (name, call) = match_builtin_call(node).ok_or(expected).with_location(node)?;
        let (range, kind, annotations) = match name.as_str() {
            "grid" => {
                let extents = get_positional_arguments(call)?.iter().map(|extent| self.parse_range(extent, None, None));
                return Ok((extents.collect::<ParseResult<_>>()?, LoopKind::Serial, Annotations::new()));
            }
            "thread_binding" => {
                let ([first], [second, thread, annotations]) =
                    bind_arguments(call, ["start"], ["stop", "thread", "annotations"])?;
                let (stop, thread) = if thread.is_some() { (second, thread) } else { (None, second) };
                let thread =
                    thread.ok_or("expected a thread axis, such as thread=\"threadIdx.x\"").with_location(call)?;
                let kind = LoopKind::Bound(self.parse_string(thread)?.parse::<Thread>().with_location(thread)?);
                (self.parse_range(first, stop, None)?, kind, annotations)
            }
            _ => {
                let kind = lookup_keyword(&LOOPS, if name == "range" { "serial" } else { &name })
                    .ok_or(expected)
                    .with_location(node)?;
                let ([first], [stop, step, annotations]) =
                    bind_arguments(call, ["start"], ["stop", "step", "annotations"])?;
                (self.parse_range(first, stop, step)?, kind, annotations)
            }
        };
        Ok((vec![range], kind, annotations.map(|node| self.parse_annotations(node)).transpose()?.unwrap_or_default()))
    }

    /// The arguments of Python's `range`.
    fn parse_range(&mut self, first: &Node, stop: Option<&Node>, step: Option<&Node>) -> ParseResult<LoopRange> {
        let (start, stop) = match stop {
            Some(stop) => (self.parse_index(first)?, self.parse_index(stop)?),
            None => (Index::ZERO, self.parse_index(first)?),
        };
        let step = match step {
            Some(node) => Some(self.parse_integer(node)?)
                .filter(|step| *step != 0)
                .ok_or("a step is not zero")
                .with_location(node)?,
            None => 1,
        };
        Ok(LoopRange { count: ((stop - &start) * step.signum()).div_ceil(step.abs()), start, step })
    }
}

fn build_block_header_error(node: &Node) -> ParseError {
    ParseError::new(node, "this belongs at the top of a T.block, before its statements")
}

fn build_reassignment_error(target: &Node) -> ParseError {
    ParseError::new(target, "only a buffer's elements can change; use a new name, or a buffer of shape ()")
}
