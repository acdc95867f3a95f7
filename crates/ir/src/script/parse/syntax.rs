//! Helpers that match the Python syntax forms of script.

use ruff_python_ast::{self as ast, Expr as Node};

use super::{ParseError, ParseResult};

/// The module names that scripts import the builtins as.
const MODULES: [&str; 3] = ["T", "tir", "tirx"];

/// `name` for `T.name`, `axis.name` for `T.axis.name`. Newer TVM says `sblock` for `block`.
pub fn get_builtin_name(node: &Node) -> Option<String> {
    let is_module = |node: &Node| node.as_name_expr().is_some_and(|name| MODULES.contains(&name.id.as_str()));
    let attribute = node.as_attribute_expr()?;
    match &*attribute.value {
        Node::Attribute(inner) if is_module(&inner.value) => Some(format!("{}.{}", inner.attr, attribute.attr)),
        module if is_module(module) => Some(attribute.attr.replace("sblock_alloc", "alloc").replace("sblock", "block")),
        _ => None,
    }
}

/// A call of `T.name`, or of an unqualified name such as `range`.
pub fn match_builtin_call(node: &Node) -> Option<(String, &ast::ExprCall)> {
    let call = node.as_call_expr()?;
    Some((get_builtin_name(&call.func).or_else(|| Some(call.func.as_name_expr()?.id.to_string()))?, call))
}

/// The arguments of `call` in the order of `names`, of which it needs the first `REQUIRED`.
pub fn bind_arguments<'a, const REQUIRED: usize, const OPTIONAL: usize>(
    call: &'a ast::ExprCall,
    required: [&str; REQUIRED],
    optional: [&str; OPTIONAL],
) -> ParseResult<([&'a Node; REQUIRED], [Option<&'a Node>; OPTIONAL])> {
    let names: Vec<&str> = required.iter().chain(&optional).copied().collect();
    let expected = || format!("expected the arguments ({})", names.join(", "));
    if let Some(extra_argument) = call.arguments.args.get(names.len()) {
        return Err(ParseError::new(extra_argument, expected()));
    }
    let mut found: Vec<Option<&Node>> =
        (0..names.len()).map(|argument_index| call.arguments.args.get(argument_index)).collect();
    for keyword in &call.arguments.keywords {
        match names.iter().position(|name| keyword.arg.as_ref().is_some_and(|given| given.as_str() == *name)) {
            Some(argument_index) if found[argument_index].is_none() => found[argument_index] = Some(&keyword.value),
            _ => return Err(ParseError::new(keyword, expected())),
        }
    }
    let given: Vec<&Node> = found[..REQUIRED].iter().flatten().copied().collect();
    let rest = std::array::from_fn(|argument_index| {
        found[REQUIRED + argument_index].filter(|node| !node.is_none_literal_expr())
    });
    Ok((given.try_into().map_err(|_| ParseError::new(call, expected()))?, rest))
}

/// The arguments of a call that takes any number, and no keywords.
pub fn get_positional_arguments(call: &ast::ExprCall) -> ParseResult<&[Node]> {
    match call.arguments.keywords.first() {
        Some(keyword) => Err(ParseError::new(keyword, "this call takes no keywords")),
        None => Ok(&call.arguments.args),
    }
}

/// The items of a tuple or list. Anything else is its own only item.
pub fn get_items(node: &Node) -> &[Node] {
    match node {
        Node::Tuple(tuple) => &tuple.elts,
        Node::List(list) => &list.elts,
        _ => std::slice::from_ref(node),
    }
}

pub fn parse_name(node: &Node) -> ParseResult<&str> {
    node.as_name_expr().map(|name| name.id.as_str()).ok_or_else(|| ParseError::new(node, "expected a name"))
}

/// The names that `target` assigns, of which there must be `count`.
pub fn parse_target_names(target: &Node, count: usize) -> ParseResult<Vec<&str>> {
    match get_items(target) {
        given if given.len() == count => given.iter().map(parse_name).collect(),
        given => Err(ParseError::new(target, format!("expected {count} names, not {}", given.len()))),
    }
}
