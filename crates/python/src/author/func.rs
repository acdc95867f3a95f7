//! Functions: parsing, building and calling them.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use tilery::ir::Annotation;
use tilery::{Argument, ListingFormat, Options, Parameters};

use super::convert::{CallResult, decode_argument, lookup_option};
use crate::device::parse_target_options;
use crate::errors::{create_exception, emit_warnings, make_argument_error, to_python};
use crate::interrupt::run_interruptibly;
use crate::operand::Operand;

pub fn register_items(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Func>()?;
    module.add_class::<Kernel>()?;
    module.add_function(wrap_pyfunction!(parse, module)?)?;
    module.add_function(wrap_pyfunction!(structural_equal, module)?)?;
    module.add_function(wrap_pyfunction!(auto_schedule, module)?)?;
    module.add_function(wrap_pyfunction!(listing, module)?)?;
    module.add_function(wrap_pyfunction!(interpret, module)?)
}

/// One kernel as loops and blocks. It never changes, and prints as TensorIR script.
#[pyclass(frozen, module = "tilery")]
pub struct Func(pub tilery::Func);

#[pymethods]
impl Func {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    fn script(&self) -> String {
        self.0.to_string()
    }

    fn __repr__(&self) -> String {
        self.script()
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (String,))> {
        Ok((py.import("tilery")?.getattr("parse")?, (self.script(),)))
    }
}

#[pyfunction]
fn parse(text: &Bound<PyAny>, constants: &Bound<PyAny>) -> CallResult<Func> {
    let (text, constants): (String, Vec<(String, Annotation)>) = (decode_argument(text)?, decode_argument(constants)?);
    let parsed = tilery::ir::script::parse_with_constants(&text, &constants);
    Ok(Func(parsed.map_err(|error| create_exception("ScriptError", (error.to_string(), error.line, error.column)))?))
}

/// Whether two functions differ only in names and declared regions. Indices compare by their normal forms.
#[pyfunction]
fn structural_equal(a: &Bound<PyAny>, b: &Bound<PyAny>) -> CallResult<bool> {
    Ok(tilery::structural_equal(&decode_argument(a)?, &decode_argument(b)?))
}

/// `placement` is the names of a device, a precision and perhaps a target.
pub fn parse_options(threads: &Bound<PyAny>, placement: &Bound<PyAny>) -> CallResult<Options> {
    let make_error = |_| make_argument_error("device, precision and target must be strings".into());
    let (device, precision, target): (String, String, Option<String>) = placement.extract().map_err(make_error)?;
    let threads = crate::model::extract_thread_count(Some(threads).filter(|x| !x.is_none()))?;
    Ok(Options { threads, ..parse_target_options(&device, &precision, target.as_deref())? })
}

#[pyfunction]
fn auto_schedule(
    py: Python,
    func: &Bound<PyAny>,
    threads: &Bound<PyAny>,
    placement: &Bound<PyAny>,
    records: Option<std::path::PathBuf>,
) -> CallResult<Func> {
    let (func, options) = (decode_argument(func)?, Options { records, ..parse_options(threads, placement)? });
    let (func, warnings) = py.detach(|| tilery::auto_schedule_with_warnings(&func, &options)).map_err(to_python)?;
    emit_warnings(py, &warnings)?;
    Ok(Func(func))
}

#[pyfunction]
fn listing(py: Python, func: &Bound<PyAny>, form: &str, placement: &Bound<PyAny>) -> CallResult<String> {
    let (func, options) = (decode_argument(func)?, parse_options(py.None().bind(py), placement)?);
    let form = lookup_option(form, &[("asm", ListingFormat::Asm), ("llvm", ListingFormat::Llvm)])?;
    Ok(py.detach(|| tilery::listing(&func, form, &options)).map_err(to_python)?)
}

#[pyfunction]
fn interpret(func: &Bound<PyAny>, arrays: Vec<Bound<PyAny>>, sizes: &Bound<PyDict>) -> CallResult<()> {
    let func = decode_argument(func)?;
    call_with_arrays(&Parameters::from_func(&func), &arrays, sizes, |arguments, sizes, should_stop| {
        tilery::interpret_until(&func, arguments, sizes, should_stop)
    })
}

#[pyclass(frozen, module = "tilery._native")]
struct Kernel(tilery::Kernel);

#[pymethods]
impl Kernel {
    #[new]
    fn new(py: Python, func: &Bound<PyAny>, threads: &Bound<PyAny>, placement: &Bound<PyAny>) -> CallResult<Kernel> {
        let (func, options) = (decode_argument(func)?, parse_options(threads, placement)?);
        Ok(Kernel(py.detach(|| tilery::build(&func, &options)).map_err(to_python)?))
    }

    fn call(&self, arrays: Vec<Bound<PyAny>>, sizes: &Bound<PyDict>) -> CallResult<()> {
        call_with_arrays(self.0.parameters(), &arrays, sizes, |arguments, sizes, _| self.0.call(arguments, sizes))
    }
}

/// Passes the borrowed arrays to `call`, which runs without the GIL.
fn call_with_arrays(
    parameters: &Parameters,
    objects: &[Bound<PyAny>],
    sizes: &Bound<PyDict>,
    call: impl FnOnce(Vec<Argument>, &[(&str, i64)], &dyn Fn() -> bool) -> tilery::Result<()> + Send,
) -> CallResult<()> {
    let access_modes = parameters.get_access_modes(objects.len()).map_err(to_python)?;
    let named: Vec<(String, i64)> = decode_argument(&sizes.items())?;
    let mut arrays = collect_disjoint_arrays(objects, &access_modes)?;
    let shapes: Vec<Vec<usize>> = arrays.iter().map(|array| array.shape().to_vec()).collect();
    let mut arguments = Vec::new();
    for ((array, shape), (_, is_written)) in arrays.iter_mut().zip(&shapes).zip(access_modes) {
        let dtype = array.dtype();
        // SAFETY: `collect_disjoint_arrays` has checked that a written array is writeable and overlaps no other.
        let data = unsafe { array.as_buffer(is_written) };
        arguments.push(Argument { dtype, shape, data });
    }
    let named: Vec<(&str, i64)> = named.iter().map(|(name, value)| (name.as_str(), *value)).collect();
    Ok(run_interruptibly(sizes.py(), None, |should_stop| call(arguments, &named, should_stop))?)
}

/// Dense arrays, of which each written one is the caller's own and overlaps no other. An input is copied if need be.
fn collect_disjoint_arrays<'py>(
    objects: &[Bound<'py, PyAny>],
    access_modes: &[(&str, bool)],
) -> PyResult<Vec<Operand<'py>>> {
    let mut arrays = Vec::new();
    for (object, &(name, is_written)) in objects.iter().zip(access_modes) {
        let requirement = "the kernel writes it, so it must be writeable, C-contiguous and in native byte order";
        let make_error = || make_argument_error(format!("argument {name}: {requirement}"));
        arrays.push(match is_written {
            true => Operand::try_from_writeable(object, name)?.ok_or_else(make_error)?,
            false => Operand::from_object(object, name, None)?,
        });
    }
    for (output, (name, _)) in access_modes.iter().enumerate().filter(|(_, (_, is_written))| *is_written) {
        for (other, (other_name, is_written)) in access_modes.iter().enumerate().filter(|(other, _)| *other != output) {
            match (arrays[output].overlaps(&arrays[other]), is_written) {
                (true, true) => {
                    return Err(make_argument_error(format!("the outputs {name} and {other_name} overlap")));
                }
                (true, false) => arrays[other] = arrays[other].copy_operand()?,
                (false, _) => {}
            }
        }
    }
    Ok(arrays)
}
