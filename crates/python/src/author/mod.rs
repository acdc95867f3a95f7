//! The kernel author's side: script, tensor expressions, operators, schedules and built kernels.
//!
//! The classes and signatures that users see are typed Python. They call into tables of functions here by name.

mod convert;
mod func;
mod handle;
mod operators;
mod schedule;
mod tensors;

pub use func::Func;
use pyo3::prelude::*;

pub fn register_items(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<handle::Handle>()?;
    module.add_class::<schedule::Schedule>()?;
    module.add_class::<schedule::Trace>()?;
    module.add_function(wrap_pyfunction!(schedule::intrinsic, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::matrix_product, module)?)?;
    module.add_function(wrap_pyfunction!(schedule::merge_funcs, module)?)?;
    module.add_function(wrap_pyfunction!(operators::operator, module)?)?;
    module.add_function(wrap_pyfunction!(tensors::tensor_expression, module)?)?;
    module.add_function(wrap_pyfunction!(tensors::compile_tensors, module)?)?;
    func::register_items(module)
}
