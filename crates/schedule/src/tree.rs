//! Finding statements, and the few edits that all primitives are made of.

use std::sync::Arc;

use tilery_ir::analysis::get_stmt_at_path;
use tilery_ir::tree::remap_accesses;
pub use tilery_ir::tree::{Substitution, build_lookup, has_var_where, substitute_vars};
use tilery_ir::{
    Axis, Block, BlockId, Buffer, Checked, CheckedIndex, Cond, Expr, ExprKind, Func, If, Index, Let, Local, Loop, Stmt,
    Store, Var,
};

use crate::Result;
use crate::error::bail;

/// The path to a statement, as in [`get_stmt_at_path`].
pub type Path = Vec<usize>;

/// Visits each statement with its path, in pre-order. `visit` returns whether to descend into the children.
pub fn visit_stmts<'a>(func: &'a Func, visit: &mut impl FnMut(&[usize], &'a Stmt) -> bool) {
    fn visit_subtree<'a>(stmt: &'a Stmt, path: &mut Path, visit: &mut impl FnMut(&[usize], &'a Stmt) -> bool) {
        if visit(path, stmt) {
            for (child_index, child) in stmt.iter_children().enumerate() {
                path.push(child_index);
                visit_subtree(child, path, visit);
                path.pop();
            }
        }
    }
    func.body.iter().enumerate().for_each(|(child_index, stmt)| visit_subtree(stmt, &mut vec![child_index], visit));
}

pub fn find_stmt<'a, T>(func: &'a Func, predicate: impl Fn(&'a Stmt) -> Option<T>) -> Option<(Path, T)> {
    let mut found = None;
    visit_stmts(func, &mut |path, stmt| {
        if found.is_none() {
            found = predicate(stmt).map(|item| (path.to_vec(), item));
        }
        found.is_none()
    });
    found
}

pub fn find_loop<'a>(func: &'a Func, var: &Var) -> Result<(Path, &'a Arc<Loop>)> {
    match find_stmt(func, |stmt| as_loop(stmt).filter(|found| found.var == *var)) {
        Some(found) => Ok(found),
        None => bail!(InvalidHandle, "loop {var:?} is not in the function; an earlier step may have replaced it"),
    }
}

pub fn find_block<'a>(func: &'a Func, id: &BlockId) -> Result<(Path, &'a Arc<Block>)> {
    match find_stmt(func, |stmt| as_block(stmt).filter(|found| found.id == *id)) {
        Some(found) => Ok(found),
        None if *id == BlockId::get_root() => {
            bail!(InvalidArgument, "this takes a block inside the root, not the root")
        }
        None => bail!(InvalidHandle, "the block is not in the function; an earlier step may have removed it"),
    }
}

pub fn as_loop(stmt: &Stmt) -> Option<&Arc<Loop>> {
    if let Stmt::Loop(found) = stmt { Some(found) } else { None }
}

pub fn as_block(stmt: &Stmt) -> Option<&Arc<Block>> {
    if let Stmt::Block(found) = stmt { Some(found) } else { None }
}

pub fn get_child_path(path: &[usize], child_index: usize) -> Path {
    [path, &[child_index]].concat()
}

pub fn find_common_prefix<'a>(a: &'a [usize], b: &[usize]) -> &'a [usize] {
    &a[..a.iter().zip(b).take_while(|(left, right)| left == right).count()]
}

/// The statements around the one at `path`, outermost first, without the first `skipped`.
pub fn get_ancestors<'a>(func: &'a Func, path: &[usize], skipped: usize) -> Vec<&'a Stmt> {
    (skipped + 1..path.len()).map(|length| get_stmt_at_path(&func.body, &path[..length])).collect()
}

/// The path of the innermost block around the statement at `path`. It is empty for the root.
pub fn find_scope_path<'a>(func: &Func, path: &'a [usize]) -> &'a [usize] {
    let depth = get_ancestors(func, path, 0).iter().rposition(|stmt| as_block(stmt).is_some());
    &path[..depth.map_or(0, |depth| depth + 1)]
}

/// The path of the outermost loop that holds nothing but loops around the statement at `path`, or else `path`.
pub fn find_exclusive_nest<'a>(func: &Func, path: &'a [usize]) -> &'a [usize] {
    let is_exclusive = |stmt: &&&Stmt| as_loop(stmt).is_some_and(|found| found.body.len() == 1);
    &path[..path.len() - get_ancestors(func, path, 0).iter().rev().take_while(is_exclusive).count()]
}

/// Whether two paths from `parent` start in the same list: not in two branches, or in an init and a body.
pub fn are_in_same_list(parent: &Stmt, a: &[usize], b: &[usize]) -> bool {
    let boundary = match parent {
        Stmt::Block(node) => node.init.len(),
        Stmt::If(node) => node.then.len(),
        _ => 0,
    };
    a.first().map(|child_index| *child_index < boundary) == b.first().map(|child_index| *child_index < boundary)
}

/// Replaces the statement at `path` by others.
pub fn splice_stmts(body: &mut Vec<Stmt>, path: &[usize], stmts: Vec<Stmt>) {
    if let [child_index] = path {
        body.splice(child_index..=child_index, stmts);
        return;
    }
    let (first, second) = match &mut body[path[0]] {
        Stmt::Loop(node) => (&mut Arc::make_mut(node).body, None),
        Stmt::Let(node) => (&mut Arc::make_mut(node).body, None),
        Stmt::Checked(node) => (&mut Arc::make_mut(node).body, None),
        Stmt::Block(node) => {
            let Block { init, body, .. } = Arc::make_mut(node);
            (init, Some(body))
        }
        Stmt::If(node) => {
            let If { then, otherwise, .. } = Arc::make_mut(node);
            (then, Some(otherwise))
        }
        Stmt::Store(_) | Stmt::Prefetch(_) | Stmt::Call(_) => {
            unreachable!("a path leads through statements with children")
        }
    };
    match second.filter(|_| path[1] >= first.len()) {
        Some(second) => splice_stmts(second, &[&[path[1] - first.len()], &path[2..]].concat(), stmts),
        None => splice_stmts(first, &path[1..], stmts),
    }
}

/// Removes the statement at `path`, with the loops and branches that held nothing else.
pub fn remove_stmt(func: &mut Func, path: &[usize]) {
    let is_emptied = |stmt: &&&Stmt| matches!(stmt, Stmt::Loop(_) | Stmt::If(_)) && stmt.iter_children().count() == 1;
    let emptied = get_ancestors(func, path, 0).iter().rev().take_while(is_emptied).count();
    splice_stmts(&mut func.body, &path[..path.len() - emptied], Vec::new());
}

/// `body` inside `loops`, outermost first, whose own bodies are dropped.
pub fn build_loop_nest(loops: impl DoubleEndedIterator<Item = Loop>, body: Vec<Stmt>) -> Vec<Stmt> {
    loops.rev().fold(body, |body, outer| vec![Loop { body, ..outer }.into()])
}

pub fn build_serial_loop(var: &Var, extent: &Index) -> Loop {
    Loop::new_serial(var.clone(), extent.clone(), Vec::new())
}

/// Makes `body` do nothing unless `cond` holds. Blocks take it as a predicate, so that nests stay perfect.
pub fn add_guard(body: &[Stmt], cond: &Cond) -> Vec<Stmt> {
    let guard = |stmt: &Stmt| match stmt {
        _ if cond.is_true() => stmt.clone(),
        Stmt::Prefetch(_) => stmt.clone(),
        Stmt::Loop(_) => stmt.map_bodies(&mut |inner| add_guard(inner, cond)),
        Stmt::Block(block) => Block { predicate: cond.clone() & block.predicate.clone(), ..Block::clone(block) }.into(),
        _ => If { cond: cond.clone().into(), then: vec![stmt.clone()], otherwise: Vec::new() }.into(),
    };
    body.iter().map(guard).collect()
}

/// A copy that declares its own variables and blocks, so that it can appear beside the original.
pub fn duplicate_stmts(body: &[Stmt], block_suffix: &str) -> Vec<Stmt> {
    let renamed =
        |body: &[Stmt], values: &[(Var, Index)]| duplicate_stmts(&substitute_vars(body, values), block_suffix);
    let copy = |stmt: &Stmt| match stmt {
        Stmt::Loop(node) => {
            let var = node.var.duplicate();
            Loop { body: renamed(&node.body, &[(node.var.clone(), (&var).into())]), var, ..Loop::clone(node) }.into()
        }
        Stmt::Block(node) => {
            let axes: Vec<Axis> =
                node.axes.iter().map(|axis| Axis { var: axis.var.duplicate(), ..axis.clone() }).collect();
            let values: Substitution =
                node.axes.iter().zip(&axes).map(|(old, new)| (old.var.clone(), (&new.var).into())).collect();
            let (init, body) = (renamed(&node.init, &values), renamed(&node.body, &values));
            let (id, name) = (BlockId::new_unique(), format!("{}{block_suffix}", node.name));
            Block { id, name, axes, init, body, reads: None, writes: None, ..Block::clone(node) }.into()
        }
        Stmt::Checked(node) => {
            let index = CheckedIndex { var: node.index.var.duplicate(), ..node.index.clone() };
            Checked { body: renamed(&node.body, &[(node.index.var.clone(), (&index.var).into())]), index }.into()
        }
        Stmt::Let(node) => {
            let local = Local { id: node.local.id.duplicate(), dtype: node.local.dtype };
            let mut rename = |expr: &Expr| replace_local(expr, &node.local, &local.clone().into());
            let body: Vec<Stmt> = node.body.iter().map(|stmt| stmt.map_exprs(&mut rename)).collect();
            Let { local, value: node.value.clone(), body: duplicate_stmts(&body, block_suffix) }.into()
        }
        _ => stmt.map_bodies(&mut |inner| duplicate_stmts(inner, block_suffix)),
    };
    body.iter().map(copy).collect()
}

/// Redirects the accesses of `old` to `new`, at the indices that `map` gives for theirs.
pub fn redirect_accesses(stmt: &Stmt, old: &Buffer, new: &Buffer, map: &impl Fn(&[Index]) -> Vec<Index>) -> Stmt {
    remove_declared_regions(&remap_accesses(stmt, &|buffer, indices| {
        (buffer == old).then(|| (new.clone(), map(indices)))
    }))
}

/// Removes the regions that a script declared, once they may be stale.
pub fn remove_declared_regions(stmt: &Stmt) -> Stmt {
    match stmt.map_bodies(&mut |body| body.iter().map(remove_declared_regions).collect()) {
        Stmt::Block(block) => Block { reads: None, writes: None, ..Arc::unwrap_or_clone(block) }.into(),
        other => other,
    }
}

/// A new buffer like `buffer`, under another name.
pub fn duplicate_buffer(buffer: &Buffer, suffix: &str) -> Buffer {
    let name = format!("{}{suffix}", buffer.name());
    Buffer::with_storage(&name, buffer.dtype(), buffer.shape().to_vec(), buffer.scope(), buffer.alignments().to_vec())
}

/// The only store of a body, with its `let`s inlined, and the condition that guards it.
pub fn match_single_store(body: &[Stmt]) -> Option<(Store, Cond)> {
    match body {
        [Stmt::Store(store)] => Some((Store::clone(store), Cond::TRUE)),
        [Stmt::If(branch)] if branch.otherwise.is_empty() => {
            let (store, inner) = match_single_store(&branch.then)?;
            Some((store, branch.cond.as_cond()? & inner))
        }
        [Stmt::Let(binding)] => {
            let (store, guard) = match_single_store(&binding.body)?;
            Some((Store { value: replace_local(&store.value, &binding.local, &binding.value), ..store }, guard))
        }
        _ => None,
    }
}

fn replace_local(expr: &Expr, local: &Local, value: &Expr) -> Expr {
    expr.replace_nodes(&mut |node| {
        matches!(node.kind(), ExprKind::Local(found) if found == local).then(|| value.clone())
    })
}

/// Whether `expr` uses a `let`, or a variable that is neither among `known` nor its own.
pub fn has_free_value(expr: &Expr, known: &[Var]) -> bool {
    let (mut known, mut found) = (known.to_vec(), false);
    expr.walk(&mut |node| match node.kind() {
        _ if let Some((var, _)) = node.as_binder() => known.push(var.clone()),
        kind => found |= matches!(kind, ExprKind::Local(_)),
    });
    expr.for_each_index(&mut |index| found = found || index.has_var_where(&mut |var| !known.contains(var)));
    found
}
