//! `tilery.compile`, `tilery.load` and `tilery.Model`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use bytes::Bytes;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::{PyBytes, PyDict, PyList, PyMapping, PyString, PyTuple};
use tilery::signature::{Declaration, Dimension, Signature};
use tilery::{Device, Error, Options, Program, RunOptions, Source, Tensor, Value};

use crate::arrays::{self, Array};
use crate::device::{parse_device, parse_target_options};
use crate::errors::{emit_warnings, make_argument_error, to_python};
use crate::interrupt::{Cancellation, run_interruptibly};
use crate::operand::Operand;

pub fn register_items(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Model>()?;
    module.add_function(wrap_pyfunction!(compile, module)?)?;
    module.add_function(wrap_pyfunction!(load, module)?)
}

/// A compiled model. Any number of threads may run it at once.
#[pyclass(frozen, weakref, module = "tilery")]
pub struct Model {
    inner: tilery::Model,
    output_names: Vec<Py<PyString>>,
    /// The keywords that it was made with, for pickling.
    keywords: Py<PyDict>,
}

/// Compiles an ONNX model, given as a path or as bytes, or finds it in the cache.
///
/// `shapes` pins the shapes of inputs by name. `threads` defaults to as many as the process may use. `device` is
/// "cpu", "cuda" or "cuda:N". `precision` is "fp32", or on a GPU "tf32", "fp16" or "bf16". `target` is "native",
/// "x86-64-v3", "x86-64-v4", "aarch64", "sm_80" or "sm_90"; a model for another processor can only be saved.
/// `records` is a file that `tune` wrote, as a path or as bytes; by default, the one beside the model.
#[pyfunction]
#[pyo3(signature = (model, *, shapes=None, threads=None, device="cpu", precision="fp32", target="native", records=None))]
fn compile(
    model: &Bound<PyAny>,
    shapes: Option<&Bound<PyAny>>,
    threads: Option<&Bound<PyAny>>,
    device: &str,
    precision: &str,
    target: &str,
    records: Option<&Bound<PyAny>>,
) -> PyResult<Model> {
    let py = model.py();
    let (records, record_contents) = match records.map(extract_source).transpose()? {
        Some(Source::Path(path)) => (Some(path), None),
        Some(Source::Bytes(bytes)) => (None, Some(bytes.to_vec())),
        None => (None, None),
    };
    let options = Options {
        shapes: extract_static_shapes(shapes)?,
        records,
        threads: extract_thread_count(threads)?,
        ..parse_target_options(device, precision, Some(target))?
    };
    let keywords = PyDict::new(py);
    keywords.set_item("shapes", &options.shapes)?;
    keywords.set_item("threads", options.threads)?;
    for (key, value) in [("device", device), ("precision", precision), ("target", target)] {
        keywords.set_item(key, value)?;
    }
    let source = extract_source(model)?;
    let inner = run_interruptibly(py, None, |should_stop| {
        tilery::Model::compile_with_records(source, &options, record_contents, Some(should_stop))
    })?;
    keywords.set_item("records", PyBytes::new(py, inner.get_records()))?;
    emit_warnings(py, inner.warnings())?;
    Ok(Model::new(inner, keywords))
}

/// Loads a saved program, given as a path or as bytes. It holds native code: load only what you would run.
///
/// A program for a GPU runs on the first one, unless `device` names another. With `mmap`, the file is mapped instead
/// of copied, so that processes share its weights; then nothing may write to it while the model exists.
#[pyfunction]
#[pyo3(signature = (program, *, threads=None, device=None, mmap=false))]
fn load(program: &Bound<PyAny>, threads: Option<&Bound<PyAny>>, device: Option<&str>, mmap: bool) -> PyResult<Model> {
    let (py, source, threads) = (program.py(), extract_source(program)?, extract_thread_count(threads)?);
    let chosen = device.map(parse_device).transpose()?;
    let inner = py.detach(|| {
        let program = match source {
            // SAFETY: the docstring passes the requirement on to the caller.
            Source::Path(path) if mmap => unsafe { Program::load_mapped(path) },
            Source::Path(path) => Program::load(path),
            Source::Bytes(bytes) => Program::from_bytes(bytes),
        }?;
        let device = chosen.unwrap_or(Device::from_target(&program.target));
        tilery::Model::on_device(program, device, threads)
    });
    let keywords = PyDict::new(py);
    keywords.set_item("threads", threads)?;
    keywords.set_item("device", device)?;
    Ok(Model::new(inner.map_err(to_python)?, keywords))
}

pub fn extract_static_shapes(shapes: Option<&Bound<PyAny>>) -> PyResult<BTreeMap<String, Vec<usize>>> {
    let make_error =
        |_| make_argument_error("shapes must map names to lists of sizes, as in {\"x\": [1, 3, 224, 224]}".into());
    shapes.map_or(Ok(BTreeMap::new()), |x| x.extract().map_err(make_error))
}

pub fn extract_source(object: &Bound<PyAny>) -> PyResult<Source> {
    if let Ok(bytes) = object.extract::<PyBackedBytes>() {
        return Ok(Source::Bytes(Bytes::from_owner(bytes)));
    }
    let kind = object.get_type().name()?;
    object
        .extract()
        .map(Source::Path)
        .map_err(|_| make_argument_error(format!("expected a path or bytes, but got {kind}")))
}

pub fn extract_thread_count(threads: Option<&Bound<PyAny>>) -> PyResult<Option<usize>> {
    let count =
        |x: &Bound<PyAny>| x.extract().map_err(|_| make_argument_error(format!("threads is {x:?}, not a count")));
    threads.map(count).transpose()
}

/// An input as Python holds it.
enum Feed<'py> {
    Tensor(Operand<'py>),
    /// An earlier output that has spare capacity to grow in place.
    Cache(Tensor<'static>),
    Sequence(Vec<Operand<'py>>),
    Absent,
}

impl<'py> Feed<'py> {
    fn new(name: &str, object: &Bound<'py, PyAny>, signature: &Signature) -> PyResult<Feed<'py>> {
        if let Some(array) = Array::try_from_dense(object) {
            return Ok(Feed::Tensor(Operand::Host(array)));
        }
        if let Some(cache) = arrays::find_backing_tensor(object) {
            return Ok(Feed::Cache(cache));
        }
        let declared = signature.inputs.iter().chain(&signature.overridable_inputs).find(|input| input.name == name);
        let convert =
            |item: &Bound<'py, PyAny>| Operand::from_object(item, name, declared.map(|input| input.kind.dtype));
        let is_list = object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>();
        if object.is_none() {
            Ok(Feed::Absent)
        } else if is_list && declared.is_some_and(|input| input.kind.sequence) {
            object.try_iter()?.map(|item| convert(&item?)).collect::<PyResult<_>>().map(Feed::Sequence)
        } else {
            convert(object).map(Feed::Tensor)
        }
    }

    fn get_operands_mut(&mut self) -> &mut [Operand<'py>] {
        match self {
            Feed::Tensor(array) => std::slice::from_mut(array),
            Feed::Sequence(arrays) => arrays,
            Feed::Cache(_) | Feed::Absent => &mut [],
        }
    }

    fn to_value(&self) -> PyResult<Value<'_>> {
        match self {
            Feed::Tensor(array) => array.to_tensor().map(Value::Tensor),
            Feed::Cache(tensor) => Ok(tensor.clone().into()),
            Feed::Sequence(arrays) => {
                arrays.iter().map(Operand::to_tensor).collect::<PyResult<_>>().map(Value::Sequence)
            }
            Feed::Absent => Ok(Value::Absent),
        }
    }
}

impl Model {
    pub fn new(inner: tilery::Model, keywords: Bound<PyDict>) -> Model {
        let name = |output: &Declaration| PyString::new(keywords.py(), &output.name).unbind();
        Model { output_names: inner.signature().outputs.iter().map(name).collect(), inner, keywords: keywords.unbind() }
    }

    fn convert_feeds<'py>(&self, inputs: &Bound<'py, PyAny>) -> PyResult<Vec<(PyBackedStr, Feed<'py>)>> {
        let make_error = || make_argument_error("the inputs must be a dict from names to arrays".into());
        let feed = |(name, object): (Bound<'py, PyAny>, Bound<'py, PyAny>)| {
            let name: PyBackedStr = name.extract().map_err(|_| make_error())?;
            let feed = Feed::new(&name, &object, self.inner.signature())?;
            Ok((name, feed))
        };
        match inputs.cast::<PyDict>() {
            Ok(dict) => dict.iter().map(feed).collect(),
            Err(_) => inputs
                .cast::<PyMapping>()
                .map_err(|_| make_error())?
                .items()?
                .iter()
                .map(|x| feed(x.extract()?))
                .collect(),
        }
    }

    /// For each output, the array to write it in.
    fn convert_destinations<'py>(&self, out: &Bound<'py, PyDict>) -> PyResult<Vec<Option<Operand<'py>>>> {
        let outputs = &self.inner.signature().outputs;
        let mut destinations: Vec<Option<Operand>> = outputs.iter().map(|_| None).collect();
        for (name, object) in out {
            let name = name.to_string();
            let output_index = outputs.iter().position(|output| output.name == name);
            let output_index =
                output_index.ok_or_else(|| make_argument_error(format!("no output is named {name:?}")))?;
            let dtype = outputs[output_index].kind.dtype;
            let is_disjoint = |array: &Operand| destinations.iter().flatten().all(|other| !array.overlaps(other));
            let array = Operand::try_from_writeable(&object, &name)?.filter(|x| x.dtype() == dtype && is_disjoint(x));
            let format_requirement =
                || format!("output {name:?} needs a writeable, C-contiguous {dtype} array of its own");
            destinations[output_index] = Some(array.ok_or_else(|| make_argument_error(format_requirement()))?);
        }
        Ok(destinations)
    }

    fn convert_declarations<'py>(py: Python<'py>, declared: &[Declaration]) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let class = py.import("tilery.signature")?.getattr("Declaration")?;
        let dimension = |dimension: &Dimension| match dimension {
            Dimension::Fixed(extent) => extent.into_bound_py_any(py),
            Dimension::Named(name) => name.into_bound_py_any(py),
            Dimension::Unknown => Ok(py.None().into_bound(py)),
        };
        let declaration = |Declaration { name, kind, shape }: &Declaration| {
            let shape = shape.as_ref().map(|shape| shape.iter().map(dimension).collect::<PyResult<Vec<_>>>());
            class.call1((name, kind.dtype.as_str(), shape.transpose()?, kind.sequence, kind.optional))
        };
        declared.iter().map(declaration).collect()
    }
}

#[pymethods]
impl Model {
    /// Returns the outputs by name, in the model's order. Those named in `out` are written into its arrays.
    ///
    /// The others are `DeviceArray`s if any input is on the GPU, and otherwise NumPy's, unless `output_device` says.
    #[pyo3(signature = (inputs, *, out=None, output_device=None, cancellation=None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyDict>>,
        output_device: Option<&str>,
        cancellation: Option<&Cancellation>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let py = inputs.py();
        let mut feeds = self.convert_feeds(inputs)?;
        let mut destinations = out.map_or(Ok(Vec::new()), |out| self.convert_destinations(out))?;
        // A state that is updated in place is both.
        for input in feeds.iter_mut().flat_map(|(_, feed)| feed.get_operands_mut()) {
            if destinations.iter().flatten().any(|output| output.overlaps(input)) {
                *input = input.copy_operand()?;
            }
        }
        let values = feeds.iter().map(|(name, feed)| Ok((&**name, feed.to_value()?))).collect::<PyResult<Vec<_>>>()?;
        let expected: Vec<_> =
            destinations.iter().map(|x| x.as_ref().map(|x| (x.as_object().clone(), x.shape().to_vec()))).collect();
        let output_device = output_device.map(parse_device).transpose()?;
        let device_destinations =
            destinations.iter().map(|array| array.as_ref()?.as_device_memory().cloned()).collect();
        // SAFETY: the arrays are writeable, and overlap neither each other nor an input.
        let destinations =
            destinations.iter_mut().map(|array| unsafe { array.as_mut()?.as_host_bytes_mut() }).collect();
        let outputs = run_interruptibly(py, cancellation, |should_stop| {
            let should_stop = Some(should_stop);
            let mut options =
                RunOptions { destinations, device_destinations, output_device, should_stop, ..RunOptions::default() };
            self.inner.run_with(&values, &mut options)
        })?;

        let named = PyDict::new(py);
        for (output_index, (name, output)) in self.output_names.iter().zip(outputs).enumerate() {
            match (expected.get(output_index), output) {
                (Some(Some((_, shape))), Value::Tensor(tensor)) if tensor.shape() != shape => {
                    let (name, actual) = (name.to_string(), tensor.shape());
                    return Err(make_argument_error(format!(
                        "output {name:?} has shape {actual:?}, but its array has {shape:?}"
                    )));
                }
                (Some(Some((array, _))), _) => named.set_item(name, array)?,
                (_, output) => named.set_item(name, arrays::to_python(py, output)?)?,
            }
        }
        Ok(named)
    }

    /// Writes a file that `tilery.load`, or the runtime alone, can run.
    fn save(&self, py: Python, path: PathBuf) -> PyResult<()> {
        py.detach(|| self.inner.save(path)).map_err(to_python)
    }

    /// The inputs that every call must feed.
    #[getter]
    fn inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        Model::convert_declarations(py, &self.inner.signature().inputs)
    }

    /// The inputs that have a default.
    #[getter]
    fn overridable_inputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        Model::convert_declarations(py, &self.inner.signature().overridable_inputs)
    }

    #[getter]
    fn outputs<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        Model::convert_declarations(py, &self.inner.signature().outputs)
    }

    #[getter]
    fn metadata<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let x = &self.inner.signature().metadata;
        let fields =
            (&x.producer_name, &x.graph_name, &x.domain, &x.description, &x.graph_description, x.version, &x.custom);
        py.import("tilery.signature")?.call_method1("Metadata", fields)
    }

    #[getter]
    fn threads(&self) -> usize {
        self.inner.threads()
    }

    /// "cpu" or "cuda:N".
    #[getter]
    fn device(&self) -> String {
        self.inner.device().to_string()
    }

    /// How many times the compiler has run for this model. Programs found in the cache do not count.
    #[getter]
    fn compilations(&self) -> usize {
        self.inner.compilations()
    }

    /// A compiled model is pickled as ONNX and its tuning records, so that it is compiled for the processor that
    /// unpickles it.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<(Bound<'py, PyAny>, (Bound<'py, PyAny>,))> {
        let (constructor, payload) = match py.detach(|| self.inner.source()).map_err(to_python)? {
            Some(Source::Path(path)) => ("compile", path.into_bound_py_any(py)?),
            Some(Source::Bytes(bytes)) => ("compile", PyBytes::new(py, &bytes).into_any()),
            None => {
                let (program, mut bytes) = (self.inner.program().map_err(to_python)?, Vec::new());
                program.write_to(&mut bytes).map_err(|cause| to_python(Error::new_failed(cause.to_string())))?;
                ("load", PyBytes::new(py, &bytes).into_any())
            }
        };
        let constructor = py.import("tilery")?.getattr(constructor)?;
        Ok((py.import("functools")?.call_method("partial", (constructor,), Some(self.keywords.bind(py)))?, (payload,)))
    }

    fn __repr__(&self) -> String {
        let names = |declared: &[Declaration]| declared.iter().map(|x| x.name.as_str()).collect::<Vec<_>>().join(", ");
        let Signature { inputs, outputs, .. } = self.inner.signature();
        format!("<tilery.Model ({}) -> ({})>", names(inputs), names(outputs))
    }
}
