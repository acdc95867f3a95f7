use std::sync::Arc;

use tilery_ir::analysis::{StatementContext, get_stmt_at_path};
use tilery_ir::{Block, BlockId, Buffer, Func, Index, Loop, Stmt, Var};

use crate::error::bail;
use crate::tree::{self, Path};
use crate::{Handle, Result};

/// The function while one primitive edits it. It is discarded on an error.
pub struct CandidateFunc {
    pub func: Func,
    /// Whether the primitive may have changed which elements some iteration of a loop accesses.
    pub moves_accesses: bool,
}

impl CandidateFunc {
    pub fn find_loop(&self, var: &Var) -> Result<(Path, Arc<Loop>)> {
        tree::find_loop(&self.func, var).map(|(path, found)| (path, found.clone()))
    }

    pub fn find_block(&self, id: &BlockId) -> Result<(Path, Arc<Block>)> {
        tree::find_block(&self.func, id).map(|(path, found)| (path, found.clone()))
    }

    pub fn find_handle(&self, handle: &Handle) -> Result<Path> {
        Ok(match handle {
            Handle::Loop(var) => self.find_loop(var)?.0,
            Handle::Block(id) => self.find_block(id)?.0,
        })
    }

    pub fn get_stmt(&self, path: &[usize]) -> Stmt {
        get_stmt_at_path(&self.func.body, path).clone()
    }

    pub fn compute_context(&self, path: &[usize]) -> StatementContext {
        StatementContext::from_path(&self.func, path)
    }

    pub fn replace_stmt(&mut self, path: &[usize], stmts: Vec<Stmt>) {
        tree::splice_stmts(&mut self.func.body, path, stmts);
    }

    pub fn insert_before(&mut self, path: &[usize], stmts: Vec<Stmt>) {
        self.replace_stmt(path, [stmts, vec![self.get_stmt(path)]].concat());
    }

    pub fn insert_after(&mut self, path: &[usize], stmts: Vec<Stmt>) {
        self.replace_stmt(path, [vec![self.get_stmt(path)], stmts].concat());
    }

    /// Removes a temporary that nothing reads or writes any more.
    pub fn remove_temp(&mut self, buffer: &Buffer) {
        self.func.temps.retain(|temp| temp != buffer);
        let match_prefetch = |stmt: &Stmt| matches!(stmt, Stmt::Prefetch(hint) if hint.buffer == *buffer).then_some(());
        while let Some((path, ())) = tree::find_stmt(&self.func, match_prefetch) {
            tree::remove_stmt(&mut self.func, &path);
        }
    }

    /// The variables that an index may use at `path`: the sizes, and those that the enclosing statements declare.
    pub fn collect_vars_in_scope(&self, path: &[usize]) -> Vec<Var> {
        let mut vars = self.func.sizes.clone();
        for stmt in tree::get_ancestors(&self.func, path, 0) {
            match stmt {
                Stmt::Loop(inner) => vars.push(inner.var.clone()),
                Stmt::Checked(inner) => vars.push(inner.index.var.clone()),
                Stmt::Block(inner) => vars.extend(inner.axes.iter().map(|axis| axis.var.clone())),
                _ => {}
            }
        }
        vars
    }

    /// Checks an index that the user gave, to be evaluated at `path`.
    pub fn check_index(&self, index: &Index, path: &[usize]) -> Result<()> {
        if index.as_const().is_some() {
            return Ok(());
        }
        let loops = tree::get_ancestors(&self.func, path, 0).into_iter().filter_map(tree::as_loop);
        let known: Vec<Var> = loops.map(|loop_stmt| &loop_stmt.var).chain(&self.func.sizes).cloned().collect();
        if let Some(var) = index.get_vars().iter().find(|var| !known.contains(var)) {
            bail!(
                InvalidArgument,
                "{index} uses {var:?}, which is neither a size of the function nor a loop around here"
            );
        }
        if !tilery_ir::analysis::has_positive_divisors(index, self.compute_context(path).constraints()) {
            bail!(InvalidArgument, "{index} may divide by zero");
        }
        Ok(())
    }
}
