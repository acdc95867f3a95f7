//! A function with every variable and buffer resolved to a slot, ready to run.

use rustc_hash::FxHashMap;
use tilery_arith::{Atom, Op};

use super::Trap;
use crate::{
    Axis, AxisKind, Block, Buffer, CheckedIndex, Cond, Expr, ExprKind, Func, Index, Loop, LoopKind, Stmt, Store, Var,
};

pub type Slot = usize;
pub type NodeId = usize;

pub struct Program<'f> {
    pub body: Vec<Step<'f>>,
    pub nodes: Vec<Node<'f>>,
    /// The sizes take the first slots.
    pub slot_count: usize,
    pub monitors: Vec<RaceMonitor<'f>>,
}

/// A buffer that a concurrent loop writes, and on which its iterations might therefore race.
pub struct RaceMonitor<'f> {
    pub var: &'f Var,
    pub buffer: usize,
    /// Whether this is a temporary that is not accessed outside the loop.
    pub may_be_private: bool,
}

pub enum Step<'f> {
    Loop {
        var: Slot,
        extent: ResolvedIndex,
        monitors: Vec<usize>,
        body: Vec<Step<'f>>,
    },
    Block {
        source: &'f Block,
        predicate: ResolvedCond,
        axes: Vec<Binding<'f>>,
        init: Vec<Step<'f>>,
        body: Vec<Step<'f>>,
    },
    Store(Access, NodeId),
    If(NodeId, Vec<Step<'f>>, Vec<Step<'f>>),
    Let(Slot, NodeId, Vec<Step<'f>>),
    Checked(Check<'f>, Vec<Step<'f>>),
}

pub struct Binding<'f> {
    pub source: &'f Axis,
    pub var: Slot,
    pub value: ResolvedIndex,
    pub extent: ResolvedIndex,
}

pub struct Check<'f> {
    pub source: &'f CheckedIndex,
    pub var: Slot,
    pub value: NodeId,
    pub extent: ResolvedIndex,
}

pub struct Access {
    /// An index into the parameters followed by the temporaries.
    pub buffer: usize,
    pub indices: Vec<ResolvedIndex>,
    pub monitors: Vec<usize>,
}

pub struct Node<'f> {
    pub source: &'f Expr,
    pub kind: NodeKind<'f>,
    pub is_shared: bool,
}

pub enum NodeKind<'f> {
    Index(ResolvedIndex),
    Cond(ResolvedCond),
    Local(Slot),
    Load(Access),
    Checked(Check<'f>, NodeId),
    /// The variable, its extent and the term.
    InlineSum(Slot, ResolvedIndex, NodeId),
    /// The source expression determines the operation on these.
    Operands([NodeId; 3]),
}

pub struct ResolvedIndex {
    pub constant: i64,
    pub linear: Vec<(i64, Slot)>,
    pub products: Vec<(i64, Vec<Factor>)>,
}

pub enum Factor {
    Slot(Slot),
    Op(Op, Box<[ResolvedIndex; 2]>),
}

pub enum ResolvedCond {
    NonNegative(ResolvedIndex),
    Zero(ResolvedIndex),
    NonZero(ResolvedIndex),
    All(Vec<ResolvedCond>),
    Any(Vec<ResolvedCond>),
}

pub fn resolve_func(func: &Func) -> Result<Program<'_>, Trap> {
    let mut resolver = Resolver {
        program: Program { body: Vec::new(), nodes: Vec::new(), slot_count: 0, monitors: Vec::new() },
        buffers: func.params.iter().chain(&func.temps).zip(0..).collect(),
        params: &func.params,
        access_counts: count_accesses(&func.body),
        scope: Vec::new(),
        node_ids: FxHashMap::default(),
        active_monitors: Vec::new(),
        axes: Vec::new(),
    };
    for size in &func.sizes {
        resolver.bind_var(size);
    }
    let body = resolver.resolve_stmts(&func.body)?;
    Ok(Program { body, ..resolver.program })
}

#[derive(Clone, Copy, Default, PartialEq)]
struct AccessCounts {
    reads: usize,
    writes: usize,
}

fn count_accesses(stmts: &[Stmt]) -> FxHashMap<&Buffer, AccessCounts> {
    let mut counts = FxHashMap::<&Buffer, AccessCounts>::default();
    for root in stmts {
        root.walk(&mut |stmt| {
            for (buffer, _) in stmt.get_expr().into_iter().flat_map(Expr::collect_loads) {
                counts.entry(buffer).or_default().reads += 1;
            }
            if let Stmt::Store(store) = stmt {
                counts.entry(&store.buffer).or_default().writes += 1;
            }
        });
    }
    counts
}

struct Resolver<'f> {
    program: Program<'f>,
    buffers: FxHashMap<&'f Buffer, usize>,
    params: &'f [Buffer],
    access_counts: FxHashMap<&'f Buffer, AccessCounts>,
    scope: Vec<(&'f Var, Slot)>,
    /// The nodes of the expression being resolved.
    node_ids: FxHashMap<&'f Expr, NodeId>,
    /// The race monitors of the enclosing loops.
    active_monitors: Vec<(&'f Loop, usize)>,
    /// The axes of the enclosing blocks.
    axes: Vec<(&'f Block, &'f Axis)>,
}

impl<'f> Resolver<'f> {
    fn bind_var(&mut self, var: &'f Var) -> Slot {
        self.scope.push((var, self.program.slot_count));
        self.program.slot_count += 1;
        self.program.slot_count - 1
    }

    fn find_slot(&self, var: &Var) -> Result<Slot, Trap> {
        let found = self.scope.iter().rev().find(|(bound, _)| *bound == var);
        found.map(|(_, slot)| *slot).ok_or_else(|| Trap::Malformed(format!("nothing binds {var:?}")))
    }

    fn find_buffer_index(&self, buffer: &Buffer) -> Result<usize, Trap> {
        self.buffers.get(buffer).copied().ok_or_else(|| Trap::Malformed(format!("nothing declares {buffer:?}")))
    }

    fn resolve_stmts(&mut self, stmts: &'f [Stmt]) -> Result<Vec<Step<'f>>, Trap> {
        let mut steps = Vec::new();
        for stmt in stmts {
            let (vars, monitors, axes) = (self.scope.len(), self.active_monitors.len(), self.axes.len());
            self.node_ids.clear();
            steps.push(match stmt {
                Stmt::Loop(inner) => {
                    let (extent, monitors) = (self.resolve_index(&inner.extent)?, self.add_race_monitors(inner)?);
                    Step::Loop {
                        extent,
                        monitors,
                        var: self.bind_var(&inner.var),
                        body: self.resolve_stmts(&inner.body)?,
                    }
                }
                Stmt::Block(inner) => self.resolve_block(inner)?,
                Stmt::Store(inner) => self.resolve_store(inner)?,
                Stmt::If(inner) => Step::If(
                    self.resolve_expr(&inner.cond)?,
                    self.resolve_stmts(&inner.then)?,
                    self.resolve_stmts(&inner.otherwise)?,
                ),
                Stmt::Let(inner) => {
                    let value = self.resolve_expr(&inner.value)?;
                    Step::Let(self.bind_var(&inner.local.id), value, self.resolve_stmts(&inner.body)?)
                }
                Stmt::Checked(inner) => {
                    Step::Checked(self.resolve_check(&inner.index)?, self.resolve_stmts(&inner.body)?)
                }
                Stmt::Prefetch(_) => continue,
                Stmt::Call(inner) => return Err(Trap::ExternalCall(inner.import.symbol.clone())),
            });
            self.scope.truncate(vars);
            self.active_monitors.truncate(monitors);
            self.axes.truncate(axes);
        }
        Ok(steps)
    }

    fn add_race_monitors(&mut self, source: &'f Loop) -> Result<Vec<usize>, Trap> {
        if matches!(source.kind, LoopKind::Serial | LoopKind::Unrolled) {
            return Ok(Vec::new());
        }
        let first = self.program.monitors.len();
        for (buffer, loop_counts) in
            count_accesses(&source.body).into_iter().filter(|(_, loop_counts)| loop_counts.writes > 0)
        {
            let may_be_private = !self.params.contains(buffer) && self.access_counts[buffer] == loop_counts;
            self.active_monitors.push((source, self.program.monitors.len()));
            self.program.monitors.push(RaceMonitor {
                var: &source.var,
                buffer: self.find_buffer_index(buffer)?,
                may_be_private,
            });
        }
        Ok((first..self.program.monitors.len()).collect())
    }

    fn resolve_block(&mut self, source: &'f Block) -> Result<Step<'f>, Trap> {
        let (predicate, mut axes) = (self.resolve_cond(&source.predicate)?, Vec::new());
        for axis in &source.axes {
            let (value, extent) = (self.resolve_index(&axis.binding)?, self.resolve_index(&axis.extent)?);
            axes.push(Binding { source: axis, value, extent, var: self.bind_var(&axis.var) });
            self.axes.push((source, axis));
        }
        Ok(Step::Block {
            source,
            predicate,
            axes,
            init: self.resolve_stmts(&source.init)?,
            body: self.resolve_stmts(&source.body)?,
        })
    }

    fn resolve_store(&mut self, store: &'f Store) -> Result<Step<'f>, Trap> {
        if store.value.dtype() != store.buffer.dtype() {
            return Err(Trap::Malformed(format!("a {} is stored in {:?}", store.value.dtype(), store.buffer)));
        }
        Ok(Step::Store(self.resolve_access(&store.buffer, &store.indices)?, self.resolve_expr(&store.value)?))
    }

    fn resolve_access(&self, buffer: &Buffer, indices: &[Index]) -> Result<Access, Trap> {
        if indices.len() != buffer.rank() {
            return Err(Trap::Malformed(format!("{buffer:?} is accessed at {indices:?}")));
        }
        let buffer_index = self.find_buffer_index(buffer)?;
        let is_applicable = |(source, monitor): &&(&Loop, usize)| {
            self.program.monitors[*monitor].buffer == buffer_index && !self.is_cross_lane_accumulator(source, buffer)
        };
        let monitors = self.active_monitors.iter().filter(is_applicable).map(|(_, monitor)| *monitor).collect();
        Ok(Access {
            buffer: buffer_index,
            indices: indices.iter().map(|index| self.resolve_index(index)).collect::<Result<_, _>>()?,
            monitors,
        })
    }

    /// Whether `buffer` here is the accumulator of a reduction over the lanes or threads of `source`.
    fn is_cross_lane_accumulator(&self, source: &Loop, buffer: &Buffer) -> bool {
        let mut varying = vec![&source.var];
        source.kind != LoopKind::Parallel
            && self.axes.iter().any(|(block, axis)| {
                let varies = axis.binding.has_var_where(&mut |var| varying.contains(&var));
                varying.extend(varies.then_some(&axis.var));
                varies
                    && axis.kind == AxisKind::Reduce
                    && count_accesses(&block.body).get(buffer).is_some_and(|inside| inside.writes > 0)
            })
    }

    fn resolve_check(&mut self, source: &'f CheckedIndex) -> Result<Check<'f>, Trap> {
        let (value, extent) = (self.resolve_expr(&source.value)?, self.resolve_index(&source.extent)?);
        Ok(Check { source, value, extent, var: self.bind_var(&source.var) })
    }

    fn resolve_expr(&mut self, source: &'f Expr) -> Result<NodeId, Trap> {
        if let Some(&id) = self.node_ids.get(source) {
            self.program.nodes[id].is_shared = true;
            return Ok(id);
        }
        let kind = match source.kind() {
            ExprKind::Index(index) => NodeKind::Index(self.resolve_index(index)?),
            ExprKind::Cond(cond) => NodeKind::Cond(self.resolve_cond(cond)?),
            ExprKind::Local(local) => NodeKind::Local(self.find_slot(&local.id)?),
            ExprKind::Load(buffer, indices) => NodeKind::Load(self.resolve_access(buffer, indices)?),
            ExprKind::Checked(index, body) => {
                let kind = NodeKind::Checked(self.resolve_check(index)?, self.resolve_expr(body)?);
                self.leave_binder(&index.var, body);
                kind
            }
            ExprKind::Sum(var, extent, term) => {
                let extent = self.resolve_index(extent)?;
                let kind = NodeKind::InlineSum(self.bind_var(var), extent, self.resolve_expr(term)?);
                self.leave_binder(var, term);
                kind
            }
            _ => {
                let mut ids = [0; 3];
                for (id, operand) in ids.iter_mut().zip(source.iter_operands()) {
                    *id = self.resolve_expr(operand)?;
                }
                NodeKind::Operands(ids)
            }
        };
        self.node_ids.insert(source, self.program.nodes.len());
        self.program.nodes.push(Node { source, kind, is_shared: false });
        Ok(self.program.nodes.len() - 1)
    }

    /// Forgets the nodes that use `var`, since another node may bind it to another value.
    fn leave_binder(&mut self, var: &Var, body: &'f Expr) {
        self.scope.pop();
        body.walk(&mut |inner| {
            if inner.has_free_var(var) {
                self.node_ids.remove(inner);
            }
        });
    }

    fn resolve_index(&self, index: &Index) -> Result<ResolvedIndex, Trap> {
        let resolve_factor = |atom: &Atom| match atom {
            Atom::Var(var) => self.find_slot(var).map(Factor::Slot),
            Atom::Op(op, operands) => {
                Ok(Factor::Op(*op, Box::new([self.resolve_index(&operands.0)?, self.resolve_index(&operands.1)?])))
            }
        };
        let mut resolved = ResolvedIndex { constant: index.constant_term(), linear: Vec::new(), products: Vec::new() };
        for term in index.terms() {
            match term.as_atom() {
                Some(Atom::Var(var)) => resolved.linear.push((term.coefficient, self.find_slot(var)?)),
                _ => resolved
                    .products
                    .push((term.coefficient, term.factors.iter().map(resolve_factor).collect::<Result<_, _>>()?)),
            }
        }
        Ok(resolved)
    }

    fn resolve_cond(&self, cond: &Cond) -> Result<ResolvedCond, Trap> {
        let resolve_parts = |parts: &[Cond]| parts.iter().map(|part| self.resolve_cond(part)).collect::<Result<_, _>>();
        Ok(match cond {
            Cond::Const(true) => ResolvedCond::All(Vec::new()),
            Cond::Const(false) => ResolvedCond::Any(Vec::new()),
            Cond::NonNegative(index) => ResolvedCond::NonNegative(self.resolve_index(index)?),
            Cond::Zero(index) => ResolvedCond::Zero(self.resolve_index(index)?),
            Cond::NonZero(index) => ResolvedCond::NonZero(self.resolve_index(index)?),
            Cond::All(parts) => ResolvedCond::All(resolve_parts(parts)?),
            Cond::Any(parts) => ResolvedCond::Any(resolve_parts(parts)?),
        })
    }
}
