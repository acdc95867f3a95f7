//! Lowers indices and conditions to the runtime's size instructions, with common subexpression elimination.

use rustc_hash::FxHashMap;
use tilery_arith::{Atom, Op};
use tilery_ir::{Buffer, Cond, Index, Var};
use tilery_runtime::program::{SizeId, SizeInstruction, SizeOp};
use tilery_runtime::{Error, ErrorKind, Result};

#[derive(Default)]
pub struct SizeTableBuilder {
    /// The value of each size that is a constant.
    table: Vec<Option<i64>>,
    constants: FxHashMap<i64, SizeId>,
    /// The sizes that a run has evaluated by this point of the program.
    available: FxHashMap<Key, SizeId>,
    /// The keys of `available`, oldest first.
    history: Vec<Key>,
    pending: Vec<SizeInstruction>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    Symbol(Var),
    Instruction(SizeOp, [SizeId; 2]),
}

/// The behavior of a division by zero.
#[derive(Clone, Copy)]
enum ZeroDivisor {
    Fail,
    /// For conditions: all their clauses are evaluated, even those that another clause guards.
    TreatAsOne,
}

impl SizeTableBuilder {
    pub fn into_table(self) -> Vec<i64> {
        self.table.into_iter().map(Option::unwrap_or_default).collect()
    }

    /// Takes the instructions that must execute before the sizes returned since the last call are used.
    pub fn take_instructions(&mut self) -> Vec<SizeInstruction> {
        std::mem::take(&mut self.pending)
    }

    pub fn create_checkpoint(&self) -> usize {
        self.history.len()
    }

    /// Discards the sizes made available since `checkpoint`, at the end of a block that may not run.
    pub fn restore_checkpoint(&mut self, checkpoint: usize) {
        self.history.drain(checkpoint..).for_each(|key| _ = self.available.remove(&key));
    }

    pub fn is_bound(&self, symbol: &Var) -> bool {
        self.available.contains_key(&Key::Symbol(symbol.clone()))
    }

    /// Allocates the size in which a run stores the value of `symbol`.
    pub fn bind_symbol(&mut self, symbol: &Var) -> SizeId {
        self.allocate_size(Key::Symbol(symbol.clone()))
    }

    fn allocate_size(&mut self, key: Key) -> SizeId {
        let id = SizeId(self.table.len() as u32);
        self.table.push(None);
        self.available.insert(key.clone(), id);
        self.history.push(key);
        id
    }

    pub fn intern_constant(&mut self, value: i64) -> SizeId {
        *self.constants.entry(value).or_insert_with(|| {
            self.table.push(Some(value));
            SizeId(self.table.len() as u32 - 1)
        })
    }

    pub fn emit_op(&mut self, op: SizeOp, a: SizeId, b: SizeId) -> SizeId {
        match (op, self.table[a.0 as usize], self.table[b.0 as usize]) {
            (_, Some(a), Some(b)) if let Some(value) = op.apply_checked(a, b) => self.intern_constant(value),
            (SizeOp::Add, Some(0), _) | (SizeOp::Mul, Some(1), _) => b,
            (SizeOp::Add, _, Some(0)) | (SizeOp::Mul, _, Some(1)) => a,
            (SizeOp::Min | SizeOp::Max, ..) if a == b => a,
            _ => self.available.get(&Key::Instruction(op, [a, b])).copied().unwrap_or_else(|| {
                let result = self.allocate_size(Key::Instruction(op, [a, b]));
                self.pending.push(SizeInstruction { result, op, operands: [a, b] });
                result
            }),
        }
    }

    pub fn emit_op_with_constant(&mut self, op: SizeOp, a: SizeId, b: i64) -> SizeId {
        let b = self.intern_constant(b);
        self.emit_op(op, a, b)
    }

    pub fn lookup_symbol(&self, symbol: &Var) -> Result<SizeId> {
        self.available.get(&Key::Symbol(symbol.clone())).copied().ok_or_else(|| match symbol.is_size() {
            true => Error::new_internal(format!("the size {:?} is used before it has a value", symbol.name())),
            false => Error::new(ErrorKind::InvalidModel, "a tensor's size overflows 64 bits"),
        })
    }

    pub fn lower_index(&mut self, index: &Index) -> Result<SizeId> {
        self.lower_polynomial(index, ZeroDivisor::Fail)
    }

    /// The run fails if the extent is negative.
    pub fn lower_extent(&mut self, extent: &Index) -> Result<SizeId> {
        let id = self.lower_index(extent)?;
        Ok(if extent.as_var().is_some() { id } else { self.emit_op_with_constant(SizeOp::AssertGreaterEqual, id, 0) })
    }

    pub fn lower_shape(&mut self, shape: &[Index]) -> Result<Vec<SizeId>> {
        shape.iter().map(|extent| self.lower_extent(extent)).collect()
    }

    pub fn lower_byte_count(&mut self, buffer: &Buffer) -> Result<SizeId> {
        let element_bytes = self.intern_constant(buffer.dtype().byte_width() as i64);
        let mut extents = self.lower_shape(buffer.shape())?;
        // With the constants first, they fold, and tensors that differ only in layout share their instructions.
        extents.sort_by_key(|extent| (self.table[extent.0 as usize].is_none(), extent.0));
        Ok(extents.into_iter().fold(element_bytes, |bytes, extent| self.emit_op(SizeOp::Mul, bytes, extent)))
    }

    /// One if the condition holds, else zero.
    pub fn lower_condition(&mut self, cond: &Cond) -> Result<SizeId> {
        let mut compare = |op, index| {
            let value = self.lower_polynomial(index, ZeroDivisor::TreatAsOne)?;
            Ok(self.emit_op_with_constant(op, value, 0))
        };
        match cond {
            Cond::NonNegative(index) => compare(SizeOp::GreaterEqual, index),
            Cond::Zero(index) => compare(SizeOp::Equal, index),
            Cond::NonZero(index) => {
                compare(SizeOp::Equal, index).map(|zero| self.emit_op_with_constant(SizeOp::Equal, zero, 0))
            }
            Cond::Const(value) => Ok(self.intern_constant((*value).into())),
            Cond::All(parts) => self.lower_clauses(parts, SizeOp::Min, 1),
            Cond::Any(parts) => self.lower_clauses(parts, SizeOp::Max, 0),
        }
    }

    fn lower_clauses(&mut self, clauses: &[Cond], op: SizeOp, identity: i64) -> Result<SizeId> {
        clauses.iter().try_fold(self.intern_constant(identity), |combined, clause| {
            let clause = self.lower_condition(clause)?;
            Ok(self.emit_op(op, combined, clause))
        })
    }

    fn lower_polynomial(&mut self, index: &Index, zero_divisor: ZeroDivisor) -> Result<SizeId> {
        let mut sum = self.intern_constant(index.constant_term());
        for term in index.terms() {
            let mut product = self.intern_constant(term.coefficient);
            for atom in &term.factors {
                let factor = self.lower_atom(atom, zero_divisor)?;
                product = self.emit_op(SizeOp::Mul, product, factor);
            }
            sum = self.emit_op(SizeOp::Add, sum, product);
        }
        Ok(sum)
    }

    fn lower_atom(&mut self, atom: &Atom, zero_divisor: ZeroDivisor) -> Result<SizeId> {
        let (op, operands) = match atom {
            Atom::Var(symbol) => return self.lookup_symbol(symbol),
            Atom::Op(op, operands) => (op, operands),
        };
        let a = self.lower_polynomial(&operands.0, zero_divisor)?;
        let mut b = self.lower_polynomial(&operands.1, zero_divisor)?;
        if let (Op::Div | Op::Mod, ZeroDivisor::TreatAsOne) = (op, zero_divisor) {
            let is_zero = self.emit_op_with_constant(SizeOp::Equal, b, 0);
            b = self.emit_op(SizeOp::Add, b, is_zero);
        }
        let op = match op {
            Op::Div => SizeOp::Div,
            Op::Mod => SizeOp::Mod,
            Op::Min => SizeOp::Min,
            Op::Max => SizeOp::Max,
        };
        Ok(self.emit_op(op, a, b))
    }
}
