use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use pyo3::prelude::*;
use tilery::Intrinsic;
use tilery::ir::script::Value;
use tilery::ir::te::Tensor;
use tilery::ir::{BlockId, Buffer, Var};

#[derive(Clone)]
pub enum Object {
    Expr(Value),
    Tensor(Tensor),
    Buffer(Buffer),
    Loop(Var),
    Block(BlockId),
    Intrinsic(Intrinsic),
}

/// An object of the compiler, inside the Python class that `kind` names.
#[pyclass(frozen, module = "tilery._native")]
pub struct Handle(pub Object);

#[pymethods]
impl Handle {
    #[getter]
    fn kind(&self) -> &'static str {
        match self.0 {
            Object::Expr(_) => "Expr",
            Object::Tensor(_) => "Tensor",
            Object::Buffer(_) => "Buffer",
            Object::Loop(_) => "Loop",
            Object::Block(_) => "Block",
            Object::Intrinsic(_) => "Intrinsic",
        }
    }

    fn __str__(&self) -> String {
        match &self.0 {
            Object::Expr(value) => value.to_expr().map_or_else(|_| format!("{value:?}"), |expr| expr.to_string()),
            Object::Tensor(tensor) => format!("Tensor({:?})", **tensor),
            Object::Buffer(buffer) => format!("Buffer({buffer:?})"),
            Object::Loop(var) => format!("Loop({var:?})"),
            Object::Block(_) | Object::Intrinsic(_) => format!("{}()", self.kind()),
        }
    }

    fn __hash__(&self) -> u64 {
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        match &self.0 {
            Object::Expr(value) => hasher.hash_one(value.to_expr()),
            Object::Tensor(tensor) => hasher.hash_one(tensor),
            Object::Buffer(buffer) => hasher.hash_one(buffer),
            Object::Loop(var) => hasher.hash_one(var),
            Object::Block(id) => hasher.hash_one(id),
            Object::Intrinsic(_) => hasher.hash_one(std::ptr::from_ref(self)),
        }
    }

    fn __eq__(&self, other: &Handle) -> bool {
        match (&self.0, &other.0) {
            (Object::Tensor(a), Object::Tensor(b)) => a == b,
            (Object::Buffer(a), Object::Buffer(b)) => a == b,
            (Object::Loop(a), Object::Loop(b)) => a == b,
            (Object::Block(a), Object::Block(b)) => a == b,
            _ => std::ptr::eq(self, other),
        }
    }
}
