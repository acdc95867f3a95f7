//! The reads and writes of statements.

use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::{StatementContext, get_stmt_at_path};
use crate::{BinaryOp, Buffer, Call, Expr, ExprKind, Func, Index, Stmt, Store, Var};

/// One static read or write in a function, which represents all of its dynamic instances.
#[derive(Clone)]
pub struct Access {
    pub buffer: Buffer,
    /// In terms of the iteration variables of `context`.
    pub indices: Vec<Index>,
    pub kind: AccessKind,
    pub context: Rc<StatementContext>,
    /// The path to the statement, as in [`get_stmt_at_path`].
    pub path: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AccessKind {
    Read,
    Write,
    /// An [`Accumulation`] in a declared reduction, which both reads and writes.
    Reduce(BinaryOp),
}

impl Access {
    pub fn is_read(&self) -> bool {
        self.kind != AccessKind::Write
    }

    pub fn is_write(&self) -> bool {
        self.kind != AccessKind::Read
    }

    /// Whether the result is the same whichever of the two runs first, even on one element.
    pub fn commutes_with(&self, other: &Access) -> bool {
        self.buffer != other.buffer || self.kind == other.kind && self.kind != AccessKind::Write
    }

    /// Whether this precedes `other` when both run in one iteration of all their common loops.
    pub fn is_lexically_before(&self, other: &Access) -> bool {
        (&self.path, self.is_write()) < (&other.path, other.is_write())
    }
}

/// A store `B[i] = op(B[i], operand)`, where `op` is associative and commutative and `operand` does not read `B`.
pub struct Accumulation {
    pub op: BinaryOp,
    pub operand: Expr,
}

impl Accumulation {
    pub fn from_store(store: &Store) -> Option<Accumulation> {
        use BinaryOp::*;
        let is_accumulator = |expr: &Expr| expr.as_load() == Some((&store.buffer, &store.indices[..]));
        let (op, operand) = match store.value.kind() {
            ExprKind::Binary(op @ (Add | Mul | Min | Max | And | Or | Xor), [a, b]) if is_accumulator(a) => {
                (*op, b.clone())
            }
            ExprKind::Binary(op @ (Add | Mul | Min | Max | And | Or | Xor), [a, b]) if is_accumulator(b) => {
                (*op, a.clone())
            }
            ExprKind::MulAdd([a, b, accumulator]) if is_accumulator(accumulator) => (Add, a * b),
            _ => return None,
        };
        let is_independent = operand.collect_loads().iter().all(|(buffer, _)| **buffer != store.buffer);
        is_independent.then_some(Accumulation { op, operand })
    }
}

/// The accesses to `buffers` inside the statement at `path`, or anywhere for an empty path, in program order.
///
/// They use the variables in scope inside that statement, so they can be compared only within one instance of it.
pub fn collect_accesses(func: &Func, path: &[usize], buffers: &[Buffer]) -> Vec<Access> {
    let mut collector =
        AccessCollector { func, scope_depth: path.len(), buffers, path: path.to_vec(), accesses: Vec::new() };
    if path.is_empty() {
        collector.visit_stmts(func.body.iter());
    } else {
        collector.visit_stmts(get_stmt_at_path(&func.body, path).iter_children());
    }
    collector.accesses
}

/// The distinct buffers that a statement stores to, in program order.
pub fn collect_written_buffers(stmt: &Stmt) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    stmt.walk(&mut |inner| {
        for buffer in inner.get_written_buffers() {
            if !buffers.contains(buffer) {
                buffers.push(buffer.clone());
            }
        }
    });
    buffers
}

/// The distinct buffers that a statement loads from, in program order.
pub fn collect_read_buffers(stmt: &Stmt) -> Vec<Buffer> {
    let mut buffers = Vec::new();
    stmt.walk(&mut |inner| {
        let read: Vec<&Buffer> = match inner {
            Stmt::Call(call) => call.iter_inputs().collect(),
            _ => inner.get_expr().into_iter().flat_map(Expr::collect_loads).map(|(buffer, _)| buffer).collect(),
        };
        for buffer in read {
            if !buffers.contains(buffer) {
                buffers.push(buffer.clone());
            }
        }
    });
    buffers
}

struct AccessCollector<'a> {
    func: &'a Func,
    scope_depth: usize,
    buffers: &'a [Buffer],
    path: Vec<usize>,
    accesses: Vec<Access>,
}

impl AccessCollector<'_> {
    fn visit_stmts<'a>(&mut self, stmts: impl Iterator<Item = &'a Stmt>) {
        for (child_index, stmt) in stmts.enumerate() {
            self.path.push(child_index);
            if let Some(expr) = stmt.get_expr() {
                self.visit_stmt(stmt, expr);
            } else if let Stmt::Call(call) = stmt {
                self.visit_call(call);
            }
            self.visit_stmts(stmt.iter_children());
            self.path.pop();
        }
    }

    fn visit_stmt(&mut self, stmt: &Stmt, expr: &Expr) {
        let store = match stmt {
            Stmt::Store(store) if self.buffers.contains(&store.buffer) => Some(store),
            _ => None,
        };
        let reading_nodes = self.find_reading_nodes(expr);
        if store.is_none() && reading_nodes.is_empty() {
            return;
        }
        let context = Rc::new(StatementContext::from_path_in_scope(self.func, &self.path, self.scope_depth));
        let accumulation = store.filter(|_| context.in_reduction).and_then(|store| Accumulation::from_store(store));
        match &accumulation {
            Some(Accumulation { operand, .. }) => {
                self.record_reads(operand, &context, &self.find_reading_nodes(operand))
            }
            None => self.record_reads(expr, &context, &reading_nodes),
        }
        if let Some(store) = store {
            let kind = accumulation.map_or(AccessKind::Write, |accumulation| AccessKind::Reduce(accumulation.op));
            self.record_access(&store.buffer, &store.indices, kind, &context);
        }
    }

    /// A call may access any element, like a read or a store at data-dependent indices.
    fn visit_call(&mut self, call: &Call) {
        let reads = call.iter_inputs().map(|buffer| (buffer, AccessKind::Read));
        let (arguments, tracked_buffers) =
            (reads.chain(call.iter_outputs().map(|buffer| (buffer, AccessKind::Write))), self.buffers);
        for (buffer, kind) in arguments.filter(|(buffer, _)| tracked_buffers.contains(buffer)) {
            let mut context = StatementContext::from_path_in_scope(self.func, &self.path, self.scope_depth);
            let bind_any_index = |extent: &Index| {
                let var = Var::new("any");
                context.push_data_index(&var, extent);
                Index::from(var)
            };
            let indices: Vec<Index> = buffer.shape().iter().map(bind_any_index).collect();
            self.record_access(buffer, &indices, kind, &Rc::new(context));
        }
    }

    fn find_reading_nodes(&self, expr: &Expr) -> FxHashSet<usize> {
        let mut reading_nodes = FxHashSet::default();
        expr.walk(&mut |node| {
            let is_tracked = node.as_load().is_some_and(|(buffer, _)| self.buffers.contains(buffer));
            if is_tracked
                || !reading_nodes.is_empty()
                    && node.iter_operands().any(|operand| reading_nodes.contains(&operand.get_address()))
            {
                reading_nodes.insert(node.get_address());
            }
        });
        reading_nodes
    }

    /// Records the reads of `root`. What is read unconditionally is not recorded again for a branch.
    fn record_reads(&mut self, root: &Expr, context: &Rc<StatementContext>, reading_nodes: &FxHashSet<usize>) {
        let (mut unseen, mut pending, mut nested) = (reading_nodes.clone(), vec![root], Vec::new());
        let mut loads = FxHashSet::default();
        while let Some(expr) = pending.pop() {
            if !unseen.remove(&expr.get_address()) {
                continue;
            }
            match expr.kind() {
                ExprKind::Load(buffer, indices) if loads.insert(expr) => {
                    self.record_access(buffer, indices, AccessKind::Read, context);
                }
                ExprKind::IfThenElse([cond, then, otherwise]) => {
                    pending.push(cond);
                    for (branch, holds) in [(then, true), (otherwise, false)] {
                        if unseen.contains(&branch.get_address()) {
                            let mut inner = StatementContext::clone(context);
                            inner.enter_branch(cond, holds);
                            nested.push((branch, inner));
                        }
                    }
                }
                ExprKind::Checked(index, body) => {
                    pending.push(&index.value);
                    let mut inner = StatementContext::clone(context);
                    inner.push_data_index(&index.var, &index.extent);
                    nested.push((body, inner));
                }
                ExprKind::Sum(var, extent, term) => {
                    let mut inner = StatementContext::clone(context);
                    inner.push_data_index(var, extent);
                    nested.push((term, inner));
                }
                _ => pending.extend(expr.iter_operands().collect::<Vec<_>>().into_iter().rev()),
            }
        }
        for (expr, inner) in nested {
            self.record_reads(expr, &Rc::new(inner), &unseen);
        }
    }

    fn record_access(&mut self, buffer: &Buffer, indices: &[Index], kind: AccessKind, context: &Rc<StatementContext>) {
        let indices = indices.iter().map(|index| context.resolve_index(index)).collect();
        self.accesses.push(Access {
            buffer: buffer.clone(),
            indices,
            kind,
            context: context.clone(),
            path: self.path.clone(),
        });
    }
}
