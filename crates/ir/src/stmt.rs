//! Statements: an immutable tree whose loops and blocks keep their identities when it is rebuilt.
//!
//! The semantics of a function is its sequential execution. The kind of a loop only says how that may be accelerated.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use crate::{Buffer, Call, CheckedIndex, Cond, Expr, Index, Local, Var};

#[derive(Clone, Debug)]
pub enum Stmt {
    Loop(Arc<Loop>),
    Block(Arc<Block>),
    Store(Arc<Store>),
    If(Arc<If>),
    Let(Arc<Let>),
    Checked(Arc<Checked>),
    Prefetch(Arc<Prefetch>),
    Call(Arc<Call>),
}

/// Runs `body` with `var`, which also identifies the loop, over `0..extent`. The extent may depend on outer loops.
#[derive(Clone, Debug)]
pub struct Loop {
    pub var: Var,
    pub extent: Index,
    pub kind: LoopKind,
    pub annotations: Annotations,
    pub body: Vec<Stmt>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LoopKind {
    Serial,
    Parallel,
    /// The extent has a constant bound. Iterations are vector lanes that execute the body in lockstep.
    Vectorized,
    /// The extent has a constant bound.
    Unrolled,
    Bound(Thread),
}

/// An axis of a GPU launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Thread {
    Block(Dimension),
    Thread(Dimension),
    Virtual(Dimension),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dimension {
    X,
    Y,
    Z,
}

pub type Annotations = BTreeMap<String, Annotation>;

#[derive(Clone, Debug, PartialEq)]
pub enum Annotation {
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    List(Vec<Annotation>),
}

/// A computation over its own axes, which the loops around it enumerate.
///
/// Where `predicate` holds, the axes take their bindings; `init` runs if every reduction axis is zero; then `body`.
#[derive(Clone, Debug)]
pub struct Block {
    pub id: BlockId,
    pub name: String,
    pub axes: Vec<Axis>,
    pub predicate: Cond,
    /// The regions that a script declared, in terms of the axes. Analyses use only the accesses themselves.
    pub reads: Option<Vec<Region>>,
    pub writes: Option<Vec<Region>>,
    pub annotations: Annotations,
    pub init: Vec<Stmt>,
    pub body: Vec<Stmt>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct BlockId(Var);

/// One axis of a block: `var` ranges over `0..extent`, and `binding` gives it in terms of the enclosing loops.
#[derive(Clone, Debug)]
pub struct Axis {
    pub var: Var,
    pub kind: AxisKind,
    pub extent: Index,
    pub binding: Index,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AxisKind {
    Spatial,
    Reduce,
    /// Its points depend on each other, as in a scan or a scatter.
    Ordered,
}

/// A rectangular region of a buffer.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    pub buffer: Buffer,
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub min: Index,
    pub extent: Index,
}

#[derive(Clone, Debug)]
pub struct Store {
    pub buffer: Buffer,
    pub indices: Vec<Index>,
    pub value: Expr,
}

#[derive(Clone, Debug)]
pub struct If {
    pub cond: Expr,
    pub then: Vec<Stmt>,
    pub otherwise: Vec<Stmt>,
}

/// Evaluates `value` once, before `body`.
#[derive(Clone, Debug)]
pub struct Let {
    pub local: Local,
    pub value: Expr,
    pub body: Vec<Stmt>,
}

/// Runs `body` with a data-dependent index.
#[derive(Clone, Debug)]
pub struct Checked {
    pub index: CheckedIndex,
    pub body: Vec<Stmt>,
}

/// Hints that the element at the flat `offset` of `buffer` will soon be read. Any offset is safe.
#[derive(Clone, Debug)]
pub struct Prefetch {
    pub buffer: Buffer,
    pub offset: Index,
}

impl Loop {
    pub fn new_serial(var: Var, extent: Index, body: Vec<Stmt>) -> Loop {
        Loop { var, extent, kind: LoopKind::Serial, annotations: Annotations::new(), body }
    }
}

impl BlockId {
    pub fn new_unique() -> BlockId {
        BlockId(Var::new("block"))
    }

    /// Identifies the whole body of a function. No block has it.
    pub fn get_root() -> BlockId {
        static ROOT: LazyLock<BlockId> = LazyLock::new(BlockId::new_unique);
        ROOT.clone()
    }
}

impl Block {
    pub fn new(name: &str, axes: Vec<Axis>, init: Vec<Stmt>, body: Vec<Stmt>) -> Block {
        let (id, name, annotations) = (BlockId::new_unique(), name.into(), Annotations::new());
        Block { id, name, axes, predicate: Cond::TRUE, reads: None, writes: None, annotations, init, body }
    }

    /// The binding of `var`, if it is one of the axes.
    pub fn get_binding(&self, var: &Var) -> Option<Index> {
        self.axes.iter().find(|axis| axis.var == *var).map(|axis| axis.binding.clone())
    }

    /// The condition under which `init` runs, in terms of the axes.
    pub fn build_init_cond(&self) -> Cond {
        let reduced = self.axes.iter().filter(|axis| axis.kind == AxisKind::Reduce);
        Cond::all(reduced.map(|axis| Cond::new_zero((&axis.var).into())))
    }
}

impl Stmt {
    /// The statements directly inside, in the order they run.
    pub fn iter_children(&self) -> impl Iterator<Item = &Stmt> {
        let (first, second): (&[Stmt], &[Stmt]) = match self {
            Stmt::Loop(inner) => (&inner.body, &[]),
            Stmt::Block(inner) => (&inner.init, &inner.body),
            Stmt::If(inner) => (&inner.then, &inner.otherwise),
            Stmt::Let(inner) => (&inner.body, &[]),
            Stmt::Checked(inner) => (&inner.body, &[]),
            Stmt::Store(_) | Stmt::Prefetch(_) | Stmt::Call(_) => (&[], &[]),
        };
        first.iter().chain(second)
    }

    /// The expression that this statement itself evaluates, before its children run.
    pub fn get_expr(&self) -> Option<&Expr> {
        match self {
            Stmt::Store(inner) => Some(&inner.value),
            Stmt::If(inner) => Some(&inner.cond),
            Stmt::Let(inner) => Some(&inner.value),
            Stmt::Checked(inner) => Some(&inner.index.value),
            Stmt::Loop(_) | Stmt::Block(_) | Stmt::Prefetch(_) | Stmt::Call(_) => None,
        }
    }

    /// The buffers that this statement itself writes.
    pub fn get_written_buffers(&self) -> Vec<&Buffer> {
        match self {
            Stmt::Store(inner) => vec![&inner.buffer],
            Stmt::Call(inner) => inner.iter_outputs().collect(),
            _ => Vec::new(),
        }
    }

    /// Visits this statement, then those inside it.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Stmt)) {
        visit(self);
        self.iter_children().for_each(|child| child.walk(visit));
    }
}

macro_rules! impl_into_stmt {
    ($($kind:ident),*) => {$(
        impl From<$kind> for Stmt {
            fn from(stmt: $kind) -> Stmt {
                Stmt::$kind(Arc::new(stmt))
            }
        }
    )*};
}

impl_into_stmt!(Loop, Block, Store, If, Let, Checked, Prefetch, Call);
