//! Substitutions in statement trees, which scheduling and lowering share.

use crate::{Block, Buffer, Index, Loop, Prefetch, Stmt, Store, Var};

/// Whether some index of the statement, at any depth, has a variable that satisfies `predicate`.
pub fn has_var_where(stmt: &Stmt, predicate: &impl Fn(&Var) -> bool) -> bool {
    let in_index = |index: &Index| index.has_var_where(&mut |var| predicate(var));
    let mut found = match stmt {
        Stmt::Loop(node) => in_index(&node.extent),
        Stmt::Block(node) => {
            let spans = node.reads.iter().chain(&node.writes).flatten().flat_map(|region| &region.spans);
            node.predicate.has_index_where(&mut |index| in_index(index))
                || node.axes.iter().any(|axis| in_index(&axis.binding) || in_index(&axis.extent))
                || spans.into_iter().any(|span| in_index(&span.min) || in_index(&span.extent))
        }
        Stmt::Store(node) => node.indices.iter().any(in_index),
        Stmt::Checked(node) => in_index(&node.index.extent),
        Stmt::Prefetch(node) => in_index(&node.offset),
        Stmt::Call(node) => {
            let mut found = false;
            node.iter_values().for_each(|value| value.for_each_index(&mut |index| found |= in_index(index)));
            found
        }
        Stmt::If(_) | Stmt::Let(_) => false,
    };
    if let Some(expr) = stmt.get_expr().filter(|_| !found) {
        expr.for_each_index(&mut |index| found = found || in_index(index));
    }
    found || stmt.iter_children().any(|child| has_var_where(child, predicate))
}

/// Pairs of a variable and what replaces it.
pub type Substitution = Vec<(Var, Index)>;

pub fn build_lookup(values: &[(Var, Index)]) -> impl Fn(&Var) -> Option<Index> {
    |var| Some(values.iter().find(|(candidate, _)| candidate == var)?.1.clone())
}

/// Replaces variables, sharing with `body` the statements that use none of them.
pub fn substitute_vars(body: &[Stmt], values: &[(Var, Index)]) -> Vec<Stmt> {
    let value = build_lookup(values);
    let replace = |stmt: &Stmt| match stmt {
        Stmt::Loop(node) => Loop {
            extent: node.extent.substitute(&value),
            body: substitute_vars(&node.body, values),
            ..Loop::clone(node)
        }
        .into(),
        Stmt::Block(node) => {
            let head =
                Stmt::from(Block { init: Vec::new(), body: Vec::new(), ..Block::clone(node) }).substitute(&value);
            let mut bodies = [&node.init, &node.body].into_iter();
            head.map_bodies(&mut |_| bodies.next().map_or_else(Vec::new, |body| substitute_vars(body, values)))
        }
        _ if has_var_where(stmt, &|var| values.iter().any(|(known, _)| known == var)) => stmt.substitute(&value),
        _ => stmt.clone(),
    };
    body.iter().map(replace).collect()
}

pub type Element = (Buffer, Vec<Index>);

/// Sends each read and write to the element that `remap` gives for it, if any. A prefetch follows the first element.
pub fn remap_accesses(stmt: &Stmt, remap: &impl Fn(&Buffer, &[Index]) -> Option<Element>) -> Stmt {
    fn remap_stores(stmt: &Stmt, remap: &impl Fn(&Buffer, &[Index]) -> Option<Element>) -> Stmt {
        match stmt {
            Stmt::Store(x) if let Some((buffer, indices)) = remap(&x.buffer, &x.indices) => {
                Store { buffer, indices, value: x.value.clone() }.into()
            }
            Stmt::Prefetch(x) if let Some((buffer, _)) = remap(&x.buffer, &vec![Index::ZERO; x.buffer.rank()]) => {
                Prefetch { buffer, offset: x.offset.clone() }.into()
            }
            _ => stmt.map_bodies(&mut |body| body.iter().map(|stmt| remap_stores(stmt, remap)).collect()),
        }
    }
    let mut load = |buffer: &Buffer, load_indices: &[Index]| {
        remap(buffer, load_indices).map(|(buffer, load_indices)| buffer.at(load_indices))
    };
    remap_stores(stmt, remap).map_exprs(&mut |expr| expr.map_loads(&mut load))
}
