//! The native half of the Python package.

mod arrays;
mod author;
mod device;
mod dlpack;
mod errors;
mod interrupt;
mod model;
mod operand;
mod tune;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `tilery` command, and returns its exit status.
#[pyfunction]
fn command_line(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| tilery::cli::main(arguments))
}

/// The float32 operations per second that this machine reaches on so many threads, counting a multiply-add as two.
#[pyfunction]
fn measure_peak(py: Python, threads: usize) -> PyResult<f64> {
    py.detach(|| tilery::measure_peak(threads)).map_err(errors::to_python)
}

#[pymodule]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    tilery::init_logging();
    module.add("__version__", tilery::VERSION)?;
    module.add_function(wrap_pyfunction!(command_line, module)?)?;
    module.add_function(wrap_pyfunction!(measure_peak, module)?)?;
    module.add_class::<interrupt::Cancellation>()?;
    author::register_items(module)?;
    device::register_items(module)?;
    tune::register_items(module)?;
    model::register_items(module)
}
