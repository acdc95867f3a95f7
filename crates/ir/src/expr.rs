//! Expressions of tensor values.
//!
//! An expression is a graph, not a tree: operands may be shared, so a walk must not visit a node twice.

use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use rustc_hash::{FxBuildHasher, FxHashSet};

use crate::{BinaryOp, Buffer, CompareOp, Cond, DType, Index, Scalar, UnaryOp, Var};

/// Equality and hashing are structural.
#[derive(Clone)]
pub struct Expr(Arc<Node>);

struct Node {
    kind: ExprKind,
    dtype: DType,
    hash: u64,
}

#[derive(Clone, Debug, Hash)]
pub enum ExprKind {
    Const(Scalar),
    /// An index as an int64.
    Index(Index),
    Cond(Cond),
    Local(Local),
    Load(Buffer, Vec<Index>),
    Unary(UnaryOp, Expr),
    Binary(BinaryOp, [Expr; 2]),
    Compare(CompareOp, [Expr; 2]),
    /// `a * b + c`, rounded once. Generated code may also fuse any float sum of a product.
    MulAdd([Expr; 3]),
    /// Converts as `Scalar::cast` does.
    Cast(Expr),
    Bitcast(Expr),
    /// A condition and two values, both evaluated.
    Select([Expr; 3]),
    /// A condition and two values, of which only the chosen one is evaluated.
    IfThenElse([Expr; 3]),
    /// Evaluates the expression with a data-dependent index.
    Checked(CheckedIndex, Expr),
    /// The sum of a term over `0..extent` of the variable, in order. Unlike a reduction block it cannot be scheduled,
    /// but it can stand in a lazy branch, and code generation takes it for a rare path.
    Sum(Var, Index, Expr),
}

/// Binds `var` to the integer `value`. Unless that lies in `0..extent`, the kernel fails with `error_message`.
#[derive(Clone, Debug, PartialEq, Hash)]
pub struct CheckedIndex {
    pub var: Var,
    pub value: Expr,
    pub extent: Index,
    pub error_message: Arc<str>,
}

/// A named value: bound by a `Let`, or an operand of a custom reducer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Local {
    /// Gives the value its name and identity. It never appears in an index.
    pub id: Var,
    pub dtype: DType,
}

impl Local {
    pub fn new(name: &str, dtype: DType) -> Local {
        Local { id: Var::new(name), dtype }
    }
}

impl Expr {
    pub(crate) fn new(kind: ExprKind, dtype: DType) -> Expr {
        let hash = FxBuildHasher.hash_one((&kind, dtype));
        Expr(Arc::new(Node { kind, dtype, hash }))
    }

    pub fn kind(&self) -> &ExprKind {
        &self.0.kind
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The address of this node, which identifies it during its lifetime: a key for side tables.
    pub fn get_address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn as_const(&self) -> Option<Scalar> {
        if let ExprKind::Const(value) = self.kind() { Some(*value) } else { None }
    }

    /// The value of an int64 expression that depends on no data.
    pub fn as_index(&self) -> Option<Index> {
        match self.kind() {
            ExprKind::Index(index) => Some(index.clone()),
            ExprKind::Const(value) if value.dtype() == DType::I64 => Some((value.to_int() as i64).into()),
            _ => None,
        }
    }

    /// The value of a boolean expression that depends on no data.
    pub fn as_cond(&self) -> Option<Cond> {
        match self.kind() {
            ExprKind::Cond(cond) => Some(cond.clone()),
            ExprKind::Const(value) if value.dtype() == DType::Bool => Some(Cond::Const(value.is_true())),
            _ => None,
        }
    }

    pub fn as_load(&self) -> Option<(&Buffer, &[Index])> {
        if let ExprKind::Load(buffer, indices) = self.kind() { Some((buffer, indices)) } else { None }
    }

    pub fn as_binary(&self, expected_op: BinaryOp) -> Option<&[Expr; 2]> {
        match self.kind() {
            ExprKind::Binary(op, operands) if *op == expected_op => Some(operands),
            _ => None,
        }
    }

    /// The variable that this node binds, and its extent.
    pub fn as_binder(&self) -> Option<(&Var, &Index)> {
        match self.kind() {
            ExprKind::Checked(index, _) => Some((&index.var, &index.extent)),
            ExprKind::Sum(var, extent, _) => Some((var, extent)),
            _ => None,
        }
    }

    /// The operands, in the order of evaluation.
    pub fn iter_operands(&self) -> impl Iterator<Item = &Expr> {
        use ExprKind::*;
        let (first, rest): (Option<&Expr>, &[Expr]) = match self.kind() {
            Const(_) | Index(_) | Cond(_) | Local(_) | Load(..) => (None, &[]),
            Unary(_, operand) | Cast(operand) | Bitcast(operand) | Sum(_, _, operand) => (Some(operand), &[]),
            Binary(_, operands) | Compare(_, operands) => (None, operands),
            MulAdd(operands) | Select(operands) | IfThenElse(operands) => (None, operands),
            Checked(index, body) => (Some(&index.value), std::slice::from_ref(body)),
        };
        first.into_iter().chain(rest)
    }

    /// Visits each node once, operands first.
    pub fn walk<'a>(&'a self, visit: &mut impl FnMut(&'a Expr)) {
        fn visit_node<'a>(expr: &'a Expr, seen: &mut FxHashSet<usize>, visit: &mut impl FnMut(&'a Expr)) {
            if Arc::strong_count(&expr.0) == 1 || seen.insert(expr.get_address()) {
                expr.iter_operands().for_each(|operand| visit_node(operand, seen, visit));
                visit(expr);
            }
        }
        visit_node(self, &mut FxHashSet::default(), visit);
    }

    /// The distinct reads.
    pub fn collect_loads(&self) -> Vec<(&Buffer, &[Index])> {
        let (mut loads, mut seen) = (Vec::new(), FxHashSet::default());
        self.walk(&mut |node| loads.extend(node.as_load().filter(|_| seen.insert(node))));
        loads
    }

    /// Visits every index, those in conditions included.
    pub fn for_each_index(&self, visit: &mut impl FnMut(&Index)) {
        self.walk(&mut |node| match node.kind() {
            ExprKind::Index(index) => visit(index),
            ExprKind::Load(_, indices) => indices.iter().for_each(&mut *visit),
            ExprKind::Checked(checked, _) => visit(&checked.extent),
            ExprKind::Sum(_, extent, _) => visit(extent),
            ExprKind::Cond(cond) => {
                cond.has_index_where(&mut |index| {
                    visit(index);
                    false
                });
            }
            _ => {}
        });
    }

    pub fn uses_var(&self, var: &Var) -> bool {
        let mut found = false;
        self.for_each_index(&mut |index| found = found || index.uses_var(var));
        found
    }

    /// Whether this uses `var` and holds no node that binds it.
    pub(crate) fn has_free_var(&self, var: &Var) -> bool {
        let mut is_bound = false;
        self.walk(&mut |node| is_bound |= node.as_binder().is_some_and(|(bound, _)| bound == var));
        !is_bound && self.uses_var(var)
    }

    /// Whether this is a constant, an index or a condition on indices.
    pub(crate) fn is_data_independent(&self) -> bool {
        matches!(self.kind(), ExprKind::Const(_) | ExprKind::Index(_) | ExprKind::Cond(_))
    }

    fn is_structurally_equal(&self, other: &Expr, equal_pairs: &mut FxHashSet<(usize, usize)>) -> bool {
        use ExprKind::*;
        if Arc::ptr_eq(&self.0, &other.0) || self.0.hash != other.0.hash {
            return self.0.hash == other.0.hash;
        }
        let same_node = match (self.kind(), other.kind()) {
            (Const(a), Const(b)) => return a == b,
            (Index(a), Index(b)) => return a == b,
            (Cond(a), Cond(b)) => return a == b,
            (Local(a), Local(b)) => return a == b,
            (Load(a, i), Load(b, j)) => return a == b && i == j,
            (Unary(a, _), Unary(b, _)) => a == b,
            (Binary(a, _), Binary(b, _)) => a == b,
            (Compare(a, _), Compare(b, _)) => a == b,
            (Checked(a, _), Checked(b, _)) => {
                a.var == b.var && a.extent == b.extent && a.error_message == b.error_message
            }
            (Sum(..), Sum(..)) => self.as_binder() == other.as_binder(),
            (a, b) => std::mem::discriminant(a) == std::mem::discriminant(b),
        };
        // A pair that is visited again is equal, or the comparison would already have returned false.
        same_node
            && self.dtype() == other.dtype()
            && (!equal_pairs.insert((self.get_address(), other.get_address()))
                || self
                    .iter_operands()
                    .zip(other.iter_operands())
                    .all(|(a, b)| a.is_structurally_equal(b, equal_pairs)))
    }
}

impl PartialEq for Expr {
    fn eq(&self, other: &Expr) -> bool {
        self.is_structurally_equal(other, &mut FxHashSet::default())
    }
}

impl Eq for Expr {}

impl Hash for Expr {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.0.hash);
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)
    }
}
