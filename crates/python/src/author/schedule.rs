//! Schedules and traces.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use tilery::ir::{Annotation, AxisKind, BlockId, Buffer, Index, Scope, Thread, Var};
use tilery::{BufferIndex, Handle, IndexMap, Intrinsic, ScheduleErrorKind};

use super::convert::{CallError, CallResult, Decode, decode_argument, dispatch, lookup_option};
use super::func::Func;
use super::handle::{self, Object};
use super::tensors::AxisVar;
use crate::errors::create_exception;

#[pyclass(module = "tilery._native")]
pub struct Schedule(tilery::Schedule);

#[pymethods]
impl Schedule {
    #[new]
    fn new(func: &Bound<PyAny>, seed: &Bound<PyAny>) -> CallResult<Schedule> {
        Ok(Schedule(tilery::Schedule::with_seed(decode_argument(func)?, decode_argument(seed)?)))
    }

    fn copy(&self) -> Schedule {
        Schedule(self.0.clone())
    }

    fn trace(&self) -> Trace {
        Trace(self.0.trace())
    }

    fn call(&mut self, method: &str, arguments: &Bound<PyTuple>) -> PyResult<Py<PyAny>> {
        dispatch_method(&mut self.0, method, arguments).map_err(|failure| match failure.with_function_name(method) {
            CallError::Argument(message) => {
                create_exception("ScheduleError", (message, ScheduleErrorKind::InvalidArgument.as_str()))
            }
            CallError::Python(error) => error,
        })
    }
}

fn dispatch_method(s: &mut tilery::Schedule, method: &str, arguments: &Bound<PyTuple>) -> CallResult<Py<PyAny>> {
    tilery::with_steps!(
        s,
        dispatch! { method, arguments;
            func() => s.func().clone();
            buffers() => s.buffers();
            sizes() => s.func().sizes.iter().map(Index::from).collect::<Vec<_>>();
            leaf_blocks() => s.leaf_blocks();
            get_child_blocks(parent: Handle) => match parent {
                Handle::Block(block) => s.get_child_blocks(&block)?,
                Handle::Loop(var) => s.blocks_under(&var)?,
            };
            get_producers(block: BlockId) => s.get_producers(&block)?;
            get_consumers(block: BlockId) => s.get_consumers(&block)?;
            get_output_blocks() => s.get_output_blocks();
            reads(block: BlockId) => s.reads(&block)?;
            writes(block: BlockId) => s.writes(&block)?;
            block_name(block: BlockId) => if block == s.root_block() { "root" } else { s.lookup_block(&block)?.name.as_str() };
            axis_kinds(block: BlockId) => s.lookup_block(&block)?.axes.iter().map(|axis| get_axis_kind_letter(axis.kind)).collect::<String>();
            extent(var: Var) => s.extent(&var)?;
        }
    )
}

fn get_axis_kind_letter(kind: AxisKind) -> char {
    match kind {
        AxisKind::Spatial => 'S',
        AxisKind::Reduce => 'R',
        AxisKind::Ordered => 'O',
    }
}

/// From the old indices, and the new ones as expressions of those.
impl Decode for IndexMap {
    fn decode(object: &Bound<PyAny>) -> Result<IndexMap, String> {
        let (old, new): (Vec<AxisVar>, Vec<Index>) = decode_argument(object)?;
        Ok(IndexMap::new(old.len(), |indices| {
            let value = |var: &Var| old.iter().position(|counter| counter.0 == *var).map(|axis| indices[axis].clone());
            new.iter().map(|index| index.substitute(&value)).collect()
        }))
    }
}

impl Decode for BufferIndex {
    fn decode(object: &Bound<PyAny>) -> Result<BufferIndex, String> {
        let (role, index): (String, usize) = decode_argument(object)?;
        lookup_option(&role, &[("read", BufferIndex::Read(index)), ("write", BufferIndex::Write(index))])
    }
}

#[pyclass(frozen, module = "tilery._native")]
pub struct Trace(tilery::Trace);

#[pymethods]
impl Trace {
    #[new]
    fn from_json(text: &Bound<PyAny>) -> CallResult<Trace> {
        Ok(Trace(tilery::Trace::from_json(&decode_argument::<String>(text)?)?))
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn apply(&self, schedule: &mut Schedule) -> CallResult<()> {
        Ok(self.0.apply(&mut schedule.0)?)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}

#[pyfunction]
pub fn intrinsic(name: &str, description: &Bound<PyAny>, implementation: &Bound<PyAny>) -> CallResult<handle::Handle> {
    Ok(handle::Handle(Object::Intrinsic(Intrinsic::new(
        name,
        decode_argument(description)?,
        decode_argument(implementation)?,
    )?)))
}

#[pyfunction]
pub fn matrix_product(operand: &Bound<PyAny>) -> CallResult<handle::Handle> {
    Ok(handle::Handle(Object::Intrinsic(Intrinsic::matrix_product(decode_argument(operand)?)?)))
}

/// One function that runs these in order. Parameters with the same name become one, and so do sizes.
#[pyfunction]
pub fn merge_funcs(funcs: &Bound<PyAny>) -> CallResult<Func> {
    Ok(Func(tilery::merge_funcs(&decode_argument::<Vec<_>>(funcs)?)?))
}
