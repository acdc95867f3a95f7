//! Values, and the constants that describe buffers and loops.

use ruff_python_ast::{self as ast, Expr as Node, Number};
use ruff_python_parser::parse_expression;

use super::scope::Symbol;
use super::syntax::{self, bind_arguments, get_builtin_name, get_items, match_builtin_call};
use super::{MAX_STATEMENT_TOKENS, ParseError, ParseResult, Parser, WithLocation};
use crate::script::value::MAX_EXPRESSION_DEPTH;
use crate::script::{Value, call_builtin, check_shape, get_numeric_limit};
use crate::{Annotation, Annotations, Buffer, CheckedIndex, DType, Expr, Index, Scalar, Var};

/// The origin of a buffer view along one axis, and the subscript's item for that axis unless the view fixes it.
type Coordinate<'a> = (Index, Option<&'a Node>);

impl Parser {
    /// Runs `parse` one level deeper in an expression.
    fn with_nested_expr<T>(
        &mut self,
        node: &Node,
        parse: impl FnOnce(&mut Parser) -> ParseResult<T>,
    ) -> ParseResult<T> {
        // A printed operation takes up to three levels: its name, its check and its constant.
        if self.expression_depth > 3 * MAX_EXPRESSION_DEPTH {
            return Err(ParseError::new(
                node,
                format!("this expression is more than {MAX_EXPRESSION_DEPTH} operations deep"),
            ));
        }
        self.expression_depth += 1;
        let result = parse(self);
        self.expression_depth -= 1;
        result
    }

    pub fn parse_value(&mut self, node: &Node) -> ParseResult<Value> {
        self.with_nested_expr(node, |this| match node {
            Node::NumberLiteral(literal) => match &literal.value {
                Number::Float(value) => Ok(Value::Float(*value)),
                Number::Int(value) => value
                    .as_u64()
                    .map(|inner| Value::Int(inner.into()))
                    .ok_or("this is over 64 bits")
                    .with_location(node),
                Number::Complex { .. } => Err(ParseError::new(node, "complex numbers are not supported")),
            },
            Node::BooleanLiteral(literal) => Ok(Expr::from(Scalar::from(literal.value)).into()),
            Node::Name(name) => this.resolve_name(name),
            Node::Named(named) => {
                let value = this.parse_value(&named.value)?;
                this.scope.inline_bindings.insert(syntax::parse_name(&named.target)?.into(), value.clone());
                Ok(value)
            }
            Node::Subscript(subscript) if let Some(list) = this.resolve_list(&subscript.value) => {
                let subscript_index = this.parse_integer(&subscript.slice)?;
                let item = list.get(
                    (if subscript_index < 0 { subscript_index + list.len() as i64 } else { subscript_index }) as usize,
                );
                if let Some(Symbol::Value(value)) = item {
                    Ok(value.clone())
                } else {
                    Err("no such item").with_location(node)
                }
            }
            Node::Subscript(subscript) => {
                let (buffer, subscript_index) = this.parse_element(subscript)?;
                Value::load_element(&buffer, &subscript_index).with_location(node)
            }
            Node::UnaryOp(inner) => {
                call_builtin(inner.op.as_str(), &[this.parse_value(&inner.operand)?]).with_location(node)
            }
            Node::BinOp(inner) => {
                call_builtin(inner.op.as_str(), &this.parse_values([&*inner.left, &inner.right])?).with_location(node)
            }
            Node::If(inner) => {
                call_builtin("if_then_else", &this.parse_values([&*inner.test, &inner.body, &inner.orelse])?)
                    .with_location(node)
            }
            Node::BoolOp(inner) => {
                fold_conditions(inner.op.as_str(), this.parse_values(&inner.values)?).with_location(node)
            }
            Node::Compare(inner) => {
                let operands = this.parse_values(&inner.operands)?;
                let comparisons =
                    inner.ops.iter().zip(operands.windows(2)).map(|(op, pair)| call_builtin(op.as_str(), pair));
                comparisons
                    .collect::<Result<_, _>>()
                    .and_then(|parts| fold_conditions("and", parts))
                    .with_location(node)
            }
            Node::Call(call) => this.parse_call(node, call),
            _ => Err(ParseError::new(node, "expected a value")),
        })
    }

    fn parse_values<'a>(&mut self, nodes: impl IntoIterator<Item = &'a Node>) -> ParseResult<Vec<Value>> {
        nodes.into_iter().map(|node| self.parse_value(node)).collect()
    }

    pub fn parse_index(&mut self, node: &Node) -> ParseResult<Index> {
        self.parse_value(node)?.to_index().with_location(node)
    }

    pub fn parse_integer(&mut self, node: &Node) -> ParseResult<i64> {
        self.parse_index(node)?.as_const().ok_or("expected a constant").with_location(node)
    }

    fn resolve_name(&mut self, name: &ast::ExprName) -> ParseResult<Value> {
        if let Some(value) = self.scope.inline_bindings.get(name.id.as_str()) {
            return Ok(value.clone());
        }
        match self.scope.lookup_symbol(&name.id) {
            Some(Symbol::Value(value)) => Ok(value.clone()),
            Some(Symbol::Loop { var, start, .. }) => Ok((start + var).into()),
            Some(Symbol::Buffer { .. }) => {
                Err(ParseError::new(name, format!("{0} is a buffer; write {0}[...]", name.id)))
            }
            Some(_) => Err(ParseError::new(name, format!("{} is not a number", name.id))),
            None if self.in_signature => Ok(Index::from(self.declare_size(&name.id)).into()),
            None => Err(ParseError::new(name, format!("{} is not defined here", name.id))),
        }
    }

    /// The buffer that `node` names, and the origin and rank of its view.
    pub fn resolve_buffer(&self, node: &Node) -> ParseResult<(Buffer, Vec<Index>, usize)> {
        let name = syntax::parse_name(node)?;
        match self.scope.lookup_symbol(name) {
            Some(Symbol::Buffer { buffer, origin, rank }) => Ok((buffer.clone(), origin.clone(), *rank)),
            _ => Err(ParseError::new(
                node,
                format!("{name} is not a buffer; declare it with T.Buffer or T.alloc_buffer"),
            )),
        }
    }

    pub fn resolve_subscript_axes<'a>(
        &self,
        subscript: &'a ast::ExprSubscript,
    ) -> ParseResult<(Buffer, Vec<Coordinate<'a>>)> {
        let ((buffer, origin, rank), given) = (self.resolve_buffer(&subscript.value)?, get_items(&subscript.slice));
        if given.len() != rank {
            return Err(ParseError::new(
                subscript,
                format!("this buffer has {rank} axes, but is indexed with {}", given.len()),
            ));
        }
        let parts = std::iter::repeat_n(None, origin.len() - rank).chain(given.iter().map(Some));
        Ok((buffer, origin.into_iter().zip(parts).collect()))
    }

    pub fn parse_element(&mut self, subscript: &ast::ExprSubscript) -> ParseResult<(Buffer, Vec<Value>)> {
        let (buffer, axes) = self.resolve_subscript_axes(subscript)?;
        let mut parse_coordinate = |(start, node): (Index, Option<&Node>)| match node {
            None => Ok(start.into()),
            Some(node) if start.is_const(0) => self.parse_value(node),
            Some(node) => call_builtin("+", &[start.into(), self.parse_value(node)?]).with_location(node),
        };
        Ok((buffer, axes.into_iter().map(&mut parse_coordinate).collect::<ParseResult<_>>()?))
    }

    fn parse_call(&mut self, node: &Node, source: &ast::ExprCall) -> ParseResult<Value> {
        let Some((name, _)) = match_builtin_call(node) else {
            let method = source.func.as_attribute_expr().filter(|method| method.attr.as_str() == "astype");
            let method = method.ok_or("expected one of the functions in T").with_location(&*source.func)?;
            return self.parse_cast(bind_arguments(source, ["dtype"], [])?.0[0], &method.value);
        };
        match name.as_str() {
            "Cast" => bind_arguments(source, ["dtype", "value"], [])
                .and_then(|([dtype, operand], _)| self.parse_cast(dtype, operand)),
            "cast" => bind_arguments(source, ["value", "dtype"], [])
                .and_then(|([operand, dtype], _)| self.parse_cast(dtype, operand)),
            "reinterpret" => self.parse_reinterpret(source),
            "checked" => self.parse_checked_expr(source),
            "inline_sum" => self.parse_inline_sum(source),
            "min_value" | "max_value" | "infinity" => {
                Ok(Expr::from(get_numeric_limit(&name, self.parse_dtype(bind_arguments(source, ["dtype"], [])?.0[0])?))
                    .into())
            }
            "float" => self.parse_number(bind_arguments(source, ["value"], [])?.0[0]),
            _ if let Ok(dtype) = name.parse() => {
                let value = self.parse_number(bind_arguments(source, ["value"], [])?.0[0])?;
                value.cast(dtype).and_then(|expr| Value::from_operation(expr, &[value])).with_location(node)
            }
            _ => {
                // Older TVM repeats the result's type.
                let is_unknown = |keyword: &&ast::Keyword| keyword.arg.as_ref().is_none_or(|name| name != "dtype");
                match source.arguments.keywords.iter().find(is_unknown) {
                    Some(keyword) => Err(ParseError::new(keyword, format!("{name} does not take this keyword"))),
                    None => call_builtin(&name, &self.parse_values(&source.arguments.args)?).with_location(node),
                }
            }
        }
    }

    /// A value, or the text of a float such as `"inf"`.
    fn parse_number(&mut self, node: &Node) -> ParseResult<Value> {
        match node.as_string_literal_expr() {
            Some(text) => {
                text.value.to_str().parse().map(Value::Float).map_err(|_| "expected a number").with_location(node)
            }
            None => self.parse_value(node),
        }
    }

    fn parse_cast(&mut self, dtype: &Node, node: &Node) -> ParseResult<Value> {
        let value = self.parse_value(node)?;
        value.cast(self.parse_dtype(dtype)?).and_then(|expr| Value::from_operation(expr, &[value])).with_location(node)
    }

    fn parse_reinterpret(&mut self, source: &ast::ExprCall) -> ParseResult<Value> {
        let ([dtype, node], _) = bind_arguments(source, ["dtype", "value"], [])?;
        self.parse_value(node)?.reinterpret(self.parse_dtype(dtype)?).with_location(node)
    }

    fn parse_checked_expr(&mut self, source: &ast::ExprCall) -> ParseResult<Value> {
        let ([value, extent, error_message, body], _) =
            bind_arguments(source, ["value", "extent", "fault", "body"], [])?;
        let (name, body) = parse_index_lambda(body)?;
        self.scope.enter_scope();
        let (index, value) = self.parse_checked_index(name, [value, extent, error_message])?;
        let result = self.parse_value(body)?;
        self.scope.exit_scope();
        result
            .to_expr()
            .and_then(|expr| Value::from_operation(Expr::new_checked(index, expr), &[value, result]))
            .with_location(source)
    }

    fn parse_inline_sum(&mut self, source: &ast::ExprCall) -> ParseResult<Value> {
        let ([extent, term], _) = bind_arguments(source, ["extent", "term"], [])?;
        let (extent, (name, term)) = (self.parse_index(extent)?, parse_index_lambda(term)?);
        let var = Var::new(name);
        self.scope.enter_scope();
        self.scope.define_symbol(name, Symbol::Value(Index::from(&var).into()));
        let term = self.parse_value(term)?;
        self.scope.exit_scope();
        term.to_expr()
            .and_then(|expr| Value::from_operation(Expr::inline_sum(var, extent, expr), &[term]))
            .with_location(source)
    }

    /// Defines `name` in the current suite.
    pub fn parse_checked_index(
        &mut self,
        name: &str,
        [node, extent, error_message]: [&Node; 3],
    ) -> ParseResult<(CheckedIndex, Value)> {
        let (var, value) = (Var::new(name), self.parse_value(node)?);
        if !value.dtype().is_integer() {
            return Err(ParseError::new(node, format!("expected an integer, not a {}", value.dtype())));
        }
        let (extent, error_message) = (self.parse_index(extent)?, self.parse_string(error_message)?.into());
        self.scope.define_symbol(name, Symbol::Value(Index::from(&var).into()));
        Ok((CheckedIndex { var, value: value.to_expr().with_location(node)?, extent, error_message }, value))
    }

    pub fn parse_string(&self, node: &Node) -> ParseResult<String> {
        match node {
            Node::StringLiteral(literal) => Ok(literal.value.to_str().into()),
            Node::Name(name) if let Some(Symbol::Text(text)) = self.scope.lookup_symbol(&name.id) => Ok(text.clone()),
            _ => Err(ParseError::new(node, "expected a string")),
        }
    }

    /// `"float32"` or `T.float32`.
    pub fn parse_dtype(&self, node: &Node) -> ParseResult<DType> {
        get_builtin_name(node).map_or_else(|| self.parse_string(node), Ok)?.parse::<DType>().with_location(node)
    }

    fn resolve_list(&self, node: &Node) -> Option<Vec<Symbol>> {
        if let Symbol::List(items) = self.scope.lookup_symbol(&node.as_name_expr()?.id)? {
            Some(items.clone())
        } else {
            None
        }
    }

    pub fn parse_shape(&mut self, node: &Node) -> ParseResult<Vec<Index>> {
        let shape: Vec<Index> = match self.resolve_list(node) {
            Some(extents) => {
                let index = |extent: &Symbol| if let Symbol::Value(value) = extent { value.as_index() } else { None };
                extents
                    .iter()
                    .map(index)
                    .collect::<Option<_>>()
                    .ok_or("expected a list of integers")
                    .with_location(node)?
            }
            _ => get_items(node).iter().map(|extent| self.parse_extent(extent)).collect::<ParseResult<_>>()?,
        };
        check_shape(&shape).map(|()| shape).with_location(node)
    }

    /// An index, or a string that holds one.
    fn parse_extent(&mut self, node: &Node) -> ParseResult<Index> {
        let Some(text) = node.as_string_literal_expr().map(|literal| literal.value.to_str()) else {
            return self.parse_index(node);
        };
        let parsed =
            Some(text).filter(|text| text.len() < MAX_STATEMENT_TOKENS).and_then(|text| parse_expression(text).ok());
        self.parse_index(parsed.ok_or("expected a size").with_location(node)?.expr())
            .map_err(|error| error.message)
            .with_location(node)
    }

    /// The symbol for an assigned compile-time literal: a string or a list.
    pub fn parse_literal(&mut self, node: &Node) -> ParseResult<Option<Symbol>> {
        Ok(match node {
            Node::StringLiteral(_) => Some(Symbol::Text(self.parse_string(node)?)),
            Node::Tuple(_) | Node::List(_) => {
                Some(Symbol::List(self.parse_values(get_items(node))?.into_iter().map(Symbol::Value).collect()))
            }
            _ => None,
        })
    }

    pub fn parse_annotations(&mut self, node: &Node) -> ParseResult<Annotations> {
        let mut entry = |item: &ast::DictItem| {
            Ok((
                self.parse_string(item.key.as_ref().ok_or("expected a key").with_location(item)?)?,
                self.parse_annotation(&item.value)?,
            ))
        };
        node.as_dict_expr().ok_or("expected a dictionary").with_location(node)?.items.iter().map(&mut entry).collect()
    }

    fn parse_annotation(&mut self, node: &Node) -> ParseResult<Annotation> {
        if let Ok(text) = self.parse_string(node) {
            return Ok(Annotation::Text(text));
        }
        if node.is_list_expr() || node.is_tuple_expr() {
            let list = |this: &mut Parser| get_items(node).iter().map(|item| this.parse_annotation(item)).collect();
            return self.with_nested_expr(node, list).map(Annotation::List);
        }
        let value = self.parse_value(node)?;
        let expr = value.cast(if value.dtype().is_float() { DType::F64 } else { value.dtype() }).with_location(node)?;
        Ok(match expr.as_const().ok_or("expected a constant").with_location(node)? {
            constant if constant.dtype() == DType::Bool => Annotation::Bool(constant.is_true()),
            constant if constant.dtype().is_float() => Annotation::Float(constant.to_f64()),
            _ => Annotation::Int(self.parse_integer(node)?),
        })
    }
}

fn fold_conditions(operator: &str, parts: Vec<Value>) -> Result<Value, String> {
    let mut parts = parts.into_iter();
    let first = parts.next().ok_or("expected a condition")?;
    parts.try_fold(first, |all, part| call_builtin(operator, &[all, part]))
}

/// The parameter's name and the body.
fn parse_index_lambda(node: &Node) -> ParseResult<(&str, &Node)> {
    let lambda = node.as_lambda_expr().and_then(|lambda| match &lambda.parameters.as_ref()?.args[..] {
        [only] => Some((only.parameter.name.as_str(), &*lambda.body)),
        _ => None,
    });
    lambda.ok_or("expected a lambda of one index").with_location(node)
}
