//! The loops and guards around a statement.

use std::cell::OnceCell;

use crate::{AxisKind, BinaryOp, Cond, Constraints, Expr, ExprKind, Func, Index, LoopKind, Stmt, UnaryOp, Var};

/// An iteration variable, which distinguishes the instances of a statement. It lies in `0..extent`.
#[derive(Clone, Debug)]
pub struct IterVar {
    pub var: Var,
    pub extent: Index,
    /// `None` for a data-dependent index.
    pub kind: Option<LoopKind>,
}

/// The iteration domain of a statement: it runs once for each value of `iter_vars`, outermost first, where `guard`
/// holds.
#[derive(Clone)]
pub struct StatementContext {
    pub iter_vars: Vec<IterVar>,
    pub guard: Cond,
    /// False under a data-dependent condition, where the statement may not run although `guard` holds.
    pub is_guard_exact: bool,
    /// Whether the innermost block declares a reduction.
    pub(super) in_reduction: bool,
    /// The bindings of the reduction axes of all enclosing blocks.
    pub(super) reduction_bindings: Vec<Index>,
    /// The axes that are substituted by their bindings, in terms of the iteration variables.
    bindings: Vec<(Var, Index)>,
    ranges: Constraints,
    constraints: OnceCell<Constraints>,
    first_iteration_flags: OnceCell<Vec<bool>>,
}

/// The statement reached by taking the `path[0]`th of `body`, then its `path[1]`th child, and so on.
pub fn get_stmt_at_path<'a>(body: &'a [Stmt], path: &[usize]) -> &'a Stmt {
    let get_child =
        |stmt: &'a Stmt, child_index: &usize| stmt.iter_children().nth(*child_index).expect("a path into this tree");
    path[1..].iter().fold(&body[path[0]], get_child)
}

impl StatementContext {
    /// The context inside serial loops with these variables and extents.
    pub fn from_loops<'a>(loops: impl IntoIterator<Item = (&'a Var, &'a Index)>) -> StatementContext {
        let mut context = StatementContext {
            iter_vars: Vec::new(),
            guard: Cond::TRUE,
            is_guard_exact: true,
            in_reduction: false,
            reduction_bindings: Vec::new(),
            bindings: Vec::new(),
            ranges: Constraints::default(),
            constraints: OnceCell::new(),
            first_iteration_flags: OnceCell::new(),
        };
        loops.into_iter().for_each(|(var, extent)| context.push_iter_var(var, extent, Some(LoopKind::Serial)));
        context
    }

    /// The context of the statement at `path`, in which the axes of the enclosing blocks remain variables.
    pub fn from_path(func: &Func, path: &[usize]) -> StatementContext {
        StatementContext::from_path_in_scope(func, path, path.len())
    }

    /// The context of the statement at `path`, in terms of the variables in scope inside the one at `path[..scope]`.
    pub fn from_path_in_scope(func: &Func, path: &[usize], scope: usize) -> StatementContext {
        let mut context = StatementContext::from_loops([]);
        for length in 1..path.len() {
            context.enter_stmt(get_stmt_at_path(&func.body, &path[..length]), path[length], length <= scope);
            context.is_guard_exact |= length < scope;
        }
        context
    }

    pub(crate) fn enter_stmt(&mut self, stmt: &Stmt, child_index: usize, keep_axes: bool) {
        match stmt {
            Stmt::Loop(inner) => self.push_iter_var(&inner.var, &inner.extent, Some(inner.kind)),
            Stmt::Checked(inner) => self.push_iter_var(&inner.index.var, &inner.index.extent, None),
            Stmt::If(inner) => self.enter_branch(&inner.cond, child_index < inner.then.len()),
            Stmt::Block(block) => {
                self.add_guard(&block.predicate);
                for axis in &block.axes {
                    let binding = self.substitute_bindings(&axis.binding);
                    self.reduction_bindings.extend((axis.kind == AxisKind::Reduce).then(|| binding.clone()));
                    if keep_axes {
                        self.ranges.bind_range(&axis.var, &binding, &binding);
                    } else {
                        self.bindings.push((axis.var.clone(), binding));
                    }
                }
                self.in_reduction = block.axes.iter().any(|axis| axis.kind == AxisKind::Reduce);
                if child_index < block.init.len() {
                    self.add_guard(&block.build_init_cond());
                }
            }
            Stmt::Let(_) | Stmt::Store(_) | Stmt::Prefetch(_) | Stmt::Call(_) => {}
        }
    }

    fn push_iter_var(&mut self, var: &Var, extent: &Index, kind: Option<LoopKind>) {
        let extent = self.substitute_bindings(extent);
        self.ranges.bind_var(var, &extent);
        self.iter_vars.push(IterVar { var: var.clone(), extent, kind });
        self.invalidate_caches();
    }

    /// Enters the scope of a data-dependent index, under a new variable, since expressions may share theirs.
    pub(crate) fn push_data_index(&mut self, var: &Var, extent: &Index) {
        let renamed = var.duplicate();
        self.push_iter_var(&renamed, extent, None);
        self.bindings.push((var.clone(), renamed.into()));
    }

    pub(crate) fn enter_branch(&mut self, cond: &Expr, holds: bool) {
        if let Some(cond) = cond.as_cond() {
            return self.add_guard(&if holds { cond } else { !cond });
        }
        self.is_guard_exact = false;
        match (cond.kind(), holds) {
            (ExprKind::Binary(BinaryOp::And, parts), true) | (ExprKind::Binary(BinaryOp::Or, parts), false) => {
                parts.iter().for_each(|part| self.enter_branch(part, holds));
            }
            // The short-circuit forms of `and` and `get_attribute_or`.
            (ExprKind::IfThenElse([first, second, ruled_out]), true)
            | (ExprKind::IfThenElse([first, ruled_out, second]), false)
                if ruled_out.as_cond() == Some(Cond::Const(!holds)) =>
            {
                [first, second].into_iter().for_each(|part| self.enter_branch(part, holds));
            }
            (ExprKind::Unary(UnaryOp::Not, negated), _) => self.enter_branch(negated, !holds),
            _ => {}
        }
    }

    /// Restricts this context to where `cond` holds.
    pub fn add_guard(&mut self, cond: &Cond) {
        if !cond.is_true() {
            self.guard = self.guard.clone() & cond.map_indices(&mut |index| self.resolve_index(index));
            self.invalidate_caches();
        }
    }

    fn invalidate_caches(&mut self) {
        (self.constraints, self.first_iteration_flags) = Default::default();
    }

    fn substitute_bindings(&self, index: &Index) -> Index {
        let binding = |var: &Var| Some(self.bindings.iter().rfind(|(axis, _)| axis == var)?.1.clone());
        if self.bindings.is_empty() { index.clone() } else { index.substitute(&binding) }
    }

    /// An index that appears in this context, in terms of the iteration variables.
    pub fn resolve_index(&self, index: &Index) -> Index {
        self.ranges.simplify_index(&self.substitute_bindings(index))
    }

    /// The constraints from the ranges of the iteration variables alone.
    pub fn ranges(&self) -> &Constraints {
        &self.ranges
    }

    /// The constraints from the ranges and the guard.
    pub fn constraints(&self) -> &Constraints {
        self.constraints.get_or_init(|| self.ranges.with_assumption(&self.guard))
    }

    /// Whether the statement provably never runs.
    pub fn is_unreachable(&self) -> bool {
        let ranges = self.iter_vars.iter().map(|iter_var| Index::from(&iter_var.var).is_in_range(&iter_var.extent));
        self.ranges.can_refute(&(Cond::all(ranges) & self.guard.clone()))
    }

    /// The iteration variables from `depth` inward.
    pub fn get_vars_from_depth(&self, depth: usize) -> Vec<Var> {
        self.iter_vars[depth..].iter().map(|iter_var| iter_var.var.clone()).collect()
    }

    /// The number of iteration variables that the two contexts share.
    pub fn compute_common_depth(&self, other: &StatementContext) -> usize {
        self.iter_vars.iter().zip(&other.iter_vars).take_while(|(a, b)| a.var == b.var).count()
    }

    /// Whether the iteration variable at `level` is provably zero here, as a reduction loop's is for an init.
    pub fn is_first_iteration(&self, level: usize) -> bool {
        let is_zero = |iter_var: &IterVar| {
            let is_equation_on_var = |cond: &Cond| matches!(cond, Cond::Zero(index) if index.uses_var(&iter_var.var));
            self.ranges.compute_interval(&iter_var.extent).max <= 1
                || self.guard.get_conjuncts().iter().any(is_equation_on_var)
                    && self.constraints().can_prove_non_negative(&(&iter_var.var * -1))
        };
        self.first_iteration_flags.get_or_init(|| self.iter_vars.iter().map(is_zero).collect())[level]
    }
}
