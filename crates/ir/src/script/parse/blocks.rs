//! Blocks: their axes, predicate, regions and init.

use ruff_python_ast::{self as ast, Expr as Node};

use super::scope::Symbol;
use super::syntax::{self, bind_arguments, get_items, get_positional_arguments, match_builtin_call};
use super::{ParseError, ParseResult, Parser, WithLocation};
use crate::script::keywords::{AXES, lookup_keyword};
use crate::{Axis, AxisKind, Block, Index, Region, Span, Stmt, Var};

/// An axis as written: its name denotes `start` plus the axis, which counts from zero.
struct AxisDomain {
    kind: AxisKind,
    start: Index,
    extent: Index,
    value: Index,
}

impl Parser {
    pub fn parse_block(&mut self, call: &ast::ExprCall, mut body: &[ast::Stmt]) -> ParseResult<Stmt> {
        let (_, [name]) = bind_arguments(call, [], ["name"])?;
        let name = name.map(|name| self.parse_string(name)).transpose()?.unwrap_or_default();
        let mut block = Block::new(&name, Vec::new(), Vec::new(), Vec::new());
        while let [first, rest @ ..] = body
            && self.try_parse_block_header(first, &mut block)?
        {
            body = rest;
        }
        block.body = self.parse_statements(body)?;
        Ok(block.into())
    }

    /// Parses a statement that describes `block` or is a declaration. Returns whether `stmt` was one.
    fn try_parse_block_header(&mut self, stmt: &ast::Stmt, block: &mut Block) -> ParseResult<bool> {
        self.scope.inline_bindings.clear();
        let (node, target) = match stmt {
            ast::Stmt::Expr(inner) => (&*inner.value, None),
            ast::Stmt::Assign(inner) if let [target] = &inner.targets[..] => (&*inner.value, Some(target)),
            ast::Stmt::With(inner) if let [item] = &inner.items[..] => (&item.context_expr, None),
            _ => return Ok(false),
        };
        let Some((name, call)) = match_builtin_call(node) else {
            return Ok(node.is_string_literal_expr() && target.is_none());
        };
        match (name.as_str(), target, stmt) {
            ("init", _, ast::Stmt::With(inner)) => {
                block.init.extend(self.with_nested_scope(1, node, |this| this.parse_statements(&inner.body))?)
            }
            (_, _, ast::Stmt::With(_)) => return Ok(false),
            ("reads", None, _) => block.reads = self.parse_regions(call)?,
            ("writes", None, _) => block.writes = self.parse_regions(call)?,
            ("block_attr", None, _) => {
                block.annotations.extend(self.parse_annotations(bind_arguments(call, ["attributes"], [])?.0[0])?)
            }
            ("where", None, _) => {
                let predicate = self
                    .parse_value(bind_arguments(call, ["predicate"], [])?.0[0])?
                    .to_index_condition()
                    .with_location(call)?;
                block.predicate = block.predicate.clone() & predicate.substitute(&|var| block.get_binding(var));
            }
            (_, Some(target), _) if let Some(kind) = name.strip_prefix("axis.") => {
                self.parse_axes(kind, call, target, block)?
            }
            (_, Some(target @ Node::Name(_)), _) => return self.try_parse_declaration(target, node),
            _ => return Ok(false),
        }
        Ok(true)
    }

    fn parse_axes(&mut self, kind: &str, call: &ast::ExprCall, target: &Node, block: &mut Block) -> ParseResult<()> {
        let domains = match lookup_keyword(&AXES, kind) {
            Some(kind) => vec![self.parse_axis_domain(kind, call)?],
            None if kind == "remap" => self.parse_remap(call)?,
            None => return Err(ParseError::new(&*call.func, "expected T.axis.spatial, reduce, scan or remap")),
        };
        for (name, AxisDomain { kind, start, extent, value }) in
            syntax::parse_target_names(target, domains.len())?.into_iter().zip(domains)
        {
            let [extent, binding] =
                [extent, value - &start].map(|index| index.substitute(&|var| block.get_binding(var)));
            let var = Var::new(name);
            self.scope.define_symbol(name, Symbol::Value((start + &var).into()));
            block.axes.push(Axis { var, kind, extent, binding });
        }
        Ok(())
    }

    fn parse_axis_domain(&mut self, kind: AxisKind, call: &ast::ExprCall) -> ParseResult<AxisDomain> {
        let ([range, binding], _) = bind_arguments(call, ["dom", "binding"], ["dtype"])?;
        let (start, stop) = match get_items(range) {
            [start, stop] => (self.parse_index(start)?, self.parse_index(stop)?),
            _ => (Index::ZERO, self.parse_index(range)?),
        };
        Ok(AxisDomain { kind, extent: stop - &start, start, value: self.parse_index(binding)? })
    }

    fn parse_remap(&mut self, call: &ast::ExprCall) -> ParseResult<Vec<AxisDomain>> {
        let ([kinds, loops], _) = bind_arguments(call, ["kinds", "bindings"], ["dtype"])?;
        let letters = self.parse_string(kinds)?;
        if letters.len() != get_items(loops).len() || !letters.chars().all(|letter| "SR".contains(letter)) {
            return Err(ParseError::new(kinds, "expected an S or an R for each loop"));
        }
        let domain = |(letter, node): (char, &Node)| match self.scope.lookup_symbol(syntax::parse_name(node)?) {
            Some(Symbol::Loop { var, start, extent }) => {
                let kind = if letter == 'S' { AxisKind::Spatial } else { AxisKind::Reduce };
                Ok(AxisDomain { kind, start: start.clone(), extent: extent.clone(), value: start + var })
            }
            _ => Err(ParseError::new(
                node,
                "expected the variable of an enclosing loop; T.axis.spatial takes any binding",
            )),
        };
        letters.chars().zip(get_items(loops)).map(domain).collect()
    }

    /// `None` for a data-dependent region. Analyses use only the accesses themselves, so nothing is lost.
    fn parse_regions(&mut self, call: &ast::ExprCall) -> ParseResult<Option<Vec<Region>>> {
        let mut regions = Vec::new();
        for node in get_positional_arguments(call)?.iter().flat_map(get_items) {
            let subscript =
                node.as_subscript_expr().ok_or("expected a region, such as A[i, 0:8]").with_location(node)?;
            for part in get_items(&subscript.slice) {
                let ends = part
                    .as_slice_expr()
                    .map_or([Some(part), None], |slice| [slice.lower.as_deref(), slice.upper.as_deref()]);
                for end in ends.into_iter().flatten() {
                    if !self.parse_value(end)?.is_data_independent() {
                        return Ok(None);
                    }
                }
            }
            regions.push(self.parse_region(subscript)?);
        }
        Ok(Some(regions))
    }

    pub fn parse_region(&mut self, subscript: &ast::ExprSubscript) -> ParseResult<Region> {
        let ((buffer, axes), mut spans) = (self.resolve_subscript_axes(subscript)?, Vec::new());
        for ((origin, node), buffer_extent) in axes.into_iter().zip(buffer.shape()) {
            let (start, extent) = match node {
                None => (Index::ZERO, Index::ONE),
                Some(Node::Slice(slice)) if slice.step.is_none() => {
                    let start = slice.lower.as_ref().map_or(Ok(Index::ZERO), |start| self.parse_index(start))?;
                    let stop =
                        slice.upper.as_ref().map_or(Ok(buffer_extent - &origin), |stop| self.parse_index(stop))?;
                    (start.clone(), stop - start)
                }
                Some(node) => (self.parse_index(node)?, Index::ONE),
            };
            spans.push(Span { min: origin + start, extent });
        }
        Ok(Region { buffer, spans })
    }
}
