//! The invariants that a function must satisfy before code generation.

use rustc_hash::FxHashSet;
use tilery_arith::{Atom, Op};

use crate::analysis::{
    StatementContext, check_concurrency, collect_written_buffers, decompose_min, find_constant_bound,
    find_uninitialized_read, get_stmt_at_path,
};
use crate::{
    Block, Buffer, Call, CheckedIndex, Cond, Constraints, DType, Expr, ExprKind, Func, Index, Loop, LoopKind, Stmt, Var,
};

/// A subexpression is checked again under each guard, so nested guards could make the visit count exponential.
const MAX_VISITS_PER_STATEMENT: usize = 200_000;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}\n\n{script}")]
pub struct InvalidFunc {
    pub reason: String,
    /// The function, with the offending statement underlined.
    pub script: String,
}

/// Proves that `func` is well formed, that no index is out of bounds for its buffer or axis or divides by zero, for all
/// sizes, and that its concurrent loops do not race. It also searches for an uninitialized read of a temporary.
pub fn verify_func(func: &Func) -> Result<(), InvalidFunc> {
    let mut verifier = Verifier {
        declared: FxHashSet::default(),
        readable: func.params.iter().cloned().chain(func.body.iter().flat_map(collect_written_buffers)).collect(),
        bound_vars: func.sizes.clone(),
        current_stmt: None,
        visit_count: 0,
    };
    let context = ProofContext { statement: StatementContext::from_path(func, &[]), ranges: Constraints::default() };
    let checked = verifier.declare_buffers(func, &context).and_then(|()| verifier.verify_stmts(&func.body, &context));
    checked.map_err(|reason| {
        let script =
            func.format_underlined(&|stmt| verifier.current_stmt.is_some_and(|current| std::ptr::eq(current, stmt)));
        InvalidFunc { reason, script }
    })?;
    check_concurrency(func).map_err(|race| InvalidFunc {
        reason: race.to_string(),
        script: func.format_with_loop_underlined(&race.var),
    })?;
    check_initialized(func)
}

fn check_initialized(func: &Func) -> Result<(), InvalidFunc> {
    let Some(found) = find_uninitialized_read(func) else { return Ok(()) };
    let sizes: String = found.sizes.iter().map(|(size, value)| format!(", with {size:?} = {value}")).collect();
    let (name, indices) = (found.read.buffer.name(), &found.read.indices);
    let reader = get_stmt_at_path(&func.body, &found.read.path);
    Err(InvalidFunc {
        reason: format!("{name}{indices:?} is read before anything is written to it{sizes}; store to it first"),
        script: func.format_underlined(&|stmt| std::ptr::eq(stmt, reader)),
    })
}

/// The constraints at one statement or operand.
#[derive(Clone)]
struct ProofContext {
    statement: StatementContext,
    /// The ranges of loops and axes and the guards, as written. They decide most queries, and quickly.
    ranges: Constraints,
}

impl ProofContext {
    /// A copy on the heap, which keeps the frames of a deep recursion small.
    fn clone_boxed(&self) -> Box<ProofContext> {
        Box::new(self.clone())
    }

    fn can_prove(&self, cond: &Cond) -> bool {
        cond.get_conjuncts().iter().all(|part| {
            self.ranges.can_prove(part) || {
                let (constraints, resolved) =
                    (self.statement.constraints(), part.map_indices(&mut |index| self.statement.resolve_index(index)));
                constraints.can_prove(&resolved)
                    || constraints.simplify_cond(&resolved).is_true()
                    || constraints.can_refute(&!resolved)
                    || self.statement.is_unreachable()
            }
        })
    }

    fn with_branch(&self, cond: &Expr, holds: bool) -> Box<ProofContext> {
        let mut inner = self.clone_boxed();
        inner.statement.enter_branch(cond, holds);
        if let Some(cond) = cond.as_cond() {
            inner.ranges.assume(&if holds { cond } else { !cond });
        }
        inner
    }

    fn within_binder(&self, var: &Var, extent: &Index) -> Box<ProofContext> {
        let mut inner = self.clone_boxed();
        inner.statement.push_data_index(var, extent);
        inner.ranges.bind_var(var, extent);
        inner
    }
}

type VerifyResult = Result<(), String>;

fn require_condition(holds: bool, reason: impl FnOnce() -> String) -> VerifyResult {
    if holds { Ok(()) } else { Err(reason()) }
}

struct Verifier<'f> {
    declared: FxHashSet<&'f Buffer>,
    readable: FxHashSet<Buffer>,
    bound_vars: Vec<Var>,
    current_stmt: Option<&'f Stmt>,
    visit_count: usize,
}

impl<'f> Verifier<'f> {
    fn declare_buffers(&mut self, func: &'f Func, context: &ProofContext) -> VerifyResult {
        for buffer in func.params.iter().chain(&func.temps) {
            require_condition(self.declared.insert(buffer), || format!("{} is declared twice", buffer.name()))?;
            buffer.shape().iter().try_for_each(|extent| self.verify_index(extent, context))?;
            let bytes = buffer.count_elements() * buffer.dtype().byte_width();
            require_condition(bytes.get_vars().iter().all(Var::is_size), || {
                format!("{buffer:?} is larger than any memory")
            })?;
        }
        Ok(())
    }

    fn bind_var(&mut self, var: &Var) -> VerifyResult {
        require_condition(!self.bound_vars.contains(var), || format!("{var:?} is bound again inside its own scope"))?;
        self.bound_vars.push(var.clone());
        Ok(())
    }

    fn verify_stmts(&mut self, stmts: &'f [Stmt], context: &ProofContext) -> VerifyResult {
        for stmt in stmts {
            let scope = self.bound_vars.len();
            (self.current_stmt, self.visit_count) = (Some(stmt), 0);
            require_condition(!stmt.iter_children().any(|child| matches!(child, Stmt::Call(_))), || {
                "an external call stands at the top level of its function, and not in here".into()
            })?;
            stmt.get_expr().map_or(Ok(()), |expr| self.verify_expr(expr, context, &mut FxHashSet::default()))?;
            self.verify_stmt(stmt, context)?;
            self.bound_vars.truncate(scope);
        }
        Ok(())
    }

    fn verify_stmt(&mut self, stmt: &'f Stmt, context: &ProofContext) -> VerifyResult {
        let check_dtype = |value: &Expr, dtype: DType| {
            require_condition(value.dtype() == dtype, || format!("{value} is not a {dtype}"))
        };
        match stmt {
            Stmt::Loop(inner) => self.verify_loop(stmt, inner, context),
            Stmt::Block(inner) => self.verify_block(stmt, inner, context),
            Stmt::Store(inner) => check_dtype(&inner.value, inner.buffer.dtype())
                .and_then(|()| self.verify_access(&inner.buffer, &inner.indices, context)),
            Stmt::If(inner) => {
                check_dtype(&inner.cond, DType::Bool)?;
                self.verify_branches(&inner.cond, [&inner.then, &inner.otherwise], context)
            }
            Stmt::Let(inner) => {
                check_dtype(&inner.value, inner.local.dtype)?;
                self.bind_var(&inner.local.id)?;
                self.verify_stmts(&inner.body, context)
            }
            Stmt::Checked(inner) => {
                self.bind_checked_index(&inner.index, context)?;
                self.verify_stmts(&inner.body, &context.within_binder(&inner.index.var, &inner.index.extent))
            }
            Stmt::Prefetch(inner) => {
                self.check_declared(&inner.buffer).and_then(|()| self.verify_index(&inner.offset, context))
            }
            Stmt::Call(inner) => self.verify_call(inner, context),
        }
    }

    fn verify_call(&mut self, call: &Call, context: &ProofContext) -> VerifyResult {
        call.validate()?;
        call.iter_buffers().try_for_each(|buffer| self.check_declared(buffer))?;
        for input in call.iter_inputs() {
            require_condition(self.readable.contains(input), || {
                format!("{} is read, but never written", input.name())
            })?;
        }
        call.iter_values().try_for_each(|value| self.verify_expr(value, context, &mut FxHashSet::default()))
    }

    fn verify_branches(
        &mut self,
        cond: &Expr,
        [then, otherwise]: [&'f [Stmt]; 2],
        context: &ProofContext,
    ) -> VerifyResult {
        self.verify_stmts(then, &context.with_branch(cond, true))?;
        self.verify_stmts(otherwise, &context.with_branch(cond, false))
    }

    fn verify_loop(&mut self, stmt: &Stmt, source: &'f Loop, context: &ProofContext) -> VerifyResult {
        self.verify_index(&source.extent, context)?;
        if matches!(source.kind, LoopKind::Vectorized | LoopKind::Unrolled) {
            let bound = find_constant_bound(
                &decompose_min(&context.statement.resolve_index(&source.extent)),
                context.statement.constraints(),
            );
            require_condition(bound.is_some(), || {
                format!("no constant bounds the extent of loop {:?}; split it first", source.var)
            })?;
        }
        self.bind_var(&source.var)?;
        let mut inner = context.clone_boxed();
        inner.statement.enter_stmt(stmt, 0, false);
        inner.ranges.bind_var(&source.var, &source.extent);
        self.verify_stmts(&source.body, &inner)
    }

    fn verify_block(&mut self, stmt: &Stmt, block: &'f Block, context: &ProofContext) -> VerifyResult {
        self.verify_cond(&block.predicate, context)?;
        let mut inner = context.with_branch(&block.predicate.clone().into(), true);
        for axis in &block.axes {
            let (binding, extent) = (&axis.binding, &axis.extent);
            self.verify_index(binding, &inner).and_then(|()| self.verify_index(extent, &inner))?;
            require_condition(inner.can_prove(&binding.is_in_range(extent)), || {
                format!(
                    "axis {:?} is bound to {binding}, which may lie outside 0..{extent}; guard it with T.where",
                    axis.var
                )
            })?;
        }
        for axis in &block.axes {
            self.bind_var(&axis.var)?;
            inner.ranges.bind_var(&axis.var, &axis.extent);
        }
        inner.statement = context.statement.clone();
        inner.statement.enter_stmt(stmt, block.init.len(), false);
        if !block.init.is_empty() {
            self.verify_stmts(&block.init, &inner.with_branch(&block.build_init_cond().into(), true))?;
        }
        self.verify_stmts(&block.body, &inner)
    }

    fn bind_checked_index(&mut self, index: &CheckedIndex, context: &ProofContext) -> VerifyResult {
        require_condition(index.value.dtype().is_integer(), || format!("the index {} is not an integer", index.value))?;
        self.verify_index(&index.extent, context)?;
        self.bind_var(&index.var)
    }

    /// `seen` holds the nodes already checked in this context.
    fn verify_expr(&mut self, expr: &Expr, context: &ProofContext, seen: &mut FxHashSet<usize>) -> VerifyResult {
        if !seen.insert(expr.get_address()) {
            return Ok(());
        }
        self.visit_count += 1;
        require_condition(self.visit_count <= MAX_VISITS_PER_STATEMENT, || {
            "this statement is too complex to verify; split it".into()
        })?;
        match expr.kind() {
            ExprKind::IfThenElse(operands) => self.verify_if_then_else(operands, context, seen),
            ExprKind::Checked(index, body) => self.verify_checked_expr(index, body, context, seen),
            ExprKind::Sum(var, extent, term) => {
                self.verify_index(extent, context)?;
                self.bind_var(var)?;
                self.verify_expr(term, &context.within_binder(var, extent), &mut seen.clone())?;
                self.bound_vars.pop();
                self.verify_node(expr, context)
            }
            _ => {
                expr.iter_operands().try_for_each(|operand| self.verify_expr(operand, context, seen))?;
                self.verify_node(expr, context)
            }
        }
    }

    fn verify_if_then_else(
        &mut self,
        [cond, then, otherwise]: &[Expr; 3],
        context: &ProofContext,
        seen: &mut FxHashSet<usize>,
    ) -> VerifyResult {
        self.verify_expr(cond, context, seen)?;
        self.verify_expr(then, &context.with_branch(cond, true), &mut seen.clone())?;
        self.verify_expr(otherwise, &context.with_branch(cond, false), &mut seen.clone())
    }

    fn verify_checked_expr(
        &mut self,
        index: &CheckedIndex,
        body: &Expr,
        context: &ProofContext,
        seen: &mut FxHashSet<usize>,
    ) -> VerifyResult {
        self.verify_expr(&index.value, context, seen)?;
        self.bind_checked_index(index, context)?;
        self.verify_expr(body, &context.within_binder(&index.var, &index.extent), &mut seen.clone())?;
        self.bound_vars.pop();
        Ok(())
    }

    fn verify_node(&self, expr: &Expr, context: &ProofContext) -> VerifyResult {
        let is_typed = match expr.kind() {
            ExprKind::Index(index) => return self.verify_index(index, context),
            ExprKind::Cond(cond) => return self.verify_cond(cond, context),
            ExprKind::Local(local) => return self.check_bound(&local.id),
            ExprKind::Load(buffer, indices) => {
                self.verify_access(buffer, indices, context)?;
                return require_condition(self.readable.contains(buffer), || {
                    format!("{} is read but never written", buffer.name())
                });
            }
            ExprKind::Unary(op, operand) => op.accepts_dtype(operand.dtype()),
            ExprKind::Binary(op, [a, b]) => op.accepts_dtype(a.dtype()) && a.dtype() == b.dtype(),
            ExprKind::Sum(..) => expr.dtype() != DType::Bool,
            ExprKind::Compare(_, [a, b]) => a.dtype() == b.dtype(),
            ExprKind::MulAdd(operands) => {
                operands.iter().all(|operand| operand.dtype() == expr.dtype() && operand.dtype().is_float())
            }
            ExprKind::Bitcast(operand) => operand.dtype().byte_width() == expr.dtype().byte_width(),
            ExprKind::Select([cond, a, b]) => cond.dtype() == DType::Bool && a.dtype() == b.dtype(),
            ExprKind::Const(_) | ExprKind::Cast(_) | ExprKind::IfThenElse(_) | ExprKind::Checked(..) => true,
        };
        require_condition(is_typed, || format!("the operands of {expr} have the wrong types"))
    }

    fn check_declared(&self, buffer: &Buffer) -> VerifyResult {
        require_condition(self.declared.contains(buffer), || format!("{} is not declared", buffer.name()))
    }

    fn check_bound(&self, var: &Var) -> VerifyResult {
        require_condition(self.bound_vars.contains(var), || match var.name() {
            "overflow" => "an index does not fit in 64 bits".into(),
            name => format!("{name} is used where nothing binds it"),
        })
    }

    fn verify_access(&self, buffer: &Buffer, indices: &[Index], context: &ProofContext) -> VerifyResult {
        self.check_declared(buffer)?;
        require_condition(indices.len() == buffer.rank(), || format!("{buffer:?} is accessed at {indices:?}"))?;
        for (index, extent) in indices.iter().zip(buffer.shape()) {
            self.verify_index(index, context)?;
            require_condition(context.can_prove(&index.is_in_range(extent)), || {
                format!(
                    "{}{indices:?} may be out of bounds: {index} is not provably in 0..{extent}; \
                     guard it with if, T.where or T.if_then_else",
                    buffer.name()
                )
            })?;
        }
        Ok(())
    }

    fn verify_cond(&self, cond: &Cond, context: &ProofContext) -> VerifyResult {
        match cond {
            Cond::Const(_) => Ok(()),
            Cond::NonNegative(index) | Cond::Zero(index) | Cond::NonZero(index) => self.verify_index(index, context),
            Cond::All(parts) | Cond::Any(parts) => parts.iter().try_for_each(|part| self.verify_cond(part, context)),
        }
    }

    fn verify_index(&self, index: &Index, context: &ProofContext) -> VerifyResult {
        let is_finite = |index: &Index| {
            let interval = context.ranges.compute_interval(index);
            interval.get_finite_min().and(interval.get_finite_max()).is_some()
        };
        // An index that uses a size has no constant bound, and the sizes of real arrays are far from overflow.
        let fits =
            index.as_const().is_some() || is_finite(index) || index.has_var_where(&mut |var| !is_finite(&var.into()));
        require_condition(fits, || {
            format!("the index {index} may not fit in 64 bits; cast its variables to uint64 to wrap")
        })?;
        index.terms().iter().flat_map(|term| &term.factors).try_for_each(|atom| match atom {
            Atom::Var(var) => self.check_bound(var),
            Atom::Op(op, operands) => {
                let (a, b) = &**operands;
                self.verify_index(a, context).and_then(|()| self.verify_index(b, context))?;
                let is_nonzero = || context.can_prove(&b.greater_than(0)) || context.can_prove(&!b.equals(0));
                require_condition(matches!(op, Op::Min | Op::Max) || is_nonzero(), || {
                    format!("the divisor {b} may be zero")
                })
            }
        })
    }
}
